"""Compares the dense and the pruned model of a report, for the command line's output and for the HTML page.

Beside the table come sentences on how its figures were obtained, and advice where they look wrong.
"""

import math
from collections.abc import Mapping
from typing import Any

from ..planning.targets.latency import speed_warning
from ..recovery.closeness import has_majority
from ..runtime import table

Report = Mapping[str, Any]
MAX_CLASSES, MAX_OUTPUTS = 5, 8  # that a table shows
NOTABLE_LOSS = 0.01  # a smaller drop in accuracy draws no advice, and changes none of the command line's choices


def summary(report: Report) -> str:
    return "\n\n".join([*map(table, tables(report)), "\n".join(conditions(report))])


def tables(report: Report) -> list[list[list[str]]]:
    """Return the rows of each table, heading first."""
    dense, pruned = report["dense"], report["pruned"]
    rows = [["", "dense", "pruned", "change"]]
    if "accuracy" in dense:
        rows.append(accuracy_row("accuracy", dense["accuracy"], pruned["accuracy"]))
    rows += [metric_row(name, *pair) for name, pair in report.get("results", {}).items()]
    batch_size, timed = report["settings"].get("batch_size"), report.get("timing", {}).get("on", "the example")
    sizes = {"perplexity": "perplexity", "macs": "MACs", "params": "parameters", "tokens_per_second": "tokens a second"}
    sizes["latency_ms"] = f"ms for a batch of {batch_size}" if batch_size else f"ms for {timed}"
    rows += [size_row(label, dense[key], pruned[key]) for key, label in sizes.items() if dense.get(key)]
    return [rows, *(closeness_tables(report["comparison"]) if report.get("comparison") else ())]


def metric_row(name: str, dense: float, pruned: float) -> list[str]:
    return [name, f"{dense:.4g}", f"{pruned:.4g}", f"{pruned - dense:+.3g}"]


def accuracy_row(name: str, dense: float, pruned: float) -> list[str]:
    return [name, f"{dense:.2%}", f"{pruned:.2%}", f"{100 * (pruned - dense):+.2f} points"]


def size_row(name: str, dense: float, pruned: float) -> list[str]:
    form = "," if isinstance(dense, int) else ",.2f" if dense >= 1 else ".3f"
    return [name, f"{dense:{form}}", f"{pruned:{form}}", f"x{pruned / dense:.2f}" if dense else ""]


def closeness_tables(found: Mapping[str, Any]) -> list[list[list[str]]]:
    """Tabulate the agreement, the errors and the classes of a comparison, or of its plain form in a report."""
    rows = [[f"against the dense model, on {found['rows']:,} predictions", ""]]
    if found["agreement"] is not None:
        rows.append(["agreement", f"{found['agreement']:.2%}"])
    if has_majority(found):
        rows.append(["agreement of one constant class", f"{found['majority']:.2%}"])
    errors = list(found["errors"].items())
    rows += [[f"error of {name}", "shapes differ" if x is None else f"{x:.3f}"] for name, x in errors[:MAX_OUTPUTS]]
    lost = [accuracy_row(f"{name} ({n:,})", *rest) for name, n, *rest in found.get("classes", ())[:MAX_CLASSES]]
    return [rows, [["classes that lost most (labels)", "dense", "pruned", "change"], *lost]][: 1 + bool(lost)]


def sensitivity_table(found: Mapping[str, Any]) -> list[list[str]]:
    heading = ["group", *(f"without {share:.0%}" for share in found["shares"])]
    return [heading, *([name, *(f"{x:.4g}" for x in values)] for name, values in found["values"].items())]


def conditions(report: Report) -> list[str]:
    """Return sentences on the test set, and on the training that only the pruned model had."""
    return report.get("notes") or [_test_set(report), *_training(report)]


def _test_set(report: Report) -> str:
    data, accuracy = report["data"], report["pruned"].get("accuracy")
    if not (size := data["held_out"]):
        return "No test results were given."
    if accuracy is None:
        return f"The test set has {size:,} {'predictions' if data.get('are_rows') else 'examples'}."
    source = f" ({data['held_out_from']})" if "held_out_from" in data else ""
    smoothed = (accuracy * size + 2) / (size + 4)  # Agresti and Coull: a perfect score is uncertain too
    error = 100 * math.sqrt(smoothed * (1 - smoothed) / (size + 4))
    if data.get("are_rows"):
        return (
            f"Accuracy is on {size:,} predictions. Its standard error is about {error:.1f} points if each is an "
            "example, and more if they are tokens or pixels."
        )
    noun = "images" if "classes" in data else "examples"
    return f"Accuracy is on {size:,} held-out {noun}{source}, so its standard error is about {error:.1f} points."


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
    timing, settings = report.get("timing", {}), report["settings"]
    if timing.get("elsewhere"):  # the pruner has judged the target in its own runtime
        return None
    return speed_warning(time, macs, timing.get("asked"), settings.get("blocks", False), timing.get("doubt"))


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
