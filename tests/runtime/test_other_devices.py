"""What CUDA, MPS and half precision need, as far as a CPU can show it."""

import copy
from functools import partial

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from support import Basic, Residual, Wired, assert_same, batch, chain, images, locks, sgd, train_step, widths
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit as pk
from prunekit.cli.launch import backend_for
from prunekit.integrations.lightning import PruningCallback
from prunekit.runtime import tensors_in


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
def test_autocast_leaves_the_scores_of_a_cell_as_they_are(cell):
    def forward(m, x):
        state = None
        for row in m.embed(x).unbind(1):
            state = m.cell(row, state)
        return m.out(state[0] if isinstance(state, tuple) else state)

    model, x = Wired(forward, embed=nn.Linear(3, 8), cell=cell(8, 8), out=nn.Linear(8, 2)), torch.randn(32, 6, 3)

    def total(enabled):
        pruner = pk.Pruner(model, None, x, repair=False)
        with pruner.scoring():
            for _ in range(2):
                with torch.autocast("cpu", enabled=enabled):
                    loss = model(x).float().square().mean()
                loss.backward()
        return torch.stack([scores.sum() for scores in pruner.scores().values()])

    assert (total(True) / total(False)).tolist() == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_slice_assignment_in_half_precision_locks_nothing(dtype):
    def forward(m, x):
        y = m.a(x)
        shifted = torch.zeros_like(y)
        shifted[:, 1:] = y[:, :-1]
        shifted[x[..., 0] > 1] = 0
        return m.b(shifted)

    model = Wired(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 2)).to(dtype)
    assert locks(pk.Pruner(model, None, torch.randn(2, 3, 4).to(dtype))).keys() == {"b"}


@pytest.mark.filterwarnings("ignore")
def test_lightning_in_true_half_precision():
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = chain(8, 8)

        def forward(self, x):
            return self.net(x)

        def training_step(self, examples):
            return F.cross_entropy(self(examples[0]), examples[1])

        def configure_optimizers(self):
            return sgd(self)

    callback, model = PruningCallback(images(), 2, keep=pk.Macs(0.5), distill=True), Lit()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(precision="bf16-true", accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader([batch(step) for step in range(5)], None))
    assert callback.pruner.done and {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_running_out_of_memory_is_never_a_lock():
    """Each forward pass of the analysis fails in turn, as on CUDA or as on MPS."""
    errors = [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")]
    calls, first = [], [np.inf]

    def relu(x):
        calls.append(None)
        if len(calls) > first[0]:
            raise errors[first[0] % 2]
        return x.relu()

    def forward(m, x):
        x = relu(m.a(x))
        return m.out(x + m.b(x))

    model = Wired(forward, a=nn.Linear(3, 4), b=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), out=nn.Linear(4, 2))
    pk.Pruner(model, None, x := torch.randn(2, 3), blocks=True)
    for first[0] in range(len(calls)):
        calls.clear()
        with pytest.raises(pk.PruneError, match="The analysis ran out of memory") as caught:
            pk.Pruner(model, None, x, blocks=True)
        assert isinstance(caught.value, torch.OutOfMemoryError)


def everything(x, y):
    """Each way to prune, with a model that is made outside."""

    def run(models):
        looped, once, fresh = models
        optimizer = sgd(looped)
        with pk.Pruner(looped, optimizer, x, keep=pk.Macs(0.5), distill=True, blocks=True) as pruner:
            for _ in range(5):
                optimizer.zero_grad()
                (F.cross_entropy(looped(x), y) + pruner.distillation_loss(x)).backward()
                optimizer.step()
                pruner.prune_every(2)
        pk.prune_once(once, x, [x, x.flip(2), x.flip(3)], keep=pk.Macs(0.5), refine=3)
        pk.load_state_dict(fresh, looped.state_dict(), example=x)
        return [model.state_dict() for model in models]

    return run


def three_models():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), Basic(8, 8), Basic(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    )
    return [copy.deepcopy(model) for _ in range(3)]


