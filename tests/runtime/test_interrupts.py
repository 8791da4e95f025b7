"""Ctrl-C at a line of prunekit, for every line that runs, and what else may be left behind."""

import copy
import gc
import random
import sys
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import Residual, Wired, assert_same, hook_count, images, sgd, train_step
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import prunekit as pk
from prunekit.runtime.files import write_atomically

PACKAGE = str(Path(pk.__file__).parent)
# Every line of these is tried. The others change nothing of the user's, so a sample of them is.
CHANGING = ("sandbox.py", "snapshots.py", "interrupts.py", "journal.py", "loading.py", "resizing.py", "oneshot.py")
CHANGING += ("attachment.py", "reconstruction.py", "at_once.py")
X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def frozen_heap():
    """The cycle collector then skips all that earlier tests left, and is quick."""
    gc.freeze()
    yield
    gc.unfreeze()


def traced(work, on_line, files=PACKAGE):
    def trace(frame, event, _):
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(files) else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)


def interrupted_at(line, work):
    """Gives the error, whose traceback a notebook would keep."""

    def interrupt(now):
        if now == line:
            raise KeyboardInterrupt

    try:
        traced(work, interrupt, files=line[0])
    except KeyboardInterrupt as error:
        return error


def torch_state():
    modes = len(_get_current_dispatch_mode_stack()), len(_get_current_function_mode_stack())
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.mha.get_fastpath_enabled()
    return *modes, *flags, torch.get_default_dtype(), torch._dynamo.eval_frame._stance


def outline(model):
    modules = [(type(module), sorted(vars(module)), module.training) for module in model.modules()]
    return repr(model), modules, [(id(p), type(p), p.requires_grad, p.grad) for p in model.parameters()]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))


def small_state():
    pk.Pruner(model := build(), None, X).remove("0", [1])
    return {key: x + 1 for key, x in model.state_dict().items()}


WORK = {
    "construction": lambda model, state: pk.Pruner(model, None, X[:2]),
    "loading": lambda model, state: pk.load_state_dict(model, state, example=X[:2]),
    "reconstruction": lambda model, _: pk.prune_once(model, X[:2], [X] * 3, keep=pk.Macs(0.7), rounds=1, refine=1),
}


@pytest.mark.parametrize("name", WORK)
def test_ctrl_c_leaves_the_model_as_it_was_or_finished(name):
    state, lines, finished, before = small_state(), {}, build(), torch_state()
    earlier = set()
    if name != "construction":  # whose own case tries the lines of the analysis
        traced(lambda: WORK["construction"](build(), state), earlier.add)
    traced(lambda: WORK[name](finished, state), lines.setdefault)
    lines = [line for line in lines if name == "loading" or line not in earlier]
    others = [line for line in lines if line in earlier or not line[0].endswith(CHANGING)]
    for line in [*(line for line in lines if line not in others), *random.Random(0).sample(others, 25)]:
        model = build()
        dense, expected = copy.deepcopy(model.state_dict()), outline(model)
        error = interrupted_at(line, lambda: WORK[name](model, state))  # noqa: B023
        for _ in range(2):
            assert torch_state() == before and hook_count(model) == 0, line
            if name != "construction" and len(model[0].weight) < 6:
                assert_same(model.state_dict(), finished.state_dict())
            else:
                assert outline(model) == expected, line
                assert_same(model.state_dict(), dense)
            error = None  # noqa: F841


class Log:
    def __init__(self):
        self.rows = []


def test_analysis_leaves_no_outputs_in_the_models_containers():
    def forward(m, x):
        y = m.b(m.a(x))
        for rows in (m.nested["outputs"], m.pair[0], m.record.rows, m.log.rows, m.by_name["new"], m.recent):
            rows.append(y)
        m.record.last = y
        return y

    model = type("Keeper", (Wired,), {})(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    model.nested, model.pair, model.record, model.log = {"outputs": []}, ([], 1), SimpleNamespace(rows=[]), Log()
    model.by_name, model.recent = defaultdict(list), deque([1, 2], maxlen=2)
    pk.count(model, X)
    pk.Pruner(model, None, X)
    assert (model.nested, model.pair, vars(model.record)) == ({"outputs": []}, ([], 1), {"rows": []})
    assert (model.log.rows, model.by_name, list(model.recent)) == ([], {}, [1, 2])


@pytest.mark.parametrize("options", [{"score": "l2"}, {}, {"repair": True}, {"keep": pk.Macs(0.3), "rounds": 6}])
def test_a_prune_leaves_nothing_for_the_cycle_collector(options):
    model = Residual()
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images(), window=1, **options) as pruner:
        for step in range(12):
            if step == 4:
                gc.collect()
                gc.disable()
            train_step(model, optimizer, step)
            pruner.prune_every(2)
        garbage = gc.collect()
        gc.enable()
    assert garbage == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named_and_leaves_the_old_file_alone(tmp_path):
    def write(partial):
        partial.write_bytes(b"half")
        torch.save(torch.zeros(10_000), "/dev/full")

    (path := tmp_path / "checkpoint.pt").write_bytes(b"old")
    with pytest.raises(pk.PruneError, match=r"Cannot write .*checkpoint\.pt.*disk is full"):
        write_atomically(path, write)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("checkpoint.pt", b"old")]
