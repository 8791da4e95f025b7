"""Prune a ResNet-56 on CIFAR-10 to 2.51 times fewer MACs, in 10 epochs with the dense model as its teacher.

    python recipes/resnet56_cifar10.py --published resnet56-4bfd9763.th

That checkpoint is Idelbayev's, from github.com/akamaster/pytorch_resnet_cifar10. Without it, a dense model is first
trained for 200 epochs. Any option of `prunekit run` may follow, and takes precedence.
"""

import argparse
import sys

from prunekit.__main__ import main

PUBLISHED = "--model published_resnet:build --size 32 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --weights"
FROM_SCRATCH = "--model resnet56 --epochs 200 --lr 0.1"
SETTINGS = """
    --data cifar10
    --keep macs=0.398 --round-to 2 --rounds 4 --repair --distill
    --prune-epochs 0.1 --finetune-epochs 9.9 --finetune-lr 0.02 --weight-decay 1e-4
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--published")
    given, others = parser.parse_known_args()
    dense = [*PUBLISHED.split(), given.published] if given.published else FROM_SCRATCH.split()
    sys.exit(main(["run", *dense, *SETTINGS.split(), *others]))
