"""Tensors and optimizer state shrink in place, all or nothing."""

import copy
import inspect
import signal

import pytest
import torch
from support import Residual, Wired, assert_same, backward, batch, chain, images, sgd, train_step, widths
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit as pk
from prunekit.surgery import journal


def test_parameters_keep_identity_type_layout_flags_hooks_and_gradients():
    model = Residual().double().to(memory_format=torch.channels_last)
    model.inner.requires_grad_(False)
    fired = []
    model.wide[0].weight.register_hook(lambda gradient: fired.append(gradient.shape))
    loss = backward(model)
    before = [(p, p.requires_grad) for p in model.parameters()]
    gradient = model.wide[0].weight.grad.clone()
    pruner = pk.Pruner(model, None, images().double())
    pruner.remove("stem.0", [0, 7])
    pruner.remove("wide.0", range(4))

    assert all(p is q and p.requires_grad == flag for p, (q, flag) in zip(model.parameters(), before, strict=True))
    assert_same(model.wide[0].weight.grad, gradient[4:, 1:7])
    for tensor in (model.wide[0].weight, model.wide[0].weight.grad, model.inner[0].weight):
        assert tensor.dtype == torch.float64 and tensor.is_contiguous(memory_format=torch.channels_last)
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    backward(model)
    assert loss.grad_fn and fired[-1] == (8, 6, 3, 3)


def optimizers():
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and kind.__name__ not in ("Optimizer", "LBFGS", "SparseAdam"):
            options = inspect.signature(kind).parameters
            base = {
                name: value
                for name, value in {"momentum": 0.9, "amsgrad": True, "centered": True}.items()
                if name in options
            }
            yield pytest.param(kind, base, id=kind.__name__)
            for flavour in sorted({"foreach", "fused"} & set(options)):
                yield pytest.param(kind, base | {flavour: True}, id=f"{kind.__name__}-{flavour}")


@pytest.mark.parametrize(("kind", "options"), list(optimizers()))
def test_every_optimizer_goes_on_as_one_built_for_the_small_model(kind, options):
    def build(model):
        parameters = [p for p in model.parameters() if p.dim() == 2 or kind.__name__ != "Muon"]
        optimizer = kind([{"params": parameters[:1], "lr": 0.02}, {"params": parameters[1:]}], lr=0.01, **options)
        return parameters, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            train_step(model, optimizer, step)
            scheduler.step()

    def network():
        return nn.Sequential(*chain(6, 5), nn.Tanh(), nn.Linear(5, 5))

    model = network().to(memory_format=torch.channels_last)
    parameters, optimizer, scheduler = build(model)
    run(model, optimizer, scheduler, range(3))
    saved, shapes = copy.deepcopy(optimizer.state_dict()), [p.shape for p in parameters]
    pruner = pk.Pruner(model, optimizer, images())
    for name in ("0", "2", "6"):
        pruner.remove(name, [0])

    # Index 0 went everywhere, so the right state is each tensor's tail. The twin is plainly laid out.
    for number, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.dim():
                sizes = zip(shapes[number], parameters[number].shape, value.shape, strict=True)
                state[name] = value[
                    tuple(slice(old - new if own > 1 else 0, None) for old, new, own in sizes)
                ].contiguous()
    twin = pk.load_state_dict(network(), model.state_dict())
    _, twin_optimizer, twin_scheduler = build(twin)
    twin_optimizer.load_state_dict(saved)
    twin_scheduler.load_state_dict(scheduler.state_dict())
    assert_same(optimizer.state_dict()["state"], saved["state"])
    run(model, optimizer, scheduler, range(3, 6))
    run(twin, twin_optimizer, twin_scheduler, range(3, 6))
    assert_same(model.state_dict(), twin.state_dict(), 1e-4)
    assert [group["lr"] for group in optimizer.param_groups] == [0.02 / 8, 0.01 / 8]


