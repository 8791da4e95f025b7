"""Parses the command line, calls the command, and turns its errors and warnings into one-line messages."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from ..errors import PruneError
from ..version import __version__
from . import config, inspecting
from .flags import path, with_flags
from .llm import command as llm
from .run import run
from .settings_file import parse_with_settings

_COMMANDS = {
    "run": (config, "train or load a classifier, prune it, fine-tune it and compare; defaults are in brackets"),
    "llm": (llm, "prune a language model from some text, into a folder that transformers loads; defaults in brackets"),
    "inspect": (inspecting, "list a model's groups, their locks, and the smallest model that can be reached"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("prunekit", description="Structured pruning for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, about) in _COMMANDS.items():
        module.add_arguments(own := commands.add_parser(name, help=about, description=about))
        if name != "inspect":
            own.add_argument("--config", type=path, metavar="FILE", help="these flags in TOML; the command line wins")
    words = list(sys.argv[1:] if arguments is None else arguments)
    given = vars(parser.parse_args(words))
    own = commands.choices[command := given.pop("command")]

    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {with_flags(str(message), own)}\n"
    try:
        if given.get("config"):
            given = vars(parse_with_settings(words[words.index(command) + 1 :], given["config"], own))
        if command == "run":
            run(config.Config.from_arguments(given))
        elif command == "llm":
            llm.prune_language_model(argparse.Namespace(**given))
        else:
            inspecting.inspect(**given)
    except (PruneError, OSError) as error:
        print(f"prunekit: error: {with_flags(str(error), own)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = " A run goes on if you repeat it with --resume and its --out." if command == "run" else ""
        print(f"prunekit: interrupted.{advice}", file=sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual
    return 0
