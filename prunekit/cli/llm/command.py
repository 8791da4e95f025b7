"""`prunekit llm` from start to end. Whatever can be refused is refused before the model's weights are loaded."""

import argparse
import hashlib
import json
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import PruneError, some, warn
from ...integrations.huggingface.models import quiet_transformers
from ...integrations.huggingface.saving import save_pretrained
from ...planning.selection import MIN_SHARE_OF_TARGET
from ...planning.submodel import SubModel
from ...pruner.inspection import REPORT_VERSION, Inspection
from ...pruner.oneshot import prune_once
from ...reporting.findings import summary
from ...reporting.page import page, write_page
from ..flags import SWITCH, Keep, add_keep, at_least, path, share_or_count
from ..launch import usable_device
from ..output import LOCK, locked
from ..ownership import PAGE, REPORT
from ..settings_file import SETTINGS, settings_text
from . import text
from .evaluation import NEW_TOKENS, evaluate, in_batches, loss, mean_loss, prompt_tokens
from .loading import load_config_and_tokenizer, load_model, require_causal

MIN_TOKENS, TEST_TOKENS = 1024, 8192  # the least to prune with, and the most to measure on
MIN_TEST_TOKENS = 64
MIN_ROWS = 32  # by default, rows get shorter until there are this many, so that some can be held out
LENGTH = 512
STAGING = ".prunekit-llm"  # the results wait in this subfolder until all of them exist
PROMPTS = "A river is", "In two sentences, what is a river?"  # for a plain model, and for one that chats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, at_least(1, int)
    add("model", nargs="?", default=argparse.SUPPRESS, help="a folder of transformers, or a name on the Hub")
    add("--text", type=path, metavar="FILE", help="plain text or JSON Lines, like that which the model will see")
    add("--test", type=path, metavar="FILE", help="to measure the perplexity on (the last tenth of --text)")
    add("--tokens", type=at_least(MIN_TOKENS, int), default=32768, metavar="N", help="to prune with (%(default)s)")
    add("--length", type=at_least(8, int), metavar="N", help=f"tokens in a row (up to {LENGTH})")
    add_keep(add, "params=0.8", "the share by which the perplexity may rise")
    add("--refine", type=at_least(0, int), metavar="STEPS", help="after the fit, or 0 for none (two epochs a block)")
    add("--blocks", **SWITCH, help="whole layers may go too")
    add("--round-to", type=count, help="make widths a multiple of this (keep the dense model's multiples)")
    add("--min-channels", type=share_or_count, default=1, help="the narrowest width, in channels or as a share")
    add("--ignore", nargs="+", default=[], metavar="NAME", help="groups, modules or globs to leave whole")
    add("--prompt", help="for the report's sample (a question about rivers)")
    add("--device", help="such as cpu or cuda:1 (the accelerator, if there is one)")
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, help="to work in; the folder gets the model's own (that, or float32 on a CPU)")
    add("--seed", type=at_least(0, int), default=0, help="(0)")
    add("--out", type=path, metavar="DIR", help="a new or empty folder for the model, its tokenizer and the report")


class _Rows(NamedTuple):
    calibration: Tensor
    validation: Tensor  # on which --keep quality chooses
    test: Tensor