def test_lbfgs_starts_its_history_again():
    model = chain(6, 6)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        return backward(model)

    with pk.Pruner(model, optimizer, images(), units=2) as pruner:
        optimizer.step(closure)
        pruner.prune_every(1)
    assert optimizer.step(closure) > closure()


def test_sparse_adam_with_a_second_optimizer():
    model = Wired(lambda m, x: m.out(m.table(x)), table=nn.Embedding(9, 6, sparse=True), out=nn.Linear(6, 2))
    both, x = [torch.optim.SparseAdam(model.table.parameters()), sgd(model.out)], torch.tensor([[1, 2], [3, 1]])

    def step():
        model(x).square().sum().backward()
        for optimizer in both:
            optimizer.step()

    step()
    moment, gradient = both[0].state[model.table.weight]["exp_avg"].clone(), model.table.weight.grad.to_dense()
    pk.Pruner(model, both, x).remove("table", [0])
    assert_same(both[0].state[model.table.weight]["exp_avg"], moment[:, 1:])
    assert_same(model.table.weight.grad.to_dense(), gradient[:, 1:])
    step()


def snapshot(model, optimizer):
    gradients = [p.grad for p in model.parameters()]
    return copy.deepcopy([model.state_dict(), gradients, optimizer.state_dict()["state"]])


@pytest.mark.parametrize("value", [torch.ones(7, 7), [torch.ones(2)], object()])
def test_unknown_state_is_refused_by_name(value):
    model = Residual()
    optimizer = sgd(model)
    train_step(model, optimizer)
    pruner = pk.Pruner(model, optimizer, images(), score="l1", units=20)
    optimizer.state[model.wide[0].weight]["curvature"] = value
    for attempt in (pruner.prune, pruner.__enter__):
        with pytest.raises(pk.PruneError, match=r"SGD.*curvature.*wide\.0\.weight"):
            attempt()
    assert repr(model) == repr(Residual())


def test_the_wrong_optimizer_is_refused():
    with pytest.raises(pk.PruneError, match="none of this model's"):
        pk.Pruner(Residual(), sgd(Residual()), images())
    with pytest.raises(pk.PruneError, match=r"Pruner\(model, optimizer, example\)"):
        pk.Pruner(Residual(), images(), None)


class FailAt(TorchDispatchMode):
    def __init__(self, number, error):
        super().__init__()
        self.left, self.error = number, error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == 0:
            raise self.error
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failure_at_any_point_undoes_everything(error):
    model = Residual().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer)
    before, strides = snapshot(model, optimizer), [p.stride() for p in model.parameters()]
    pruner = pk.Pruner(model, optimizer, images(), score="random", units=12, allocation="uniform")
    for number in range(1, 10_000, 23):
        try:
            with FailAt(number, error):
                pruner.prune()
            break
        except error:
            assert_same(snapshot(model, optimizer), before)
            assert [p.stride() for p in model.parameters()] == strides
            assert repr(model) == repr(Residual()) and not pruner.history
    assert number > 200 and sum(widths(pruner).values()) == 14
    train_step(model, optimizer)


def test_ctrl_c_waits_for_the_cut_to_end(monkeypatch):
    model = Residual()
    optimizer = sgd(model)
    train_step(model, optimizer)
    pruner = pk.Pruner(model, optimizer, images(), score="l1", units=6)
    select = journal._select
    monkeypatch.setattr(journal, "_select", lambda *args: signal.raise_signal(signal.SIGINT) or select(*args))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pruner.prune()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert pruner.history[0].params == pk.count(model, images()).params
    train_step(model, optimizer)


def test_a_model_resized_elsewhere_is_refused():
    model = Residual()
    stale = pk.Pruner(model, None, images(), score="l1")
    pk.Pruner(model, None, images()).remove("inner.0", [0])
    with pytest.raises(pk.PruneError, match="resized elsewhere"):
        stale.prune()
    assert model(batch(0)[0]).shape == (4, 5)
