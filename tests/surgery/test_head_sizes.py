"""Finding, proving and cutting the directions of attention heads, and loading the result."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attention_models import (
    MODELS,
    ROWS,
    FromInput,
    Net,
    assert_same,
    build,
    graph_of,
    hugging_face,
    own,
    timm_vit,
    without_directions,
)

import prunekit as pk
from prunekit.graph.example import Example
from prunekit.planning.targets.cost import Cost
from prunekit.runtime.ranks import Ranks
from prunekit.runtime.wrappers import Wrappers
from prunekit.surgery.apply import apply
from prunekit.surgery.journal import transaction
from prunekit.surgery.plan import Plan, plan_between
from prunekit.surgery.proof.groups import analyse


def zeroed(model, graph, mask):
    """A dense copy with zeros in what the mask leaves out. It assumes only that each head's channels lie together."""
    model = copy.deepcopy(model)
    for number, attention in graph.attentions.items():
        gone = attention.free[~mask[graph.groups[number].units]]
        for projection in attention.projections:
            for key, dim in projection.places:
                rows = model.get_parameter(key).data.movedim(dim, 0)
                rows[np.isin(np.arange(len(rows)) % attention.size, gone)] = 0
        key, dim = attention.output.places[0]
        model.get_parameter(key).data.movedim(dim, 0)[~mask[graph.layouts[key][dim]]] = 0
    return model


def without_a_head(graph, mask):
    mask = mask.copy()
    for attention in graph.attentions.values():
        unit = graph.layouts[attention.output.weight][attention.output.dim][0]
        mask[unit] = bool(graph.groups[graph.group_of[unit]].locked)
    return mask


@pytest.mark.parametrize("name", MODELS)
def test_narrower_heads_equal_zeroed_directions_and_load(name):
    model, example = build(name)
    graph = graph_of(model, example)
    assert len(graph.attentions) == {"t5": 6}.get(name, 1 if isinstance(model, Net) else 2)
    narrower = without_directions(graph)
    for mask in (narrower, without_a_head(graph, narrower)):
        small = copy.deepcopy(model)
        apply(Plan(*json.loads(json.dumps(plan_between(graph, graph.whole(), mask)))), small)
        assert_same(small, zeroed(model, graph, mask), example)
        assert Cost(graph.macs).at(graph.widths(mask)) == pk.count(small, example).macs

        fresh = build(name)[0]
        pk.load_state_dict(fresh, dict(small.state_dict()))
        assert_same(fresh, small, example, 0)


@pytest.mark.parametrize("name", ["timm", "bert", "gpt2"])
def test_heads_and_directions_can_go_in_either_order(name):
    model, example = build(name)
    graph = graph_of(model, example)
    last = without_a_head(graph, without_directions(graph, 8))
    for first in (without_directions(graph), without_a_head(graph, graph.whole())):
        small, fresh = copy.deepcopy(model), copy.deepcopy(model)
        apply(plan_between(graph, graph.whole(), first), small)
        apply(plan_between(graph, first, last), small)
        pk.load_state_dict(fresh, small.state_dict())
        assert_same(fresh, zeroed(model, graph, last), example)


def narrowed(name):
    model, example = build(name)
    graph = graph_of(model, example)
    apply(plan_between(graph, graph.whole(), without_directions(graph, 8)), model)
    return model, example


def test_the_scale_holds_on_a_path_that_the_example_did_not_take():
    model, example = narrowed("timm")
    unfused = build("timm_unfused")[0]
    pk.load_state_dict(unfused, model.state_dict())
    assert_same(unfused, model, example)
    assert_same(pickle.loads(pickle.dumps(model)), model, example, 0)


@pytest.mark.parametrize("name", ["timm", "bert", "gpt2", "vit"])
def test_a_new_pruner_takes_heads_from_a_narrowed_model(name):
    model, example = narrowed(name)
    pruner = pk.Pruner(model, None, example, score="l2")
    assert not any("head size" in group.name for group in pruner.groups)
    heads = next(group for group in pruner.groups if group.channels_per_unit == 8)
    pruner.remove(heads.name, [0])
    fresh = build(name)[0]
    pk.load_state_dict(fresh, model.state_dict())
    assert_same(fresh, model, example, 0)


def test_the_undo_is_exact():
    model, example = build("timm")
    graph, state = graph_of(model, example), copy.deepcopy(model.state_dict())
    with pytest.raises(ZeroDivisionError), transaction(Wrappers(model)) as journal:
        apply(plan_between(graph, graph.whole(), without_directions(graph)), model, journal)
        raise ZeroDivisionError
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert (model.blocks[0].attn.head_dim, model.blocks[0].attn.scale) == (16, 0.25)


def test_a_size_from_the_input_needs_adapting():
    torch.manual_seed(0)
    model, fresh = Net(FromInput()), Net(FromInput())
    assert not graph_of(model, ROWS).attentions
    graph = graph_of(pk.adapt(model), ROWS)
    want = zeroed(model, graph, mask := without_directions(graph))
    apply(plan_between(graph, graph.whole(), mask), model)
    pk.load_state_dict(fresh, model.state_dict())
    assert fresh.attention.out.in_features == 16
    assert_same(fresh, want, ROWS)


def test_a_head_size_that_the_example_does_not_read_follows():
    model, example = own()
    model.attention.head_dim, model.attention.window = 16, 16
    graph = graph_of(model, example)
    apply(plan_between(graph, graph.whole(), without_directions(graph)), model)
    assert (model.attention.head_dim, model.attention.window) == (12, 16)


def tied():
    model, example = own()
    model.attention.k.weight = model.attention.q.weight
    return model, example


def with_unreached_layer():
    model, example = own()
    model.attention.other_keys = torch.nn.Linear(24, 64)
    return model, example


def nonlinear_in_training():
    model, example = own()
    model.attention.inside = lambda q, k, v: (q, k, v.tanh() if model.training else v)
    return model, example


UNFIT = {
    "cosine": lambda: own(inside=lambda q, k, v: (F.normalize(q, dim=-1), k, v)),
    "nonlinear keys": lambda: own(inside=lambda q, k, v: (q, k.relu(), v)),
    "shifted queries": lambda: own(inside=lambda q, k, v: (q + 1, k, v)),
    "queries in the values": lambda: own(inside=lambda q, k, v: (q, k, v + q)),
    "fixed size": lambda: own(inside=lambda q, k, v: (q.reshape(-1, 4, 7, 16), k, v)),
    "unknown scale": lambda: own(scale="log"),
    "tied": tied,
    "unreached": with_unreached_layer,
    "nonlinear in training": nonlinear_in_training,
    "normed": lambda: timm_vit(qk_norm=True),
    "rotary": lambda: hugging_face("llama", "CausalLM"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_what_cannot_be_proven_keeps_its_head_size(name):
    assert not graph_of(*UNFIT[name]()).attentions


def test_a_branch_on_the_head_size_is_found_at_the_planned_size():
    model, example = own(size=32, inside=lambda q, k, v: (q, k, -v if v.shape[-1] == 8 else v))
    graph, recheck = analyse(model, Example(example), (), Ranks(), head_sizes=True)
    assert recheck.is_due() and not recheck.fault(graph, graph.whole(), without_directions(graph, 16))
    assert recheck.fault(graph, graph.whole(), without_directions(graph, 24)).group in graph.attentions