class LikeMps(TorchFunctionMode):
    """It fails the test on what that device lacks or does unsafely."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == "cholesky_solve" or (kwargs or {}).get("non_blocking"):
            pytest.fail(f"{func} with {kwargs}")
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:The batches")
def test_nothing_calls_what_mps_lacks_and_the_default_device_changes_nothing():
    run, models = everything(images(16, size=16), batch(0, 16)[1]), three_models()
    with torch.device("meta"):
        found = run(models)
    with LikeMps():
        expected = run(three_models())
    assert expected[1]["5.weight"].isfinite().all()
    assert_same(found, expected)


class NoDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(x.dtype == torch.float64 for x in tensors_in(result)) and func is torch.ops.aten._to_copy.default:
            raise TypeError("this device has no float64")
        return result


def test_the_proof_needs_no_float64():
    with NoDoubles():
        pruner = pk.Pruner(Residual(), None, images())
    assert locks(pruner) == locks(pk.Pruner(Residual(), None, images()))


def test_a_linear_that_arrives_whole_is_counted_and_traced():
    """Below autograd, as on MPS, nothing has turned it into a matrix product yet."""

    def plain(m, x):
        return m.b(F.linear(m.a(x).relu(), m.weight))

    def whole(m, x):
        with torch._C._AutoDispatchBelowAutograd():
            return plain(m, x)

    found = []
    for forward in (plain, whole):
        model = Wired(forward, a=nn.Linear(3, 8), b=nn.Linear(6, 2), weight=nn.Parameter(torch.randn(6, 8)))
        pruner = pk.Pruner(model, None, x := torch.randn(2, 5, 3))
        found.append((pk.count(model, x), widths(pruner), pruner.remove("a", [0]).macs))
    assert found[0] == found[1] and found[0][0].macs == 5 * (24 + 48 + 12)


def test_device_hooks_lock_nothing():
    model = nn.Sequential(nn.Linear(4, 1100), nn.ReLU(), nn.Linear(1100, 1100), nn.ReLU(), nn.Linear(1100, 2))
    twin, x = copy.deepcopy(model), torch.randn(2, 4)
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=module is model))
    for each in (model, twin):
        pruner = pk.Pruner(each, None, x, keep=pk.Macs(0.5), rounds=1, repair=False)
        with pruner.scoring():
            each(x).sum().backward()
        pruner.prune()
    assert_same(model(x), twin(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_kernel_that_exists_only_in_half_precision_is_proven_there(dtype):
    def kernel(x):
        if x.dtype != dtype:
            raise RuntimeError(f"only {dtype} is supported")
        return x.tanh()

    def forward(m, x):
        return m.out(m.b(kernel(m.a(x))) * torch.arange(16).to(x).repeat(4)[: m.b.weight.shape[0]])

    model = Wired(forward, a=nn.Linear(4, 64), b=nn.Linear(64, 64), out=nn.Linear(64, 2)).to(dtype)
    assert locks(pk.Pruner(model, None, torch.randn(2, 4).to(dtype))).keys() == {"b", "out"}


@pytest.mark.filterwarnings("ignore:The batches")
def test_a_recurrent_model_leaves_the_precision_settings_alone(request):
    """Once the conv's setting differs from the RNN's, reading the older one for both raises."""
    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision, x = "ieee", torch.randn(8, 5, 3)
    model = Wired(lambda m, x: m.out(m.gru(x)[0]), gru=nn.GRU(3, 8, batch_first=True), out=nn.Linear(8, 2))
    assert pk.prune_once(model, x, [x] * 2, keep=pk.Macs(0.5), refine=0).done
    assert torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "ieee"


@pytest.mark.parametrize("has_nccl", [False, True])
def test_the_command_line_uses_nccl_only_where_there_is_one(monkeypatch, has_nccl):
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: has_nccl or name != "nccl")
    assert backend_for(torch.device("cuda")) == ("nccl" if has_nccl else "gloo")


def test_repairs_sums_cross_the_ranks_once_a_prune():
    class Counting:
        count, sizes = 2, []

        def sum(self, tensor):
            self.sizes.append(tensor.numel())
            return 2 * tensor

    model = Residual()
    optimizer = sgd(model)
    pruner = pk.Pruner(model, optimizer, images(), window=4)
    pruner.engine.calibrator.ranks = ranks = Counting()
    with pruner:
        for step in range(4):
            train_step(model, optimizer, step)
            pruner.prune_every(4)
    scores = 2 * (8 + 6 + 12 + 5 + 1)
    assert ranks.sizes[:4] == [scores] * 4 and len(ranks.sizes) == 5 and ranks.sizes[4] > scores
