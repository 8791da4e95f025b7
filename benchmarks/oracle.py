"""Judge a pruned model from outside: it must equal the dense one with the removed weights zeroed."""

import copy

import torch
from torch import nn

from prunekit.runtime import map_floats, tensors_in


@torch.no_grad()
def prepare(model, inputs):
    """In float64 with distinct weights, so that survivors can be found by value, and with statistics that fit them."""
    model, inputs = model.double(), map_floats(torch.Tensor.double, inputs)
    for target in inputs[-1] if isinstance(inputs[-1], list) else ():
        target["keypoints"] = target["keypoints"].float()  # torchvision insists
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.squeeze().dim() < 2 else 1e-3)
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    for norm in norms:
        norm.momentum = 1.0
    model.train()(*inputs)
    for norm, momentum in norms.items():
        norm.momentum = momentum
        norm.running_var += 0.1
    return model.eval(), inputs


def _survivors(large, small):
    """Usually a product of index sets, which the lines through one survivor reveal."""
    corner = (large == small.flatten()[0]).nonzero()
    if len(corner) == 1:
        mask = torch.ones((), dtype=torch.bool)
        for dim in range(large.dim()):
            line = large[(*corner[0, :dim], slice(None), *corner[0, dim + 1 :])]
            mask = mask[..., None] & torch.isin(line, small.movedim(dim, 0).reshape(small.shape[dim], -1)[:, 0])
        if torch.equal(large[mask], small.flatten()):
            return mask
    return torch.isin(large, small)


@torch.no_grad()
def same_outputs(first, second, inputs):
    pairs = list(zip(*(tensors_in(model.eval()(*inputs)) for model in (first, second)), strict=True))
    return all(a.shape == b.shape and (a - b).double().norm() <= 1e-6 * b.double().norm() for a, b in pairs)


@torch.no_grad()
def equals_zeroed(pruned, dense, inputs):
    dense, small = copy.deepcopy(dense), dict(pruned.named_parameters())
    for name, large in dense.named_parameters():
        if large.shape != small[name].shape:
            large *= _survivors(large, small[name])
    return same_outputs(pruned, dense, inputs)


def train_once(model, inputs):
    sum(x.square().mean() for x in tensors_in(model.train()(*inputs)) if x.requires_grad).backward()
    model.zero_grad()
    model.eval()