def prune_language_model(given: argparse.Namespace) -> None:
    began = time.perf_counter()
    if missing := [name for name in ("model", "--text", "--out") if not getattr(given, name.lstrip("-"), None)]:
        raise PruneError(f"Pass {some(missing)} too, as in: prunekit llm MODEL --text FILE --out DIR")
    given.keep, device = given.keep.completed(given.minimise, "params"), usable_device(given.device)
    _require_empty(given.out)
    passages, test = text.read_passages(given.text), given.test and text.read_passages(given.test)
    if test == passages:
        raise PruneError(
            "--test has the text that the model is fitted to, which would flatter it. Pass other text, or leave it out."
        )
    config, tokenizer = load_config_and_tokenizer(given.model)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    rows = _rows(given, tokenizer, passages, test, limit)
    given.prompt = given.prompt or PROMPTS[bool(tokenizer.chat_template)]
    if (prompt := prompt_tokens(tokenizer, given.prompt)).numel() + NEW_TOKENS > limit:
        raise PruneError(f"--prompt leaves no room for {NEW_TOKENS} more of the model's {limit} tokens. Shorten it.")

    saved_dtype = config.dtype or torch.float32
    dtype = getattr(torch, given.dtype) if given.dtype else torch.float32 if device.type == "cpu" else saved_dtype
    with _staged(given.out) as folder:
        model = load_model(given.model, dtype, device)
        require_causal(model, rows.calibration)
        print(f"Pruning {given.model} from {rows.calibration.numel():,} tokens, in rows of {given.length}.", flush=True)
        with quiet_transformers():
            dense = evaluate(model, tokenizer, rows.test, prompt)
        inspection = _prune(model, given, rows, saved_dtype)
        with quiet_transformers():
            save_pretrained(model.to(saved_dtype), folder)
            tokenizer.save_pretrained(folder)
            found = inspection.run() | {"inspection": {"ranking": inspection.ranking("last")}}
            found["inspection"] |= inspection.estimated_sensitivity()
            del model, inspection
            saved = load_model(folder, dtype, device)  # as the user will load it
            pruned = evaluate(saved, tokenizer, rows.test, prompt)
            del saved  # Windows cannot move a file that is mapped
        report = _report(given, found, rows, dense, pruned)
        report["seconds"] = round(time.perf_counter() - began, 1)
        (folder / SETTINGS).write_text(settings_text(vars(given), "written by prunekit llm"), "utf-8", "replace")
        write_page(folder / PAGE, page(report, {}))
        (folder / REPORT).write_text(json.dumps(report, indent=1, allow_nan=False) + "\n", "utf-8")
    samples = "\n".join(f"{name}: {report[name]['sample']!a}" for name in ("dense", "pruned"))
    print(
        f"\n{summary(report)}\n\n{samples}\n\nWrote the model and {PAGE} to {given.out} in {report['seconds']:.0f} s."
    )


