"""Turns a file of plain text or JSON Lines into rows of tokens, to prune with and to measure on.

A file is read as passages: its records, or stretches of its text. Only as many are tokenised as are needed.
"""

import json
import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import PruneError, brief, some

MAX_BYTES = 1 << 30  # the limit that docs/language-models.md states
PASSAGE_CHARACTERS, MIN_PASSAGES = 8192, 40  # plain text is cut into stretches of that length, or into that many
MAX_WORD = 64  # a stretch goes on to the end of its last word, for at most this many characters
MIN_DOCUMENT_TOKENS = 4096  # a longer one is cut short, so that it is not all that the model sees
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = 'Each line must be an object with "text", with "messages", or with "prompt" and "completion".'


class Passage(NamedTuple):
    content: str | list[dict[str, Any]]  # a text, or the messages of a chat
    line: int = 0  # of a record, which is a whole document


def read_passages(path: Path) -> list[Passage]:
    if path.is_dir() or not path.exists():
        raise PruneError(f"{path} is not a file. Pass one file of plain text or JSON Lines.")
    if path.stat().st_size > MAX_BYTES:
        raise PruneError(f"{path} is over {MAX_BYTES >> 30} GiB. Pass a part of it, since a few megabytes are plenty.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise PruneError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8, and unpack it if need be.") from error
    if "\0" in text:
        raise PruneError(f"{path} is not UTF-8 text, since it holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    lines = {number: line.rstrip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise PruneError(f"{path} is empty. Pass some text like that which the model will see.")
    if path.suffix.lower() in _JSON_SUFFIXES or _is_json_object(next(iter(lines.values()))):
        return [record for number, line in lines.items() if (record := _record(path, number, line)).content]
    text = "\n".join(lines.values()) + "\n"
    size = max(min(PASSAGE_CHARACTERS, len(text) // MIN_PASSAGES), 1)
    return [Passage(part) for part in re.findall(rf".{{1,{size}}}\S{{0,{MAX_WORD}}}", text, re.DOTALL)]


def _is_json_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _record(path: Path, number: int, line: str) -> Passage:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise PruneError(f"Line {number} of {path} is not JSON ({brief(error)}). {_FORMS}") from error
    match record:
        case {"messages": [*messages]} if all(map(_is_message, messages)):
            return Passage(messages, number)
        case {"prompt": [*prompt], "completion": [*completion]} if all(map(_is_message, prompt + completion)):
            return Passage(prompt + completion, number)
        case {"messages": _}:
            raise PruneError(f'In line {number} of {path}, "messages" must list objects with "role" and "content".')
        case {"text": str(text)}:
            return Passage(text if text.strip() else "", number)
        case {"prompt": str(prompt), "completion": str(completion)}:
            return Passage(prompt + completion, number)
        case {"text": _} | {"prompt": _, "completion": _}:
            raise PruneError(f"In line {number} of {path}, a text is not a string. Mend or delete that line.")
        case [*_]:
            raise PruneError(f"Line {number} of {path} is a JSON array. Put each record on a line of its own. {_FORMS}")
    found = f"has the keys {some(map(repr, record))}" if isinstance(record, dict) and record else "has no keys"
    raise PruneError(f"Line {number} of {path} {found}. {_FORMS}")


def _is_message(message: Any) -> bool:
    has_content = isinstance(message, Mapping) and (message.get("content") is not None or "tool_calls" in message)
    return has_content and isinstance(message.get("role"), str)


def split_off_tenth(passages: Sequence[Passage]) -> tuple[Sequence[Passage], Sequence[Passage]]:
    """Take the last tenth, since neighbouring passages tell of the same things."""
    count = max(len(passages) // 10, 1)
    return passages[:-count], passages[-count:]


def tokens_of(passages: Sequence[Passage], tokenizer: Any, count: int, seed: int | None, path: Path) -> list[int]:
    """Give up to `count` tokens, from passages in a random order. With no seed, give the first ones."""
    tokens, most = list[int](), count
    if seed is not None:
        passages = random.Random(seed).sample(passages, len(passages))
        most = max(count // MIN_PASSAGES, MIN_DOCUMENT_TOKENS) if len(passages) >= MIN_PASSAGES else count
    for passage in passages:
        if len(tokens) >= count:
            break
        encoded = tokenizer(_as_text(passage, tokenizer, path), add_special_tokens=False, verbose=False)
        tokens += encoded.input_ids[:most]
    return tokens[:count]


def _as_text(passage: Passage, tokenizer: Any, path: Path) -> str:
    if isinstance(passage.content, str):
        text = passage.content + ((tokenizer.eos_token or "") if passage.line else "")
    elif not tokenizer.chat_template:
        raise PruneError(f"{path} holds chats, but the model has no chat template. Pass plain text, or a chat model.")
    else:
        try:
            text = tokenizer.apply_chat_template(passage.content, tokenize=False)
        except Exception as error:  # the template is the model's own program
            raise PruneError(
                f"The model's chat template refuses line {passage.line} of {path} ({brief(error)}). Mend that chat."
            ) from error
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, which a tokenizer refuses


def as_rows(tokens: list[int], length: int, tokenizer: Any) -> Tensor:
    """Some models work badly unless each row starts with their first token, as their tokenizer makes it."""
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    size = min(length - len(start), len(tokens))
    return torch.tensor([start + tokens[n : n + size] for n in range(0, len(tokens) - size + 1, size)])
