"""Rotating heads, scoring their directions, and `prune_once` with narrower heads."""

import copy
import pickle

import numpy as np
import pytest
import torch
from attention_models import ROWS, assert_same, build, graph_of, head_sizes, logits, once, seeded

import prunekit as pk
from prunekit.recovery.head_rotation import rotate_heads
from prunekit.runtime.ranks import Ranks
from prunekit.runtime.wrappers import Wrappers
from prunekit.surgery.apply import apply
from prunekit.surgery.journal import Journal, undo_all
from prunekit.surgery.plan import plan_between

pytestmark = pytest.mark.filterwarnings("ignore:The batches give too few rows", "ignore:These groups end very thin")


def losses(model, example):
    result = logits(model, example)
    return (result * seeded(*result.shape).to(result)).flatten(1).sum(1)


def rotated(model, example, graph, journal=None, protected=(), followers=()):
    def run():
        losses(model, example).sum().backward()

    return rotate_heads(model, graph, graph.attentions, run, journal or Journal(), protected, Ranks(), followers)


@pytest.mark.parametrize("name", ["own_fixed_scale", "grouped_fused", "timm", "gpt2", "gpt_neox", "t5"])
def test_a_rotation_changes_no_output_and_is_undone_exactly(name):
    model, example = build(name)
    dense, follower, journal = copy.deepcopy(model), copy.deepcopy(model), Journal(Wrappers(model))
    graph = graph_of(model, example)
    rotated(model.requires_grad_(False), example, graph, journal, followers=[follower])
    for key in (key for attention in graph.attentions.values() for key in attention.keys):
        assert not torch.allclose(model.get_parameter(key), dense.get_parameter(key))
    assert_same(model, dense, example, 1e-3)
    assert_same(model, follower, example, 0)
    undo_all(Wrappers(model), journal)
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), atol=0, rtol=0)


def with_weak_heads():
    """Each head's keys and values vary in only 8 directions, which are hidden among 16. The keys have a large mean."""
    model, _ = build("grouped")
    for layer in (model.attention.k, model.attention.v):
        layer.weight.data = (torch.randn(2, 16, 8) @ torch.randn(2, 8, 24)).flatten(0, 1) / 12
    model.attention.k.bias.data += 5
    model.attention.v.bias.data.zero_()
    return model, seeded(32, 7, 24)


def test_directions_that_carry_nothing_come_last():
    model, x = with_weak_heads()
    dense, graph = copy.deepcopy(model), graph_of(model, ROWS)
    rotated(model, x, graph)
    mask = graph.whole()
    mask[-9:-1] = False
    apply(plan_between(graph, graph.whole(), mask), model)
    assert model.attention.size == 8
    assert_same(model, dense, ROWS, 2e-2)


@pytest.mark.parametrize("bias", [True, False])
def test_scores_are_squared_derivatives_by_a_gate_on_each_direction(bias):
    model, x = build("own" if bias else "own_fixed_scale")
    graph = graph_of(model, x)
    scores = rotated(model, x, graph)
    with scores.watching(graph.whole()):
        losses(model, x).sum().backward()
        (losses(model, x).sum() * np.nan).backward()
    (got,) = scores.means(len(x), Ranks()).values()

    # The gate is on the keys, where the scores read the queries.
    gate, layer = torch.ones(len(x), 1, 1, 16, requires_grad=True), model.attention
    results = []
    with layer.out.register_forward_pre_hook(lambda _, args: results.append(args[0].detach())):
        model(x)
    mean = results[0].mean((0, 1)).view(4, 16) * bias
    layer.inside = lambda q, k, v: (q, k * gate, (v - mean[:, None]) * gate + mean[:, None])
    want = torch.autograd.grad(losses(model, x).sum(), gate)[0].square().mean(0).flatten()
    np.testing.assert_allclose(got, want, rtol=1e-2, atol=1e-6)


class Replaying(Ranks):
    """Stands for two ranks, one after the other: the second adds the sums that the first noted."""

    def __init__(self, earlier=None):
        super().__init__()
        self.earlier, self.noted = earlier, []

    def sum(self, tensor):
        self.noted.append(tensor.clone())
        return tensor + self.earlier.pop(0) if self.earlier else tensor


