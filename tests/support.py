"""Small models, and the oracle that pruning is held to: the dense model with the removed weights zeroed."""

import copy
import os
import socket
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch import nn

import prunekit as pk
from prunekit.runtime import tensors_in


class Wired(nn.Module):
    """Modules, parameters and buffers by name, and a function that connects them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=options.pop("padding", kernel // 2), **options)


def block(inputs, outputs, **options):
    return nn.Sequential(conv(inputs, outputs, **options), nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class Residual(nn.Module):
    """Groups: stem.0 (8, with two consumers), inner.0 (6), wide.0 (12), and the locked head."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.back = block(3, 8), block(8, 6), conv(6, 8)
        self.wide, self.head = block(8, 12, stride=2), nn.Linear(12 * 3 * 3, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.wide(x + self.back(self.inner(x))).flatten(1))


class Basic(nn.Module):
    """As torchvision writes it: one ReLU for two places, and a sum in place. Its shortcut may be a projection."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, 6, bias=False), nn.BatchNorm2d(6)
        self.conv2, self.bn2 = conv(6, outputs, bias=False), nn.BatchNorm2d(outputs)
        self.relu, self.down = nn.ReLU(inplace=True), conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.down(x)
        return self.relu(y)


def network():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 5)
    return nn.Sequential(block(3, 8), Basic(8, 8), Basic(8, 12), Basic(12, 12), *head)


def chain(*widths):
    """Convs with no norm, so that examples do not affect one another."""
    layers = [part for a, b in zip((3, *widths), widths, strict=False) for part in (conv(a, b), nn.Tanh())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 5))


def images(count=4, channels=3, size=6):
    return torch.randn(count, channels, size, size)


def batch(step, count=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(count, 3, 6, 6, generator=generator).to(dtype), torch.randint(5, (count,), generator=generator)


def backward(model, step=0):
    x, y = batch(step, dtype=next(model.parameters()).dtype)
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


def train_step(model, optimizer, step=0):
    optimizer.zero_grad()
    loss = backward(model, step)
    optimizer.step()
    return loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def widths(pruner):
    return {group.name: group.width for group in pruner.groups if not group.locked}


def locks(pruner):
    return {group.name: group.locked for group in pruner.groups if group.locked}


def hook_count(model):
    return sum(len(m._forward_pre_hooks) + len(m._forward_hooks) + ("forward" in vars(m)) for m in model.modules())


def assert_same(got, want, tolerance=0.0):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@torch.no_grad()
def tagged(model):
    """In float64, with every weight distinct, so that the survivors of a prune can be found by value."""
    for parameter in model.double().parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.squeeze().dim() < 2 else 0.01)
    return model


@torch.no_grad()
def assert_equals_zeroed(pruned, dense, inputs):
    dense = copy.deepcopy(dense)
    for small, large in zip(pruned.parameters(), dense.parameters(), strict=True):
        large.masked_fill_(~torch.isin(large, small), 0)
    was_training = pruned.training
    assert_same(list(tensors_in(pruned.eval()(*inputs))), list(tensors_in(dense.eval()(*inputs))), 1e-8)
    pruned.train(was_training)


def prune_and_check(build, *inputs, share=0.5, prepare=lambda model: model):
    """Halve the exact groups against the oracle, then the rest; reload. Returns the dense groups and the model."""
    inputs = tuple(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)
    model = prepare(tagged(build()))
    dense = copy.deepcopy(model)
    before = pk.Pruner(model, None, inputs).groups
    for exact in (True, False):
        if any(group.exact == exact and not group.locked for group in before):
            ignore = [group.name for group in before if group.exact != exact]
            options = {"keep": pk.Channels(share), "rounds": 2, "score": "random", "allocation": "uniform"}
            pruner = pk.Pruner(model, None, inputs, ignore=ignore, **options)
            event = [pruner.prune(), pruner.prune()][-1]
            assert (event.macs, event.params) == pk.count(model, inputs)
        if exact:
            assert_equals_zeroed(model, dense, inputs)
    sum(x.square().sum() for x in tensors_in(model(*inputs)) if x.requires_grad).backward()
    fresh = pk.load_state_dict(build().double(), model.state_dict())
    assert repr(fresh) == repr(model)
    with torch.no_grad():
        assert_same(list(tensors_in(fresh.eval()(*inputs))), list(tensors_in(model.eval()(*inputs))), 1e-10)
    return {group.name: group for group in before}, model


def leave_together():
    """Without the interpreter's teardown, which gloo's threads sometimes abort."""
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


def torchrun(*arguments):
    """Two processes that meet on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    command = [sys.executable, *launcher, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def zero(model, *paths):
    for path in paths:
        for parameter in model.get_submodule(path).parameters():
            nn.init.zeros_(parameter)
    return model
