"""Taps show the queries of an attention, or the results of its heads, beside their gradients.

Those two tensors say all there is to say about a direction. Zeroing it in the queries removes it from Q.K, and zeroing
it in the results removes it from V.O. Both the rotation of heads and their scores read them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..graph.attention import Projection
from ..runtime import map_floats, widened

Listener = Callable[[Tensor, Tensor], None]  # gets values and gradients as [..., key-value heads, sharers, head size]


def tap(model: nn.Module, projection: Projection, is_input: bool, listener: Listener) -> RemovableHandle:
    """Call `listener` in each backward pass, with a projection's channels in the layer's input or in its result."""
    module = model.get_submodule(projection.layer)
    channels = torch.as_tensor(projection.channels, device="cpu")

    def watched(x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return x
        index = channels.to(x.device)
        values = x.detach()[..., index]
        x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        x.register_hook(lambda gradient: listener(widened(values), widened(gradient.detach()[..., index])))
        return x if is_input else x.clone()  # the model may write to a result

    if is_input:
        return module.register_forward_pre_hook(lambda _, *given: map_floats(watched, given), with_kwargs=True)
    return module.register_forward_hook(lambda _, args, result: watched(result))
