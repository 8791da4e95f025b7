"""Keep Whisper's `alignment_heads` right when attention heads are cut.

That entry of its generation config lists the cross-attention heads that give timestamps, each as [layer, head].
"""

import copy
import re
from collections.abc import Mapping, Sequence

from torch import nn

from ...errors import warn
from ...surgery.journal import Journal
from ...surgery.plan import Cut

_QUERIES = re.compile(r"(.*layers\.(\d+)\.encoder_attn)\.q_proj\.(base_layer\.)?weight")


def renumber_alignment_heads(
    journal: Journal, model: nn.Module, cuts: Sequence[Cut], heads_are_known: bool, lost: Mapping[str, int]
) -> None:
    """Drop the list, with a warning, if it cannot be followed. A load's cuts do not say which heads stayed.

    `lost` says by how many directions the cut has narrowed each head, by the key of the queries' weight.
    """
    holders = [x for x in model.modules() if getattr(vars(x).get("generation_config"), "alignment_heads", None)]
    if not holders:
        return
    kept: dict[int, list[int]] = {}  # the remaining heads of each layer that was cut
    for cut in map(Cut._make, cuts):
        if cut.dim == 0 and (found := _QUERIES.fullmatch(cut.key)):
            size = vars(model.get_submodule(found[1]))["head_dim"] + lost.get(cut.key, 0)
            kept[int(found[2])] = sorted({row // size for row in cut.keep})
    if not kept:
        return
    for holder in holders:
        config = copy.copy(vars(holder)["generation_config"])  # a follower may share it
        config.alignment_heads = [
            [layer, kept[layer].index(head) if layer in kept else head]
            for layer, head in config.alignment_heads
            if head in kept.get(layer, [head])
        ]
        # A removed attention gives no weights, which moves those of the later layers.
        if not (heads_are_known and all(kept.values()) and config.alignment_heads):
            warn("The generation config's alignment_heads no longer fit, so they are dropped. Find them anew.")
            del config.alignment_heads
        journal.assign(holder, "generation_config", config)
