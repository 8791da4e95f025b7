"""The fit of single layers, and the streams that carry the samples from one to the next."""

import copy
from functools import wraps

import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, chain, conv, images
from torch import nn

from prunekit.graph.tracing.tape import Replay, Tape
from prunekit.recovery import layerwise_fit, streams
from prunekit.recovery.layerwise_fit import LayerwiseFit
from prunekit.recovery.streams import Recorder
from prunekit.runtime.offloading import Fetcher
from prunekit.runtime.progress import Progress
from prunekit.scoring.samples import Sample
from prunekit.surgery.plan import Plan


@torch.no_grad()
def error(model, dense, x):
    return ((model(x) - dense(x)).norm() / dense(x).norm()).item()


def samples(*batches):
    return [Sample(((x,), {}), []) for x in batches]


def recorder(model):
    return Recorder(model.eval().requires_grad_(False), Fetcher({}))


def fit(changed, dense, data):
    LayerwiseFit(recorder(changed), recorder(dense), Plan({}, [], {})).run(data[1:], data[:1], Progress({}))


@torch.no_grad()
def test_a_replay_gives_the_models_result_and_holds_little():
    def wiring(m, x):
        y = m.net(x).relu_()
        y[:, 0] += 1
        return torch.cat(y.chunk(2, 1)[::-1], 1).T * y.size(0)

    model, x = Wired(wiring, net=Residual()).eval(), images()
    with Tape() as tape:
        result = model(x)
    tape.keep(result)
    model.net.head.weight.mul_(2)
    replay = Replay(tape).run_to(len(tape.operations))
    assert_same(list(replay.values.values()), [model(x)])


LAYERS = {
    "3x3": lambda: [conv(6, 4)],
    "strided, dilated and grouped": lambda: [conv(6, 4, stride=2, dilation=2, groups=2)],
    "same padding, even kernel": lambda: [nn.Conv2d(6, 4, 2, padding="same")],
    "reflected padding": lambda: [conv(6, 4, padding_mode="reflect")],
    "depthwise": lambda: [conv(6, 6, groups=6)],
    "no bias, before a norm": lambda: [conv(6, 4, bias=False, padding=0), nn.BatchNorm2d(4)],
    "1-D": lambda: [nn.Flatten(2), nn.Conv1d(6, 4, 3)],
    "linear": lambda: [nn.Linear(6, 4)],
    "wide linear": lambda: [nn.Linear(6, 9)],
    "transposed": lambda: [nn.ConvTranspose2d(6, 4, (3, 2), 2, padding=(1, 0), output_padding=1, groups=2)],
    "a matrix product": lambda: [Wired(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(6, 4)))],
    "a transposed matrix": lambda: [Wired(lambda m, x: x @ m.w.T, w=nn.Parameter(torch.randn(6, 6)))],
    "weight_norm": lambda: [nn.utils.parametrizations.weight_norm(conv(6, 4))],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_makes_up_for_a_change_before_it(name):
    """Its inputs are doubled and, where no padding would show that, shifted. Least squares can undo both."""
    dense = nn.Sequential(Wired(lambda m, x: x * m.gain + m.shift, gain=torch.ones(()), shift=torch.zeros(())))
    dense = dense.extend(LAYERS[name]()).double().eval()
    changed = copy.deepcopy(dense)
    changed[0].gain *= 2
    changed[0].shift += name in ("no bias, before a norm", "linear", "reflected padding")
    data = samples(*images(256, 6).double().split(32))
    fit(changed, dense, data)
    assert error(changed, dense, images(8, 6).double()) < 2e-3


def test_a_branch_corrects_the_drift_of_its_shortcut():
    def wiring(m, x):
        return m.norm(m.branch(x)) + x * m.gain

    dense = Wired(wiring, branch=conv(3, 3, bias=False), norm=nn.BatchNorm2d(3), gain=torch.ones(())).eval()
    nn.init.uniform_(dense.norm.weight, 0.5, 2)
    changed, data = copy.deepcopy(dense), samples(*images(128).split(16))
    changed.gain /= 2
    fit(changed, dense, data)
    assert error(changed, dense, images()) < 2e-3


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_fit_that_a_parametrization_would_spoil_is_dropped(wrap):
    """Halving the weight would make up for the change, but spectral_norm scales that away."""
    dense = nn.Sequential(Wired(lambda m, x: x * m.gain, gain=torch.ones(())), wrap(nn.Linear(6, 4)))
    for _ in range(50):
        dense(torch.randn(1, 6)).detach()
    with torch.no_grad():
        dense.eval()(x := torch.randn(512, 6))
    changed = copy.deepcopy(dense)
    changed[0].gain *= 2
    before = error(changed, dense, x)
    fit(changed, dense, samples(*x.split(64)))
    assert error(changed, dense, x) <= before


def test_the_work_is_linear_in_depth(monkeypatch):
    def convolutions(depth):
        dense, calls = chain(*[4] * depth), []
        real = torch.conv2d
        with monkeypatch.context() as patch:
            patch.setattr(F, "conv2d", wraps(real)(lambda *args: calls.append(0) or real(*args)))
            fit(copy.deepcopy(dense), dense, samples(images(), images()))
        return len(calls)

    assert convolutions(16) == 4 * convolutions(4) > 0


def test_more_samples_join_as_the_activations_shrink(monkeypatch):
    dense = nn.Sequential(conv(3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 2))
    counts, solve = [], layerwise_fit._best_solution
    monkeypatch.setattr(streams, "SPARE_BYTES", 0)
    monkeypatch.setattr(layerwise_fit, "MIN_ROWS", 4 * 4 * 256)
    monkeypatch.setattr(layerwise_fit, "_best_solution", lambda *given: counts.append(given[2]) or solve(*given))
    changed = copy.deepcopy(dense)
    changed.insert(0, Wired(lambda m, x: 2 * x)), dense.insert(0, nn.Identity())
    fit(changed, dense, samples(*images(64, size=16).split(4)))
    assert counts[0] == 3 * 4 * 256 and counts[-1] == 15 * 4


PATHS = {  # each says whether one tape can serve all the batches
    "plain": (lambda m, x: m.b(m.a(x).relu()), True),
    "a branch on the input": (lambda m, x: m.b(m.a(x if x.sum() > -5 else -x)), True),
    "a branch on an activation": (lambda m, x: m.b(m.a(x) if m.b(m.a(x)).sum() > 0 else -m.a(x)), False),
    "a shape from the values": (lambda m, x: m.b(m.a(x[x[:, 0] > 0])), False),
    "a detour through NumPy": (lambda m, x: m.b(m.a(torch.from_numpy(x.numpy() + 1))), False),
    "a choice of rows": (lambda m, x: m.b(m.a(x)[x[:, 0].argsort()]), False),
}


@pytest.mark.parametrize("name", PATHS)
def test_batches_share_a_tape_only_where_it_gives_the_models_result(name):
    model = Wired(PATHS[name][0], a=nn.Linear(4, 8), b=nn.Linear(8, 2))
    source, tapes, batches = recorder(model), [], torch.randn(24, 6, 4)
    batches[:2] = batches[:2].abs()
    for x in batches:
        replay, recording = source.start(*samples(x))
        operations = recording.tape.operations
        assert_same(replay.read(len(operations), operations[-1].writes), [model(x)])
        tapes.append(recording.tape)
    assert (len(set(tapes)) < len(batches) / 2) == PATHS[name][1]
