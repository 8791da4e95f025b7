"""Train a quarter-width VGG-11 on Fashion-MNIST, and prune it to half its MACs.

Any option of `prunekit run` may follow, and takes precedence: python recipes/vgg.py --width 1 --data cifar10
"""

import sys

from prunekit.__main__ import main

SETTINGS = """
    --model vgg11 --width 0.25
    --data fashion-mnist
    --keep macs=0.5 --rounds 20 --round-to 4 --min-channels 8
    --prune-epochs 0.2 --finetune-epochs 3.8
    --lr 0.05 --finetune-lr 0.02
"""

if __name__ == "__main__":
    sys.exit(main(["run", *SETTINGS.split(), *sys.argv[1:]]))
