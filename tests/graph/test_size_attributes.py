"""Sizes that a user's module keeps as attributes follow a prune, and come back from the state dict."""

import copy
import dataclasses
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import Wired, assert_equals_zeroed, assert_same, conv, images, locks, prune_and_check, tagged
from torch import nn

import prunekit as pk
from prunekit.integrations.loading import resize_on_load


def sized(wiring, width=16, after=16, **sizes):
    def build():
        model = Wired(lambda m, x: m.out(wiring(m, m.a(x))), a=conv(3, width), out=conv(after, 2))
        vars(model).update(sizes)
        return model

    return build


def asserted(m, x):
    _, channels, height, _ = x.shape
    assert m.channels == channels and height == m.side
    return x


def unequal(m, x):
    first, second = torch.split(x, [m.first, m.second], dim=1)
    return torch.cat([second, first.relu()], 1)


# Name: the model, and its attributes once it is halved.
STATED = {
    "view": (sized(lambda m, x: x.view(-1, m.channels, 6, 6), channels=16), {"channels": 8}),
    "asserted": (sized(asserted, 6, 6, channels=6, side=6), {"channels": 3, "side": 6}),
    "equal_split": (sized(lambda m, x: torch.mul(*x.split(m.c, 1)), after=8, c=8), {"c": 4}),
    "unequal_split": (sized(unequal, first=6, second=10), {"first": 3, "second": 5}),
    "unflatten": (
        sized(lambda m, x: x.unflatten(1, (m.parts, m.c)).softmax(1).flatten(1, 2), parts=4, c=4),
        {"parts": 4, "c": 2},
    ),
    "slices": (sized(lambda m, x: torch.cat([x[:, m.c :].relu(), x[:, : m.c]], 1), c=4), {"c": 2}),
    "last_few": (sized(lambda m, x: torch.cat([x[:, -m.c :].relu(), x[:, : -m.c]], 1), c=4), {"c": 2}),
    "narrow": (sized(lambda m, x: x.narrow(1, 0, m.c) * x.narrow(1, m.c, m.c), after=8, c=8), {"c": 4}),
    "product": (
        sized(lambda m, x: x.view(len(x) * m.c, m.side * m.side).view_as(x), c=16, side=6),
        {"c": 8, "side": 6},
    ),
    "doubled": (sized(lambda m, x: F.glu(x.view(-1, 2 * m.c, 6, 6), 1), after=8, c=8), {"c": 4}),
    "zeros": (sized(lambda m, x: x + x.new_zeros(len(x), m.c, m.side, m.side), c=16, side=6), {"c": 8, "side": 6}),
    "expanded": (sized(lambda m, x: x * x.new_ones(1, 1, 1).expand(m.c, 6, 6), c=16), {"c": 8}),
    "depthwise": (sized(lambda m, x: F.conv2d(x, x.new_ones(m.c, 1, 3, 3), groups=m.c), c=16), {"c": 8}),
    "layer_norm": (sized(lambda m, x: F.layer_norm(x.movedim(1, -1), [m.c]).movedim(-1, 1), c=16), {"c": 8}),
}


