"""Scores against finite differences and the papers' formulas."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, backward, batch, block, chain, conv, images, sgd, train_step, widths
from torch import nn

import prunekit as pk

# Each group of Residual, and the layers that read it.
READERS = {"stem.0": ["inner.0", "wide.0"], "inner.0": ["back"], "wide.0": ["head"]}


def gate_slopes(model, readers, width, loss, examples, step=1e-6):
    """[examples, width]: the loss's slope in a gate on one example's channel, by central differences."""
    gates = torch.ones(examples, width, dtype=torch.float64)

    def gate(_, args):
        return (args[0].reshape(examples, width, -1) * gates[..., None]).view_as(args[0])

    handles = [model.get_submodule(name).register_forward_pre_hook(gate) for name in readers]
    slopes = torch.zeros_like(gates)
    with torch.no_grad():
        for index in range(gates.numel()):
            for sign in (1, -1):
                gates.view(-1)[index] = 1 + sign * step
                slopes.view(-1)[index] += sign * loss() / (2 * step)
            gates.view(-1)[index] = 1
    for handle in handles:
        handle.remove()
    return slopes


def scores_of(model, run, example=None, **options):
    pruner = pk.Pruner(
        model, None, batch(0, dtype=next(model.parameters()).dtype)[0] if example is None else example, **options
    )
    with pruner.scoring():
        run()
    return pruner.scores()


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=1e-14)


@pytest.fixture(scope="module")
def scored_residual():
    """A model, and its scores from `backward`. Copy them before use."""
    torch.manual_seed(0)
    model = Residual().double()
    return model, scores_of(model, lambda: backward(model))


def normalised(values):
    return values / values.norm()


FORMULAS = {
    "taylor": lambda batches: torch.cat(batches).square().mean(0),
    "molchanov2017": lambda batches: normalised(torch.cat(batches).abs().mean(0)),
    "molchanov2019": lambda batches: torch.stack([slopes.sum(0).square() for slopes in batches]).mean(0),
}


@pytest.mark.parametrize("score", FORMULAS)
def test_taylor_criteria_match_finite_differences(score):
    model = Residual().double()
    batches = [batch(0, 4, torch.float64), batch(1, 3, torch.float64)]
    losses = [lambda x=x, y=y: F.cross_entropy(model(x), y) for x, y in batches]
    got = scores_of(model, lambda: [loss().backward() for loss in losses], score=score)
    for name, readers in READERS.items():
        slopes = [
            gate_slopes(model, readers, len(got[name]), loss, size) for loss, size in zip(losses, (4, 3), strict=True)
        ]
        assert_close(got[name], FORMULAS[score](slopes), 1e-4)


def test_molchanov2017_subtracts_its_flops_penalty():
    # At this size the penalty, 0.001 for each MFLOP of a filter, outweighs the normalised scores.
    model, x = chain(4, 4, 4), images(1, size=640)
    pruner = pk.Pruner(model, None, x, score="molchanov2017", units=3)
    with pruner.scoring():
        model(x).square().sum().backward()
    flops = {"0": 2 * 640**2 * 27, "2": 2 * 640**2 * 36, "4": 2 * 640**2 * 36}
    ranked = sorted(
        (s - 1e-3 * flops[n] / 1e6, n, i) for n, v in pruner.scores().items() for i, s in enumerate(v.tolist())
    )
    assert {(name, i) for name, picks in pruner.plan().removed.items() for i in picks} == {r[1:] for r in ranked[:3]}


def test_weight_criteria():
    model = Residual()
    nn.init.normal_(model.inner[1].weight)
    for score, power in (("l1", 1), ("l2", 2)):
        norms = torch.cat([model.stem[0].weight.flatten(1), model.back.weight.flatten(1)], 1).norm(power, dim=1)
        assert_close(scores_of(model, lambda: None, score=score)["stem.0"], norms / norms.sum())
    assert_close(scores_of(model, lambda: None, score="bn_scale")["inner.0"], model.inner[1].weight.abs())
    with pytest.raises(pk.PruneError, match="no BatchNorm"), pytest.warns(pk.PruneWarning):
        pk.Pruner(chain(4), None, images(), score="bn_scale").__enter__()


def test_random_scores_follow_the_seed_and_spare_the_random_state():
    def draw(seed):
        torch.manual_seed(seed)
        pruner = pk.Pruner(chain(8, 8), None, images(), score="random", units=5)
        state = torch.get_rng_state()
        assert pruner.plan().removed == pruner.prune().removed
        assert torch.equal(state, torch.get_rng_state())
        return pruner.history[0].removed

    assert draw(1) == draw(1) != draw(2)


def test_a_callable_scores_groups():
    pruner = pk.Pruner(chain(4), None, images(), score=lambda group: -torch.arange(group.width), units=2)
    assert pruner.prune().removed == {"0": [2, 3]}
    for score, words in [
        (lambda g: torch.ones(3), "shape"),
        (lambda g: None, "tensor"),
        (lambda g: torch.ones(4) / 0, "finite"),
    ]:
        with pytest.raises(pk.PruneError, match=words):
            pk.Pruner(chain(4), None, images(), score=score).prune()


def penalised(model):
    x, y = batch(0, dtype=torch.float64)
    (F.cross_entropy(model(x), y) + sum(p.square().sum() for p in model.parameters())).backward()


def with_validation(model):
    with torch.no_grad():
        model(images().double())
    backward(model)
    model(images(7).double())
    with torch.inference_mode():
        model(images().double())


def with_overflow(model):
    (model(images().double()).sum() * torch.inf).backward()
    backward(model)
    model(images().double() * torch.nan).sum().backward()


def in_two_halves(model):
    x, y = batch(0, dtype=torch.float64)
    loss = F.cross_entropy(model.forward(x), y)
    (0.25 * loss).backward(retain_graph=True)
    (0.75 * loss).backward()


def with_saliency(model):
    x = images().double().requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    backward(model)


def with_a_copy(model):
    backward(model)
    backward(copy.deepcopy(model), 5)


@pytest.mark.parametrize("run", [penalised, with_validation, with_overflow, in_two_halves, with_saliency, with_a_copy])
def test_only_the_loss_counts(run, scored_residual):
    model, want = copy.deepcopy(scored_residual)
    assert_close(scores_of(model, lambda: run(model)), want, 1e-9)


def test_eval_passes_in_a_training_loop_do_not_count(scored_residual):
    model, want = copy.deepcopy(scored_residual)
    with pk.Pruner(model, None, images().double()) as pruner:
        backward(model)
        backward(model.eval(), 1)
        assert_same(pruner.scores(), want)


def test_two_forward_passes_in_one_backward_are_separate_examples():
    model = Residual().double()
    first, second = (lambda x=x: model(x).square().sum() for x in (images().double(), images().double()))
    together = scores_of(model, lambda: (first() + second()).backward())
    assert_close(together, scores_of(model, lambda: (first().backward(), second().backward())), 1e-9)


def test_scoring_changes_no_gradient_and_runs_no_extra_pass():
    model, calls = Residual(), []
    plain = copy.deepcopy(model)
    backward(plain)
    with pk.Pruner(model, None, images()) as pruner:
        model.stem.register_forward_hook(lambda *_: calls.append(1))
        backward(model)
        assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
        assert pruner.scores() and calls == [1]


def test_examples_are_found_in_any_dimension():
    x = torch.randn(4, 4, 3, dtype=torch.float64)
    layers = {"a": nn.Linear(3, 6).double(), "b": nn.Linear(6, 2).double()}
    first = Wired(lambda m, x: m.b(m.a(x).tanh()), **layers)
    second = Wired(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh()), **layers)
    direct = Wired(lambda m, x: m.b.forward(m.a.forward(x).tanh()), **layers)
    results = [scores_of(m, lambda m=m: m(x).square().sum().backward(), x) for m in (first, second, direct)]
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_recurrent_units_use_weight_times_gradient_without_the_penalty():
    model = Wired(lambda m, x: m.out(m.gru(x)[0]), gru=nn.GRU(3, 6), out=nn.Linear(6, 2)).double()
    x = torch.randn(5, 4, 3, dtype=torch.float64)
    model(x).square().sum().backward()
    slopes = sum((w * w.grad).sum(0) for w in (model.gru.weight_hh_l0, model.out.weight)).detach()
    got = scores_of(model, lambda: (model(x).square().sum() + model.gru.weight_hh_l0.square().sum()).backward(), x)
    assert_close(got["gru"], slopes.square() / 4)


def test_half_precision_is_summed_in_float32():
    model = chain(8, 8)
    half = copy.deepcopy(model).bfloat16()
    got, want = scores_of(half, lambda: backward(half)), scores_of(model, lambda: backward(model))
    assert got["0"].dtype == torch.float32
    assert (got["0"] - want["0"]).norm() < 0.05 * want["0"].norm()


def test_a_frozen_layer_is_scored_through_its_consumer(scored_residual):
    model, want = copy.deepcopy(scored_residual)
    model.stem.requires_grad_(False)
    assert_close(scores_of(model, lambda: backward(model))["wide.0"], want["wide.0"])
    model = chain(4, 4).double()
    want = scores_of(model, lambda: backward(model))
    model[0].requires_grad_(False)
    assert_close(scores_of(model, lambda: backward(model)), want)


def test_a_group_without_gradient_is_skipped_not_ranked_as_zero():
    def wiring(m, x):
        return m.out(m.a(x)), m.aux(m.side(x))

    model = Wired(wiring, a=block(3, 6), out=conv(6, 2), side=block(3, 6), aux=conv(6, 2))
    with pk.Pruner(model, None, images(), units=5) as pruner:
        model(images())[0].square().sum().backward()
        with pytest.warns(pk.PruneWarning, match="side.0.*no gradient"):
            event = pruner.prune()
        assert list(event.skipped) == ["side.0"] and "skipped" in pruner.summary()
        model(images())[0].square().sum().backward()
        with pytest.warns(pk.PruneWarning, match="No group that has scores"):
            assert pruner.prune_every(1) is None
    assert widths(pruner) == {"a.0": 1, "side.0": 6}


def test_no_scores_is_an_error_with_the_remedy():
    pruner = pk.Pruner(chain(4), None, images())
    for ask in (pruner.prune, pruner.plan, pruner.scores):
        with pytest.raises(pk.PruneError, match=r"scoring\(\)"):
            ask()
    assert [pruner.prune_every(1) for _ in range(24)] == [None] * 24
    with pytest.raises(pk.PruneError, match="no scores"):
        pruner.prune_every(1)


def test_only_the_window_is_scored():
    model = chain(6, 4)
    twin = copy.deepcopy(model)
    with pk.Pruner(model, None, images(), window=2) as pruner:
        for step in range(6):
            backward(model, step)
            got = pruner.scores() if step == 5 else None
            pruner.prune_every(6)
    assert_close(got, scores_of(twin, lambda: [backward(twin, step) for step in (4, 5)]))


def test_a_step_that_overflows_postpones_the_prune():
    model = chain(4)
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images()) as pruner:
        with pytest.warns(pk.PruneWarning, match="waited 25 steps"):
            for _ in range(25):
                (model(images()).sum() * torch.inf).backward()
                assert pruner.prune_every(1) is None
        train_step(model, optimizer)
        assert pruner.prune_every(1).step == 26


def test_large_inputs_are_summed_in_pieces_to_the_same_scores(monkeypatch):
    def scores():
        torch.manual_seed(0)
        model = chain(6, 7)
        pruner = pk.Pruner(model, None, images())
        with pruner.scoring():
            model(images(5)).square().sum().backward()
        return pruner.scores()

    want = scores()
    monkeypatch.setattr("prunekit.scoring.hooks.CPU_CHUNK", 2 * 7 * 36)
    assert_same(scores(), want, 1e-6)
