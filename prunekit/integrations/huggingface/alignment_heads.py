"""Whisper's generation config names the cross-attention heads that give timestamps, each as [layer, head]."""

import copy
import re
from collections.abc import Sequence

from torch import nn

from ...errors import warn
from ...surgery.journal import Journal
from ...surgery.plan import Cut

_QUERIES = re.compile(r"(.*layers\.(\d+)\.encoder_attn)\.q_proj\.(base_layer\.)?weight")


def follow_alignment_heads(journal: Journal, model: nn.Module, cuts: Sequence[Cut], are_known: bool) -> None:
    """Number them anew. `are_known` says whether the cuts tell which heads stay, as those of a load do not."""
    holders = [x for x in model.modules() if getattr(vars(x).get("generation_config"), "alignment_heads", None)]
    kept: dict[int, list[int]] = {}
    for cut in map(Cut._make, cuts) if holders else ():
        if cut.dim == 0 and (found := _QUERIES.fullmatch(cut.key)):
            size = vars(model.get_submodule(found[1]))["head_dim"]
            kept[int(found[2])] = sorted({row // size for row in cut.keep})
    for holder in holders if kept else ():
        config = copy.copy(vars(holder)["generation_config"])  # a follower may share it
        config.alignment_heads = [
            [layer, kept[layer].index(head) if layer in kept else head]
            for layer, head in config.alignment_heads
            if head in kept.get(layer, [head])
        ]
        # A removed attention gives no weights, which moves those of the later layers.
        if not (are_known and all(kept.values()) and config.alignment_heads):
            warn("The generation config's alignment_heads no longer fit, so they are dropped. Find them anew.")
            del config.alignment_heads
        journal.assign(holder, "generation_config", config)
