"""Attributes and tensors that the example does not use, and that another code path does."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Wired, assert_equals_zeroed, assert_same, conv, images, locks, prune_and_check, tagged, widths
from torch import nn

import prunekit as pk


class Halves(nn.Module):
    """All its widths are 8, so their values cannot tell which of them `c` is."""

    def __init__(self):
        super().__init__()
        self.c, self.enter, self.inner, self.leave = 8, conv(8, 16), conv(8, 8), conv(16, 8)

    def forward(self, x):
        a, b = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([a, self.inner(b)], 1))

    def forward_split(self, x):
        a, b = self.enter(x).split((self.c, self.c), 1)
        return self.leave(torch.cat([a, self.inner(b)], 1))


class Foldable(nn.Module):
    """It folds its shortcut into its kernel for deployment. Its stride equals its width by chance."""

    def __init__(self):
        super().__init__()
        self.in_channels, self.stride, self.conv = 8, 8, conv(8, 8)

    def forward(self, x):
        return self.conv(x) + x

    def folded(self, x):
        kernel = self.conv.weight + F.pad(torch.eye(self.in_channels)[..., None, None], (1, 1, 1, 1))
        return F.conv2d(x, kernel, self.conv.bias, self.stride // 8, 1)


def network():
    return nn.Sequential(conv(3, 8), Halves(), Foldable(), conv(8, 2))


def test_attributes_that_only_another_method_reads_follow():
    model, x = network(), images()
    pruner = pk.Pruner(model, None, x)
    for name, count in {"0": 1, "1.enter": 2, "1.inner": 3, "1.leave": 4}.items():
        pruner.remove(name, range(count))
    for each in (model, pk.load_state_dict(network(), model.state_dict())):
        assert (each[1].c, each[2].in_channels, each[2].stride) == (6, 4, 8)
        assert_same(each[3](each[2].folded(each[1].forward_split(each[0](x)))), model(x), 1e-5)


def test_an_attribute_that_the_forward_pass_computes_with_keeps_its_value():
    class Scaled(Foldable):
        def forward(self, x):
            return super().forward(x) * self.in_channels**-0.5

    model = prune_and_check(lambda: nn.Sequential(conv(3, 8), Scaled(), conv(8, 2)), images())[1]
    assert (model[1].conv.in_channels, model[1].in_channels) == (4, 8)


def masked():
    def embed(m, x, mask=None):
        return m.project(x) if mask is None else torch.where(mask, m.mask_token, m.project(x))

    embedding = Wired(embed, project=nn.Linear(5, 8), mask_token=nn.Parameter(torch.randn(1, 8)))
    return Wired(lambda m, *x: m.out(m.embed(*x)), embed=embedding, out=nn.Linear(8, 2))


X = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))


def test_a_parameter_that_the_example_did_not_touch_is_cut_too():
    model, mask = masked(), torch.tensor([[True], [False], [True], [False]])
    dense = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        event = pk.Pruner(model, None, X).remove("embed.project", [1, 6])
    dense.out.weight.data[:, [1, 6]] = 0
    assert event.params == pk.count(model, X).params
    assert_same(pk.load_state_dict(masked(), model.state_dict())(X, mask), dense(X, mask), 1e-6)


def trunk(**idle):
    """Its groups are `a`, of 8 channels, and `b`, of 12."""
    layers = {"a": nn.Linear(5, 8), "b": nn.Linear(8, 12), "out": nn.Linear(12, 2)}
    return Wired(lambda m, x: m.out(m.b(m.a(x).relu()).relu()), **layers, **idle)


# What the example does not reach, and the groups that it must hold.
IDLE = {
    "a label embedding": (lambda: nn.Embedding(3, 8), {"a"}),
    "a scale and a shift": (lambda: nn.Linear(3, 16), {"a"}),
    "a second head": (lambda: nn.Linear(8, 3), {"a"}),
    "a head on two groups": (lambda: nn.Linear(20, 3), {"a", "b"}),
    "a head with a wide inside": (lambda: nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3)), {"a"}),
    "a norm without weights": (lambda: nn.LayerNorm(8, elementwise_affine=False), {"a"}),
    "a buffer": (lambda: torch.randn(3, 12), {"b"}),
    "a buffer of flags": (lambda: torch.ones(12, dtype=torch.bool), {"b"}),
    "a matrix": (lambda: nn.Parameter(torch.randn(8, 3)), {"a"}),
    "a matrix between the groups": (lambda: nn.Parameter(torch.randn(8, 12)), {"a", "b"}),
    "a list of tokens": (lambda: nn.ParameterList([torch.randn(12)]), {"b"}),
    "a layer that fits nothing": (lambda: nn.Linear(3, 7), set()),
    "a table that fits nothing": (lambda: torch.randn(100), set()),
}


@pytest.mark.parametrize("name", IDLE)
def test_what_the_example_does_not_reach_holds_the_groups_that_could_fit(name):
    build, held = IDLE[name]
    found = locks(pk.Pruner(trunk(spare=build()), None, X))
    assert found.keys() & {"a", "b"} == held
    assert all("`spare" in found[group] and "pk.Calls" in found[group] for group in held)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"task": [x]}])
def test_a_plain_tensor_holds_them_too_unless_the_forward_pass_replaces_it(wrap):
    model = trunk()
    model.centre = wrap(torch.randn(12))
    assert "`centre`" in locks(pk.Pruner(model, None, X))["b"]
    model.b.register_forward_hook(lambda _, x, y: setattr(model, "centre", wrap(y.mean(0).detach())))
    assert "b" not in locks(pk.Pruner(model, None, X))


def test_a_parameter_that_could_belong_to_two_groups_holds_both():
    layers = {"a": nn.Linear(5, 8), "b": nn.Linear(8, 8), "out": nn.Linear(8, 2)}
    model = Wired(lambda m, x: m.out(m.b(m.a(x))), token=nn.Parameter(torch.randn(8)), **layers)
    with pytest.raises(pk.PruneError, match=r"`a`: it is locked: `token`.*pk\.Calls"):
        pk.prune_once(model, X, [X], keep=pk.Macs(0.5))


def test_a_tensor_that_a_parent_reads_holds_the_parents_groups():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder, self.out = trunk(centre=torch.randn(6)), nn.Linear(2, 6), nn.Linear(6, 2)

        def forward(self, x):
            return self.out(self.decoder(self.encoder(x)))

        def distance(self, x):
            return self.decoder(self.encoder(x)) - self.encoder.centre

    assert "`encoder.centre`" in locks(pk.Pruner(Parent(), None, X))["decoder"]


def test_an_idle_tensor_holds_nothing_in_unrelated_modules():
    model = nn.Sequential(trunk(), Wired(lambda m, x: x + 1, table=torch.randn(8)), nn.Linear(2, 3))
    assert widths(pk.Pruner(model, None, X)).keys() == {"0.a", "0.b", "0.out"}


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.labels = nn.Linear(5, 8), nn.Linear(8, 8), nn.Embedding(3, 8)
        self.token, self.first = nn.Parameter(torch.randn(8)), nn.Linear(8, 2)
        self.second = nn.Sequential(nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x, labels=None):
        x = self.a(x).tanh()
        return self.first(self.b(x if labels is None else x + self.labels(labels) + self.token).tanh())

    def describe(self, x):
        x = self.a(x).tanh()
        return self.second(torch.cat([x, self.b(x).tanh()], 1))


def calls(x):
    return pk.Calls(x, {"x": x[:3], "labels": torch.arange(3)}, describe=x)


def test_several_calls_cut_all_that_they_reach_and_count_the_first():
    model, x = tagged(Tasks()), X.double()
    dense = copy.deepcopy(model)
    pruner = pk.Pruner(model, None, calls(x), keep=pk.Channels(0.5), rounds=1, score="l2", allocation="uniform")
    event = pruner.prune()
    assert widths(pruner) == {"a": 4, "b": 4, "second.0": 3} and (event.macs, event.params) == pk.count(model, x)
    assert_equals_zeroed(model, dense, (x[:3], torch.arange(3)))
    for small, large in zip(model.parameters(), dense.parameters(), strict=True):
        large.data *= torch.isin(large, small)
    fresh = pk.load_state_dict(Tasks().double(), model.state_dict(), example=calls(x))
    assert_same(fresh.describe(x), dense.describe(x), 1e-9)


def test_a_later_call_couples_and_locks_like_the_first():
    def wiring(m, x, mode=""):
        first = m.a(x)
        second = m.b(first)
        return m.out({"sum": lambda: first + second, "softmax": lambda: second.softmax(1)}.get(mode, lambda: second)())

    model = Wired(wiring, a=nn.Linear(5, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 2))
    assert widths(pk.Pruner(model, None, pk.Calls(X, (X, "sum")))) == {"a": 8}
    assert "across its channels" in locks(pk.Pruner(model, None, pk.Calls(X, (X, "softmax"))))["b"]


@pytest.mark.filterwarnings("ignore:Skipping groups")
def test_batches_of_several_calls_keep_every_task():
    dense, x = Tasks(), torch.randn(512, 5)
    errors = []
    for batches in (x.split(64), [calls(part) for part in x.split(64)]):
        model = copy.deepcopy(dense)
        pk.prune_once(model, calls(X), batches, keep=pk.Macs(0.5), refine=0)
        errors.append((model.describe(x) - dense.describe(x)).norm().item())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(("make", "words"), [(pk.Calls, "at least one"), (lambda: pk.Calls(X, absent=X), "`absent`")])
def test_calls_that_cannot_be_made_are_refused(make, words):
    with pytest.raises(pk.PruneError, match=words):
        pk.Pruner(Tasks(), None, make())


def test_checkpoints_without_recorded_sizes_load_one_after_the_other():
    model, fresh, x = network(), network(), images()
    pruner = pk.Pruner(model, None, x)
    for left in (7, 6):
        pruner.remove("1.leave", [0])
        pk.load_state_dict(
            fresh, {key: value for key, value in model.state_dict().items() if "_size_v1_" not in key}, example=x
        )
        assert fresh[2].in_channels == left


def test_a_forward_that_calls_the_parts_is_reconstructed_without_a_loss():
    dense, x, errors = Tasks(), torch.randn(512, 5), []
    del dense.labels, dense.token, dense.first
    for repair in (False, True):
        model = copy.deepcopy(dense)
        pk.prune_once(model, X, x.split(64), keep=pk.Macs(0.5), refine=0, repair=repair, forward=Tasks.describe)
        errors.append((model.describe(x) - dense.describe(x)).norm().item())
    assert errors[1] < 0.7 * errors[0]


class Exits(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.out = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 6), nn.Linear(6, 2)
        self.code = 6

    def forward(self, x):
        return self.out(self.c(self.b(self.a(x).tanh()).tanh()).tanh())

    def features(self, x):
        return self.b(self.a(x).tanh())

    def reset(self):
        self.a.reset_parameters()
        nn.init.zeros_(self.c.weight)


class Skips(Exits):
    def early(self, x):
        return self.c(self.a(x).tanh())


class Samples(Exits):
    def sample(self, count):
        return self.out(torch.ones(count, self.code))


@pytest.mark.parametrize(
    ("kind", "method", "batch", "held"),
    [(Exits, "features", X, set()), (Skips, "early", X, {"a", "b"}), (Samples, "sample", (3,), {"c"})],
)
def test_a_method_that_needs_the_present_widths_holds_them_until_it_is_called(kind, method, batch, held):
    found = locks(pk.Pruner(kind(), None, X))
    assert found.keys() - {"out"} == held and all(f"`{method}`" in found[name] for name in held)
    pruner = pk.Pruner(model := kind(), None, pk.Calls(X, **{method: batch}))
    assert not any("does not reach" in reason for reason in locks(pruner).values())
    for name in widths(pruner):
        pruner.remove(name, [0])
    assert getattr(model, method)(*batch if kind is Samples else [batch]).isfinite().all()


def test_a_parameter_that_no_forward_code_names_is_never_cut_and_an_array_holds_too():
    model = trunk(class_weights=nn.Parameter(torch.ones(12)))
    model.table = torch.randn(3, 8).numpy()
    found = locks(pk.Pruner(model, None, X))
    assert "`table`" in found["a"] and "`class_weights`" in found["b"]


def test_a_branch_on_the_gradient_mode_is_traced():
    def wiring(m, x):
        inner = m.b(x := m.a(x))
        return m.out(inner + x if torch.is_grad_enabled() else inner)

    model = Wired(wiring, a=nn.Linear(5, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 2))
    assert widths(pk.Pruner(model, None, X)) == {"a": 8}
