"""Compares the dense and the pruned model of a report, for the command line's output and for the HTML page.

Beside the table come sentences on how its figures were obtained, and advice where they look wrong.
"""

import math
from collections.abc import Mapping
from typing import Any

from ..planning.targets.latency import slow_speedup_warning

Report = Mapping[str, Any]
NOTABLE_LOSS = 0.01  # a smaller drop in accuracy draws no advice, and changes none of the command line's choices


def comparison(report: Report) -> list[list[str]]:
    """Return the rows of the table, heading first."""
    dense, pruned = report["dense"], report["pruned"]
    rows = [["", "dense", "pruned", "change"]]
    if "accuracy" in dense:
        change = f"{100 * (pruned['accuracy'] - dense['accuracy']):+.2f} points"
        rows.append(["accuracy", f"{dense['accuracy']:.2%}", f"{pruned['accuracy']:.2%}", change])
    for name, (before, after) in report.get("results", {}).items():
        rows.append([name, f"{before:.4g}", f"{after:.4g}", f"{after - before:+.3g}"])
    batch_size = report["settings"].get("batch_size")
    latency = f"ms for a batch of {batch_size}" if batch_size else "ms for the example"
    for label, key, form in (("MACs", "macs", ","), ("parameters", "params", ","), (latency, "latency_ms", ".2f")):
        if dense.get(key):
            rows.append([label, f"{dense[key]:{form}}", f"{pruned[key]:{form}}", f"x{pruned[key] / dense[key]:.2f}"])
    return rows


def conditions(report: Report) -> list[str]:
    """Return sentences on the test set, and on the training that only the pruned model had."""
    return [_test_set(report), *_training(report)]


def _test_set(report: Report) -> str:
    data, accuracy = report["data"], report["pruned"].get("accuracy")
    if not (size := data["held_out"]):
        return "No test results were given."
    if accuracy is None:
        return f"The test set has {size:,} examples."
    source = f" ({data['held_out_from']})" if "held_out_from" in data else ""
    smoothed = (accuracy * size + 2) / (size + 4)  # Agresti and Coull: a perfect score is uncertain too
    error = 100 * math.sqrt(smoothed * (1 - smoothed) / (size + 4))
    return f"Accuracy is on {size:,} held-out images{source}, so its standard error is about {error:.1f} points."


def _training(report: Report) -> list[str]:
    settings, training = report["settings"], report.get("training", {})
    epochs = settings.get("prune_epochs", 0) + settings.get("finetune_epochs", 0)
    if not training:  # release 1 counted no steps
        amount = f"{epochs:g} more epochs"
    elif steps := training["extra_steps"]:
        amount = f"{steps:,} more steps" + (f" ({epochs:g} epochs)" if epochs else "")
    else:
        amount = "no more steps"
    before = f", which had {training['dense_steps']:,}" if training.get("dense_steps") else ""
    sentences = [f"The pruned model was trained for {amount} than the dense one{before}."]
    if training.get("counted"):
        sentences.append("That counts the calls of prune_every, and no other training.")
    if done := training.get("reconstruction"):
        images = f" on {done['images']:,} training images" if "images" in done else ""
        result = f", which gave {done['accuracy']:.2%} before fine-tuning" if "accuracy" in done else ""
        if done["steps"]:
            sentences.append(f"It was also refined towards the dense one for {done['steps']:,} steps{images}{result}.")
        else:
            sentences.append(f"It was pruned at once{images}{result}.")
    return sentences


def speed_advice(report: Report) -> str | None:
    if not all(report["dense"].get(key) for key in ("latency_ms", "macs")):
        return None
    time, macs = (report["pruned"][key] / report["dense"][key] for key in ("latency_ms", "macs"))
    return slow_speedup_warning(time, macs, report["settings"].get("blocks", False))


def guessing_advice(report: Report) -> str | None:
    """Say so if the dense model's accuracy lies within two standard errors of chance."""
    chance, accuracy = 1 / len(report["data"]["classes"]), report["dense"]["accuracy"]
    if accuracy > min(chance + 2 * math.sqrt(chance * (1 - chance) / report["data"]["held_out"]), 0.99):
        return None
    return (
        f"The dense model's {accuracy:.0%} is no better than guessing, so the comparison says nothing of the pruning. "
        "Train it for more --epochs, or check --lr and the data."
    )


def tuning_advice(report: Report) -> str | None:
    """Say so if fine-tuning cost a notable share of the accuracy, and more than two images."""
    before, after = report["training"]["reconstruction"].get("accuracy", 0), report["pruned"]["accuracy"]
    if before - after <= max(NOTABLE_LOSS, 2 / report["data"]["held_out"]):
        return None
    return (
        f"Fine-tuning lowered the accuracy from {before:.2%} to {after:.2%}. "
        "Try a lower --finetune-lr, --optimizer adamw or --finetune-epochs 0, and compare them with --validation."
    )
