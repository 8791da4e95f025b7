"""Reads a command's flags from the TOML file of --config, and writes the settings of a run in that form.

A key is a flag's name without its dashes. The file goes through the command's own parser, which checks it like flags.
"""

import argparse
import copy
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..errors import PruneError, closest
from ..planning.targets.latency import Latency
from .flags import Keep

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SETTINGS = "settings.toml"
_NOT_SETTINGS = ("help", "config")
_WHERE_TO_WRITE = ("out", "overwrite", "resume")  # left out, so that the file can be used again as it is


def parse_with_settings(words: Sequence[str], path: Path, parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The flags in `words` win. If they change --keep, the file's settings that only suit its own target go too."""
    saved = _read_settings(path, parser)
    wanted = parser.parse_args(words, copy.copy(saved)).keep
    if wanted is not saved.keep and wanted.max_drop is None:
        saved.minimise = None
        if "runtime" in saved and not isinstance(wanted.targets[0], Latency):
            saved.runtime = parser.get_default("runtime")
    return parser.parse_args(words, saved)


def _read_settings(path: Path, parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Give the values in the file, with the parser's defaults for the others."""
    if not path.is_file():
        raise PruneError(f"{path} is not a file. Pass a TOML file as --config, such as a run's {SETTINGS}.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError as error:
        raise PruneError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise PruneError(
            f"{path} is not valid TOML: {error}. Write lines such as keep = 'macs=0.5', with text in single quotes."
        ) from error
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest not in _NOT_SETTINGS}
    words, seen = list[str](), set[str]()
    for key, value in values.items():
        if (name := key.lstrip("-").replace("-", "_").lower()) not in actions:
            hint = closest(key, (name.replace("_", "-") for name in actions))
            raise PruneError(f"{path} has the unknown setting {key!r}. Settings stand outside any [table]. {hint}")
        if name in seen:
            raise PruneError(f"{path} sets {key!r} twice, in two spellings. Delete one.")
        seen.add(name)
        own = list(_as_words(parser, actions[name], value, f"{key!r} in {path}"))
        words = words + own if actions[name].option_strings else own + words

    def refuse(message: str) -> NoReturn:
        raise PruneError(f"In {path}, {message}")

    vars(parser)["error"] = refuse
    try:
        return parser.parse_args(words)
    finally:
        del vars(parser)["error"]


def _as_words(parser: argparse.ArgumentParser, action: argparse.Action, value: Any, where: str) -> Iterator[str]:
    flag, items = next(iter(action.option_strings), ""), value if isinstance(value, list) else [value]
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise PruneError(f"{where} is a switch, so write true or false with no quotes, not {value!r}.")
        opposite = f"--no-{flag[2:]}"
        yield from [flag] if value else [opposite] if opposite in parser._option_string_actions else []
    elif any(isinstance(item, bool | dict | list) for item in items):
        raise PruneError(f"{where} takes what {flag or action.dest} does, and cannot be {value!r}.")
    elif action.nargs == "+":
        yield from [flag, *map(str, items)] if items else []
    else:
        yield f"{flag}{flag and '='}{','.join(map(str, items))}"


def settings_text(settings: Mapping[str, Any], mark: str) -> str:
    lines = [f"# These settings were {mark}. Pass this file as --config to use them again."]
    for name, value in settings.items():
        if value is not None and value != [] and name not in (*_NOT_SETTINGS, *_WHERE_TO_WRITE):
            value = value.text if isinstance(value, Keep) else value
            lines.append(f"{name.replace('_', '-')} = {json.dumps(value, ensure_ascii=False, default=str)}")
    return "\n".join(lines) + "\n"
