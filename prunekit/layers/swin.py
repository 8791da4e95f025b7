"""The classes that `pk.adapt` gives torchvision's Swin attention, so that its head size ignores its input width.

This file imports torchvision, so it is itself imported only for a model that uses that.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.swin_transformer import ShiftedWindowAttention, ShiftedWindowAttentionV2
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d


class PrunableWindowAttention(ShiftedWindowAttention):
    def forward(self, x: Tensor) -> Tensor:
        sizes = zip(x.shape[1:-1], self.window_size, self.shift_size, strict=True)
        shift = [0 if size <= window else step for size, window, step in sizes]
        return _attend(self, x, self.window_size, shift, self.get_relative_position_bias())


class PrunableWindowAttentionV2(ShiftedWindowAttentionV2):
    forward = PrunableWindowAttention.forward


class PrunableWindowAttention3d(ShiftedWindowAttention3d):
    def forward(self, x: Tensor) -> Tensor:
        sizes = list(zip(x.shape[1:-1], self.window_size, self.shift_size, strict=True))
        window = [min(size, window) for size, window, _ in sizes]
        shift = [0 if size <= window else step for size, window, step in sizes]
        return _attend(self, x, window, shift, self.get_relative_position_bias(window))


EQUALS = {x.__base__: x for x in (PrunableWindowAttention, PrunableWindowAttentionV2, PrunableWindowAttention3d)}


def _attend(block: ShiftedWindowAttention, x: Tensor, window: list[int], shift: list[int], bias: Tensor) -> Tensor:
    """Attend within the windows of a [batch, *space, channels] tensor, with any number of spatial dimensions."""
    batch, space = len(x), x.shape[1:-1]
    dims = list(range(1, x.dim() - 1))
    padding = [-size % side for size, side in zip(space, window, strict=True)]
    x = F.pad(x, [0, 0, *(amount for pad in reversed(padding) for amount in (0, pad))])
    padded = x.shape[1:-1]
    if any(shift):
        x = x.roll([-step for step in shift], dims)
        bias = bias + _seam_mask(x, window, shift)

    # Positions stay flat around the projections, so that scoring sees one row an example.
    windows = _partition(x, window)
    qkv = block.qkv(windows.flatten(1, 2)).unflatten(1, windows.shape[1:3]).unflatten(-1, (3, block.num_heads, -1))
    q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).unbind(0)
    if hasattr(block, "logit_scale"):
        if block.qkv.bias is not None:  # version 2 leaves the keys without bias
            k = k - block.qkv.bias.view(3, block.num_heads, 1, -1)[1]
        scale = block.logit_scale.clamp(max=math.log(100.0)).exp()
        logits = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(-2, -1) * scale
    else:
        logits = (q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)
    attention = F.dropout((logits + bias).softmax(-1), block.attention_dropout, block.training)
    x = block.proj((attention @ v).transpose(2, 3).flatten(3).flatten(1, 2))
    x = F.dropout(x, block.dropout, block.training)

    counts = [size // side for size, side in zip(padded, window, strict=True)]
    order = [position for dim in dims for position in (dim, dim + len(dims))]
    x = x.reshape(batch, *counts, *window, -1).permute(0, *order, -1).reshape(batch, *padded, -1)
    if any(shift):
        x = x.roll(shift, dims)
    return x[(slice(None), *map(slice, space))].contiguous()


def _partition(x: Tensor, window: Sequence[int]) -> Tensor:
    """Rearrange [batch, *space, channels] as [batch, windows, positions, channels]."""
    split = [part for size, side in zip(x.shape[1:-1], window, strict=True) for part in (size // side, side)]
    x = x.reshape(len(x), *split, -1)
    x = x.permute(0, *range(1, len(split), 2), *range(2, len(split) + 1, 2), -1)
    return x.reshape(len(x), -1, math.prod(window), x.shape[-1])


def _seam_mask(x: Tensor, window: Sequence[int], shift: Sequence[int]) -> Tensor:
    """Return a [windows, 1, positions, positions] mask: -100 between positions that only the roll made neighbours."""
    region = torch.zeros((), dtype=torch.long, device=x.device)
    for size, step in zip(x.shape[1:-1], shift, strict=True):
        region = 2 * region[..., None] + (torch.arange(size, device=x.device) >= size - step)
    region = _partition(region[None, ..., None], window)[0]
    return (region != region.transpose(1, 2))[:, None].to(x.dtype) * -100.0
