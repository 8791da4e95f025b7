"""Train a half-width ResNet-20 on Fashion-MNIST, and prune it to half its MACs.

Any option of `prunekit run` may follow, and takes precedence: python recipes/resnet.py --model resnet56 --width 1
"""

import sys

from prunekit.__main__ import main

SETTINGS = """
    --model resnet20 --width 0.5
    --data fashion-mnist
    --keep macs=0.5 --rounds 20 --round-to 2 --min-channels 2
    --prune-epochs 0.2 --finetune-epochs 3.8
    --lr 0.1 --finetune-lr 0.04 --weight-decay 0.0003
"""

if __name__ == "__main__":
    sys.exit(main(["run", *SETTINGS.split(), *sys.argv[1:]]))