def _rows(
    given: argparse.Namespace, tokenizer: Any, passages: Sequence[text.Passage], test: Any, limit: float
) -> _Rows:
    """Split the text, and fill in --length."""
    if given.length and given.length > limit:
        raise PruneError(f"--length is {given.length}, but the model takes at most {limit} tokens. Lower it.")
    passages, test = (passages, test) if test else text.split_off_tenth(passages)
    passages, validation = (passages, test) if given.keep.max_drop is None else text.split_off_tenth(passages)
    tokens = [
        text.tokens_of(passages, tokenizer, given.tokens, given.seed, given.text),
        text.tokens_of(validation, tokenizer, TEST_TOKENS, given.seed, given.text),
        text.tokens_of(test, tokenizer, TEST_TOKENS, None, given.test or given.text),
    ]
    if len(tokens[0]) < MIN_TOKENS or min(map(len, tokens)) < MIN_TEST_TOKENS:
        raise PruneError(
            f"{given.text} gives {len(tokens[0]):,} tokens to prune with, and {given.test or 'its last tenth'} gives "
            f"{len(tokens[2]):,} to test on. That takes {MIN_TOKENS:,} and {MIN_TEST_TOKENS}, so pass more text."
        )
    if len(tokens[0]) < given.tokens:
        warn(
            f"{given.text} gives only {len(tokens[0]):,} of the {given.tokens:,} tokens. More text keeps more quality."
        )
    given.length = given.length or int(min(LENGTH, limit, len(tokens[0]) // MIN_ROWS))
    return _Rows(*(text.as_rows(own, given.length, tokenizer) for own in tokens))


def _prune(model: Any, given: argparse.Namespace, rows: _Rows, saved_dtype: torch.dtype) -> Inspection:
    losses = list[float]()

    def metric(model: Any) -> float:
        """The share by which the perplexity has risen, negated. The first call is for the dense model."""
        for parameter in model.parameters():  # so that the search judges what will be saved
            parameter.copy_(parameter.to(saved_dtype))
        losses.append(mean_loss(model, rows.validation))
        return 1 - math.exp(losses[-1] - losses[0])

    torch.manual_seed(given.seed)
    keep, batches = given.keep.for_pruning(metric), in_batches(rows.calibration.to(model.device))
    example = {"input_ids": _example(given.keep, rows).to(model.device)}
    options = {name: getattr(given, name) for name in ("refine", "blocks", "round_to", "min_channels", "ignore")}
    pruner = prune_once(model, example, batches, loss, keep=keep, fit_config=True, **options)
    if not pruner.history:
        raise PruneError(f"The model already meets --keep {given.keep.text}, so nothing was written. Keep less.")
    if given.keep.max_drop is None:
        _warn_of_overshoot(pruner.engine.submodel)
    return Inspection(pruner)


def _example(keep: Keep, rows: _Rows) -> Tensor:
    """Time and memory are measured on a real batch. A small one is enough to count on."""
    return in_batches(rows.calibration)[0] if keep.targets[0].per_batch else rows.calibration[:2, :16]


def _warn_of_overshoot(submodel: SubModel) -> None:
    settings = submodel.settings
    budgets = (settings.keep, *settings.further)
    share = max(submodel.size_in(keep.measure) / keep.budget(submodel.dense[keep.measure]) for keep in budgets)
    if share < MIN_SHARE_OF_TARGET and not settings.round_to:
        warn(
            f"The model ends at {share:.0%} of the size that you asked for, since its widths change in large steps. "
            "--round-to 8 may end nearer, but gives up the multiples that llama.cpp's quantisers want."
        )


def _report(given: argparse.Namespace, run: dict[str, Any], rows: _Rows, dense: Any, pruned: Any) -> dict[str, Any]:
    settings = {name: str(x) if isinstance(x, Path | Keep) else x for name, x in vars(given).items()}
    last, source = run["history"][-1], given.test or f"the last tenth of {given.text}"
    rises = [-x for x in (last["closeness"] or {}).get("metric", ())[1:]]
    return run | {
        "version": REPORT_VERSION,
        "title": f"{given.model}, pruned to {given.keep.text}",
        "dense": {"macs": run["dense"]["macs"], **dense},
        "pruned": {"macs": last["macs"], **pruned},
        "comparison": last["closeness"],
        "settings": {name: x for name, x in settings.items() if name not in ("out", "config")},
        "data": {name: own.numel() for name, own in rows._asdict().items() if name != "validation"}
        | {"digest": hashlib.sha256(rows.calibration.numpy().tobytes()).hexdigest()},
        "notes": [
            f"The perplexity is on {rows.test.numel():,} tokens of {source}, in rows of {rows.test.shape[1]}.",
            *(f"On the other tokens that chose the size, the perplexity rose by {x:.1%}." for x in rises),
            f"The model was fitted to {rows.calibration.numel():,} tokens, so it does best on text like them.",
            f"The MACs are those of one row of {_example(given.keep, rows).shape[1]} tokens.",
            f"The speed is that of greedy generation of {NEW_TOKENS} tokens in transformers.",
        ],
    }


def _require_empty(out: Path) -> None:
    if out.is_file() or (out.is_dir() and {file.name for file in out.iterdir()} - {STAGING, LOCK}):
        raise PruneError(f"{out} is not an empty folder, and nothing is overwritten. Choose another --out.")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yield a folder whose files move to `out` in the end, the report last. After an error nothing is left."""
    is_new, staging = not out.exists(), out / STAGING
    try:
        with locked(out):
            shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
            staging.mkdir()
            try:
                yield staging
            except BaseException:
                shutil.rmtree(staging)
                raise
            if taken := [file.name for file in staging.iterdir() if (out / file.name).exists()]:
                raise PruneError(f"{some(taken)} appeared in {out} meanwhile, so the results stay in {staging}.")
            for file in sorted(staging.iterdir(), key=lambda file: file.name == REPORT):
                file.rename(out / file.name)
            staging.rmdir()
    finally:
        if is_new:
            with suppress(OSError):  # it holds the results
                out.rmdir()