@pytest.mark.parametrize("name", STATED)
def test_an_attribute_follows_its_width(name):
    build, halved = STATED[name]
    _, model = prune_and_check(build, images())
    fresh = pk.load_state_dict(build(), safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    for each in (model, fresh):
        assert {key: getattr(each, key) for key in halved} == halved
        assert all(type(getattr(each, key)) is int for key in halved)


class Attention(nn.Module):
    """The number of heads equals their size, so values alone cannot tell the two apart."""

    def __init__(self):
        super().__init__()
        self.heads, self.size, self.inner = 4, 4, 16
        self.qkv, self.project = nn.Linear(8, 48), nn.Linear(16, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(len(x), -1, 3, self.heads, self.size).permute(2, 0, 3, 1, 4)
        return self.project(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1, self.inner))


def transformer():
    def wiring(m, x):
        x = m.embed(x)
        x = x + m.first(x)
        return m.head(x + m.second(x))

    return Wired(wiring, embed=nn.Linear(5, 8), first=Attention(), second=Attention(), head=nn.Linear(8, 2))


X = torch.randn(2, 7, 5, generator=torch.Generator().manual_seed(0))


def test_the_number_of_heads_falls_and_their_size_stays():
    _, model = prune_and_check(transformer, X)
    assert (model.first.heads, model.first.size, model.first.inner) == (2, 4, 8)


def test_followers_trainers_and_later_pruners_keep_in_step():
    model = transformer()
    follower, keys = copy.deepcopy(model), list(model.state_dict())
    pruner = pk.Pruner(model, None, X, followers=[follower])
    assert list(model.state_dict()) == keys
    pruner.remove("first.qkv", [1])
    assert_same(follower(X), model(X))
    pk.Pruner(model, None, X).remove("first.qkv", [0])
    with resize_on_load(follower):
        follower.load_state_dict(model.state_dict())
    assert follower.first.heads == 2
    assert_same(follower(X), model(X))


def test_a_load_that_fails_leaves_the_attributes():
    model, fresh = transformer(), transformer()
    pk.Pruner(model, None, X).remove("first.qkv", [1])
    keys = list(fresh.state_dict())
    with pytest.raises(pk.PruneError, match="unknown keys"):
        pk.load_state_dict(fresh, model.state_dict() | {"first._size_v1_other": torch.empty(3, 0)})
    with pytest.raises(pk.PruneError, match=r"`first\.heads` is 5 in the state dict and 4 in the model"):
        pk.load_state_dict(fresh, model.state_dict() | {"first._size_v1_heads": torch.empty(5, 0)})
    assert fresh.first.heads == 4 and list(fresh.state_dict()) == keys


@pytest.mark.parametrize("traced_again", [False, True])
def test_a_block_goes_after_its_heads(traced_again):
    model = transformer()
    pruner = pk.Pruner(model, None, X, blocks=True)
    pruner.remove("first.qkv", [1])
    pruner = pk.Pruner(model, None, X, blocks=True) if traced_again else pruner
    for name in ("first.qkv", "first (block)", "second.qkv"):
        event = pruner.remove(name, [0])
    assert (event.macs, event.params) == pk.count(model, X)
    assert_same(pk.load_state_dict(transformer(), model.state_dict())(X), model(X))


def test_a_resumed_run_has_the_dense_teacher():
    model, file = transformer(), io.BytesIO()
    with pk.Pruner(model, None, X, distill=True) as pruner:
        pruner.remove("first.qkv", [1])
        model(X)
        want = pruner.distillation_loss(X)
        torch.save([model.state_dict(), pruner.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model = pk.load_state_dict(transformer(), weights)
    pruner = pk.Pruner(model, None, X, distill=True)
    pruner.load_state_dict(state)
    model(X)
    assert_same(pruner.distillation_loss(X), want)


def test_prune_once_reconstructs_such_a_model():
    model, batches = transformer(), torch.randn(4, 64, 7, 5).unbind()
    pk.prune_once(model, X, batches, keep=pk.Macs(0.6), rounds=1, refine=2, ignore=["embed"])
    assert model.first.heads + model.second.heads < 8
    assert_same(pk.load_state_dict(transformer(), model.state_dict())(X), model(X))


def test_an_attribute_that_cannot_follow_locks_its_group():
    build = sized(lambda m, x: x.view(-1, m.channels, 6, 6) / m.channels, channels=16)
    assert "differs from what zeroing" in locks(pk.Pruner(build(), None, images()))["a"]


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_sizes_follows_and_the_users_own_list_is_left_alone(kind):
    given = kind([6, 10])
    build = sized(lambda m, x: torch.cat(x.split(m.parts, 1)[::-1], 1), parts=given)
    assert prune_and_check(build, images())[1].parts == kind([3, 5]) and given == kind([6, 10])


def test_one_attribute_for_two_widths_ties_them():
    def build():
        layers = {"a": conv(3, 8), "b": conv(8, 8), "out": conv(8, 2)}
        model = Wired(lambda m, x: m.out(m.b(m.a(x).view(-1, m.c, 6, 6)).view(-1, m.c, 6, 6)), **layers)
        model.c = 8
        return model

    groups, model = prune_and_check(build, images())
    assert list(groups) == ["a", "out"] and model.b.weight.shape[:2] == (4, 4) == (model.c, model.c)


def test_a_start_state_of_zeros_follows_a_recurrent_layer():
    def build():
        layers = {"rnn": nn.GRU(5, 8, 2, batch_first=True), "out": nn.Linear(8, 2)}
        model = Wired(lambda m, x: m.out(m.rnn(x, x.new_zeros(m.depth, len(x), m.hidden))[0]), **layers)
        model.depth, model.hidden = 2, 8
        return model

    model = prune_and_check(build, X)[1]
    assert (model.depth, model.hidden) == (2, 4)


def test_a_layer_norm_without_weights_keeps_its_width_in_the_state_dict():
    def build():
        return nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8, elementwise_affine=False), nn.Linear(8, 2))

    model = prune_and_check(build, X)[1]
    assert model[1].normalized_shape == (4,)
    with pytest.raises(pk.PruneError, match="normalized_shape"):
        pk.load_state_dict(build(), dict(model.named_parameters()))


@dataclasses.dataclass
class Config:
    heads: int = 4
    size: int = 4
    scale: float = 1.0


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.qkv, self.project = config, nn.Linear(8, 48), nn.Linear(16, 8)

    def forward(self, x):
        qkv, end = self.qkv(x), self.config.heads * self.config.size
        parts = qkv[..., :end], qkv[..., end : 2 * end], qkv[..., 2 * end :]
        q, k, v = (part.view(*x.shape[:2], -1, self.config.size).transpose(1, 2) for part in parts)
        return self.project(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) * self.config.scale


def test_blocks_that_share_a_config_each_get_their_own_size_and_share_the_rest():
    def build(config):
        return nn.Sequential(nn.Linear(5, 8), Configured(config), Configured(config), nn.Linear(8, 2))

    model, x = tagged(build(config := Config())), X.double()
    dense = copy.deepcopy(model)
    pk.Pruner(model, None, x).remove("1.qkv", [1])
    assert_equals_zeroed(model, dense, (x,))
    assert (model[1].config.heads, model[2].config.heads, config.heads) == (3, 4, 4)
    with pytest.raises(pk.PruneError, match=r"`1\.config`"):
        pk.load_state_dict(build(Config()), dict(model.named_parameters()))
    loaded = pk.load_state_dict(build(Config()).double(), model.state_dict())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        assert_same(other(x), model(x))
    config.scale = 2.0
    assert model[1].config.scale == 2.0 and isinstance(model[1].config, Config)


def without_records(state):
    for key in [key for key in state if "_size_v1_" in key]:
        del state[key]
    return state


@pytest.mark.parametrize(
    "save",
    [
        lambda model: {key: x.detach() for key, x in model.named_parameters()},
        lambda model: {"model": without_records(model.state_dict())},
    ],
)
def test_a_checkpoint_that_lost_its_sizes_needs_an_example(save):
    model, fresh = transformer(), transformer()
    pk.Pruner(model, None, X).remove("first.qkv", [1, 2])
    with pytest.raises(pk.PruneError, match=r"`first\.heads`.*Pass `example`"):
        pk.load_state_dict(fresh, save(model))
    assert fresh.first.qkv.out_features == 48
    assert_same(pk.load_state_dict(fresh, save(model), example=X)(X), model(X))


@pytest.mark.parametrize("name", STATED)
def test_no_way_to_use_a_size_goes_unnoticed(name):
    pk.Pruner(model := STATED[name][0](), None, images(), keep=pk.Channels(0.5), rounds=1, score="l2").prune()
    with pytest.raises(pk.PruneError, match="Pass `example`"):
        pk.load_state_dict(STATED[name][0](), dict(model.named_parameters()))


def test_a_size_that_only_the_module_around_its_owner_reads_is_noticed():
    def wiring(m, x):
        return m.out(m.part["a"](x).unflatten(1, (m.part.heads, -1)).softmax(2).flatten(1, 2))

    class Part(nn.ModuleDict):
        heads: int

    def build():
        model = Wired(wiring, part=Part({"a": conv(3, 16)}), out=conv(16, 2))
        model.part.heads = 4
        return model

    pk.Pruner(model := build(), None, images()).remove("part.a", [0, 1])
    assert model.part.heads == 2
    with pytest.raises(pk.PruneError, match=r"`part\.heads`"):
        pk.load_state_dict(build(), dict(model.named_parameters()))


def test_a_whole_state_dict_needs_no_example_where_no_size_changed():
    model = transformer()
    earlier = model.state_dict()  # as a release that wrote no record for such a prune would have saved it
    pk.Pruner(model, None, X).remove("embed", [1, 2])
    earlier.update(model.named_parameters())
    loaded = pk.load_state_dict(transformer(), dict(model.state_dict()))
    for state in (earlier, dict(loaded.state_dict())):
        assert_same(pk.load_state_dict(transformer(), state)(X), model(X))


def test_parameters_alone_load_where_no_size_is_in_doubt():
    def build():
        return nn.Sequential(transformer(), nn.Linear(2, 8), nn.Linear(8, 2))

    pk.Pruner(model := build(), None, X).remove("1", [1, 2])
    assert model.state_dict().keys() == build().state_dict().keys()
    assert_same(pk.load_state_dict(build(), dict(model.named_parameters()))(X), model(X))


def test_a_checkpoint_that_lost_the_marks_of_removed_blocks_is_refused():
    pk.Pruner(model := transformer(), None, X, blocks=True).remove("first (block)", [0])
    with pytest.raises(pk.PruneError, match="lost its `_removed_v1` keys"):
        pk.load_state_dict(transformer(), dict(model.named_parameters()), example=X)


def test_a_literal_width_is_named_with_its_line_and_the_replacement():
    def wiring(m, x):
        x = m.a(x).flatten(2).relu()
        return m.out(x.view(-1, 288))

    reason = locks(pk.Pruner(Wired(wiring, a=conv(3, 8), out=nn.Linear(288, 2)), None, images()))["a"]
    line = wiring.__code__.co_firstlineno + 2
    assert f"view(-1, 288))` (test_size_attributes.py:{line})" in reason and "x.flatten(1)" in reason


def test_code_that_insists_on_plain_integers_is_still_traced():
    def wiring(m, x):
        assert type(m.side) is int and type(x.shape[2]) is int
        return x

    assert prune_and_check(sized(wiring, side=6), images())[1].a.out_channels == 8
