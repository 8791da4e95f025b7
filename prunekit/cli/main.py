"""Parses the command line, calls the command, and turns its errors and warnings into one-line messages."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from ..errors import PruneError
from ..version import __version__
from . import config, inspecting
from .run import run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("prunekit", description="Structured pruning for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "train or load a classifier, prune it while it trains, fine-tune it and compare; defaults are in brackets"
    config.add_arguments(commands.add_parser("run", help=about, description=about))
    about = "list a model's groups, their locks, and the smallest model that can be reached"
    inspecting.add_arguments(commands.add_parser("inspect", help=about, description=about))
    given = vars(parser.parse_args(arguments))

    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        if given.pop("command") == "run":
            run(config.Config.from_arguments(given))
        else:
            inspecting.inspect(**given)
    except (PruneError, OSError) as error:
        print(f"prunekit: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("prunekit: interrupted. A run goes on if you repeat it with --resume and its --out.", file=sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual
    return 0
