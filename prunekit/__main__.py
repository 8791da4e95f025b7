"""The entry point of `prunekit` and `python -m prunekit`. It sets up the environment, and then calls `cli`."""

import os
import sys
from collections.abc import Sequence

# oneDNN keeps a kernel for every shape that it has met, and pruning makes new ones all the time. See docs/memory.md.
KERNEL_CACHE_CAPACITY = 256


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        arguments: The words after `prunekit`. By default they are the process's own.

    Returns:
        The exit status: 0, 1 after an error, or 130 after Ctrl-C.

    Raises:
        SystemExit: After `--help` or `--version`, or if the arguments cannot be parsed.

    Examples:
        >>> from prunekit.__main__ import main
        >>> main(["inspect", "vgg11", "--shape", "3,4,4"])
        vgg11 on an input of shape ...
        0
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KERNEL_CACHE_CAPACITY))
    from .cli.main import main as run  # loads torch, which reads the limits once

    return run(arguments)


if __name__ == "__main__":
    sys.exit(main())