def test_ranks_with_uneven_batches_rotate_as_one_process_does():
    model, x = build("own")
    graph, first = graph_of(model, x), Replaying()

    def with_batches(ranks, *batches):
        own = copy.deepcopy(model)
        run = lambda: [own(batch).square().sum().backward() for batch in batches]  # noqa: E731
        rotate_heads(own, graph, graph.attentions, run, Journal(), (), ranks)
        return own.attention.q.weight.abs()

    with_batches(first, x[:1], x[1:3])
    torch.testing.assert_close(with_batches(Replaying(first.noted), x[3:]), with_batches(Ranks(), x), atol=1e-3, rtol=0)


def test_half_precision_stays_so():
    model, x = build("own")
    model, x = model.bfloat16(), x.bfloat16()
    dense = copy.deepcopy(model)
    rotated(model, x, graph_of(model, x))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert (model(x) - dense(x)).norm() < 0.03 * dense(x).norm()


@pytest.mark.parametrize("rounds", [1, 2])
def test_prune_once_prefers_weak_directions_to_whole_heads(rounds):
    model, _ = with_weak_heads()
    dense = copy.deepcopy(model)
    pruner = once(model, ROWS, 0.65 if rounds == 1 else 0.5, rounds=rounds)
    assert head_sizes(pruner) == [8] and pruner.history[-1].macs == pk.count(model, ROWS).macs
    assert pruner.history[-1].params == pk.count(model, ROWS).params
    if rounds == 1:
        assert_same(model, dense, ROWS, 5e-2)


def test_the_returned_pruner_can_be_copied_and_the_model_pruned_again():
    model, example = build("timm")
    pruner = once(model, example, 0.7)
    assert 8 in head_sizes(pruner) and "blocks.0.attn (head size)" in pruner.summary()
    assert not any("(head size)" in name for name in pruner.history[-1].removed)
    again = pickle.loads(pickle.dumps(pruner))
    assert again.done and again.state_dict()["groups"] == pruner.state_dict()["groups"]
    pruner.load_state_dict(pruner.state_dict())
    with pruner.scoring():
        losses(model, example).sum().backward()
    assert len(pruner.scores()["blocks.0.attn.qkv"]) == model.blocks[0].attn.num_heads
    assert once(model, example).history[-1].macs == pk.count(model, example).macs
    fresh = build("timm")[0]
    pk.load_state_dict(fresh, model.state_dict(), example=example)
    assert_same(fresh, model, example, 0)


@pytest.mark.parametrize(
    "options",
    [{"repair": False}, {"score": "l2"}, {"allocation": "uniform"}, {"keep": pk.Channels(0.8)}],
    ids=str,
)
def test_some_options_leave_head_sizes_alone(options):
    model, example = build("own")
    assert not head_sizes(once(model, example, **options)) and model.attention.size == 16


@pytest.mark.filterwarnings("ignore:These layers lose inputs")
@pytest.mark.parametrize("how", ["frozen", "module", "heads", "head size"])
def test_protected_attention_is_not_rotated(how):
    model, example = build("timm")
    attention = model.blocks[0].attn
    attention.proj.requires_grad_(how != "frozen")
    ignore = {"module": [attention], "heads": ["blocks.0.attn.qkv"], "head size": ["blocks.0.attn (head size)"]}
    before = attention.proj.weight.detach().clone()
    pruner = once(model, example, 0.9, ignore=["patch_embed.proj", *ignore.get(how, [])])
    assert attention.head_dim == 16 and "blocks.1.attn (head size)" in pruner.history[-1].widths
    if how in ("frozen", "module"):
        assert torch.isin(attention.proj.weight, before).all()


def test_an_error_leaves_the_model_unrotated():
    model, example = build("own")
    state, calls = copy.deepcopy(model.state_dict()), []

    def loss(model, batch):
        calls.append(1 / torch.equal(model.attention.q.weight, state["attention.q.weight"]))
        return model(batch).square().mean()

    with pytest.raises(pk.PruneError, match="division by zero"):
        once(model, example, loss=loss)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_head_sizes_go_with_their_block():
    model, example = build("timm")
    pruner = once(model, example, 0.4, blocks=True, ignore=["patch_embed.proj"])
    assert pruner.history[-1].macs == pk.count(model, example).macs
    assert pickle.loads(pickle.dumps(pruner)).done
    fresh = build("timm")[0]
    pk.load_state_dict(fresh, model.state_dict())
    assert_same(fresh, model, example, 0)


def test_a_narrowed_model_exports(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x = build("timm")
    assert 8 in head_sizes(once(model, x, 0.7))
    program = torch.export.export(model, (x,))
    assert_same(program.module(), model, x)
    torch.onnx.export(program, f=tmp_path / "model.onnx", dynamo=True, verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], model(x).detach(), atol=1e-4)
