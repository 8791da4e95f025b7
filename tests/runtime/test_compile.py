"""A compiled model is scored like the eager one, and stays compiled."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Residual, assert_same, batch, chain, images, sgd, train_step
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import prunekit as pk


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Backend:
    def __init__(self):
        self.compiles = self.runs = 0

    def __call__(self, graph, inputs):
        self.compiles += 1
        compiled = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph))(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="scoring compiled code is refused there")


def loop(model, steps, every, **options):
    optimizer = sgd(model)
    train_step(model, optimizer)  # compiled before there are any hooks
    with pk.Pruner(model, optimizer, images(), **options) as pruner:
        for step in range(steps):
            train_step(model, optimizer, step)
            pruner.prune_every(every)
    train_step(model, optimizer)
    return pruner


def assert_same_run(pruner, reference):
    assert [event.removed for event in pruner.history] == [event.removed for event in reference.history]
    got, want = (
        [s for event in p.history for scores in event.scores.values() for s in scores] for p in (pruner, reference)
    )
    assert got == pytest.approx(want, rel=1e-2)


def test_twenty_prunes_stay_compiled_and_settings_are_restored():
    eager, backend = chain(20, 16, 12), Backend()
    model = torch.compile(copy.deepcopy(eager), backend=backend, fullgraph=True)
    settings = torch._dynamo.config.get_config_copy()
    options = {"window": 1, "min_channels": 2, "allocation": "uniform"}
    pruner = loop(model, 40, 2, **options)
    assert len(pruner.history) == 20
    assert backend.runs == 42 and backend.compiles <= 6
    assert torch._dynamo.config.get_config_copy() == settings
    assert not any(vars(parameter).get("_dynamo_weak_dynamic_indices") for parameter in model.parameters())
    assert_same_run(pruner, loop(eager, 40, 2, **options))
    assert_same(model._orig_mod.state_dict(), eager.state_dict(), 1e-5)


@pytest.mark.parametrize("options", [{}, {"distill": True, "refine": 2}])
def test_a_run_compiles_once_for_each_width_and_once_for_each_window(options):
    class Specialising(Backend):
        """As Inductor does for a conv's channels."""

        def __call__(self, graph, inputs):
            [int(size) for size in inputs if isinstance(size, torch.SymInt)]
            return super().__call__(graph, inputs)

    backend = Specialising()
    model = torch.compile(chain(20, 16), backend=backend, fullgraph=True)
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.4), rounds=2, window=3, **options) as pruner:
        for step in range(15):
            x, y = batch(step, 16)
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) + (pruner.distillation_loss(x) if options else 0)).backward()
            optimizer.step()
            pruner.prune_every(6)
    assert pruner.done and backend.runs == 15 and backend.compiles <= 3 + 2


def test_compiled_parts_keep_their_plain_names():
    eager, backend = Residual(), Backend()
    model = copy.deepcopy(eager)
    model.inner = torch.compile(model.inner, backend=backend)
    model.wide.compile(backend=backend)
    assert_same_run(loop(model, 3, 1, units=2), loop(eager, 3, 1, units=2))
    assert repr(pk.load_state_dict(Residual(), model.state_dict())) == repr(eager)


def test_prunes_outside_a_scope_stay_compiled():
    backend = Backend()
    model = torch.compile(chain(16), backend=backend)
    pruner = pk.Pruner(model, None, images(), score="l1")
    for _ in range(10):
        pruner.prune()
        with torch.no_grad():
            model(images())
    assert backend.runs == 10


def test_a_torch_that_loses_compiled_scores_is_refused(monkeypatch):
    model = torch.compile(Residual(), backend="aot_eager")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(pk.PruneError, match="Upgrade torch"):
        pk.Pruner(model, None, images())
