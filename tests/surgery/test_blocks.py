"""`blocks=True`: a model without a block equals the dense one in which that branch gives zeros."""

import copy
import io
import json
import pickle
from collections import Counter

import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support import (
    Basic,
    Wired,
    assert_same,
    batch,
    block,
    chain,
    conv,
    hook_count,
    images,
    locks,
    network,
    sgd,
    train_step,
    zero,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit as pk
from prunekit.runtime import tensors_in
from prunekit.surgery import apply


def blocks_of(pruner):
    return [group.name for group in pruner.groups if group.is_block and not group.locked]


def first(model, x):
    return next(tensors_in(model(**x) if isinstance(x, dict) else model(x)))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def test_none_of_its_operators_run():
    model, x = network().eval(), images()
    want = zero(copy.deepcopy(model), "1.bn2", "2.bn2")(x)
    pruner = pk.Pruner(model, None, x, blocks=True)
    assert blocks_of(pruner) == ["1 (block)", "2 (block)", "3 (block)"]
    event = [pruner.remove(name, [0]) for name in ("1 (block)", "2 (block)")][-1]
    with Operators() as seen:
        assert_same(model(x), want, 1e-6)
    assert [seen.counts[name] for name in ("convolution", "native_batch_norm", "add_", "relu_")] == [4, 3, 1, 4]
    assert (event.macs, event.params) == pk.count(model, x)
    assert event.removed == {"2 (block)": [0]} and event.widths["2.conv1"] == event.widths["2 (block)"] == 0
    assert "removed" in pruner.summary() and "Conv2d(removed)" in repr(model)
    with pytest.raises(pk.PruneError, match="already removed"):
        pruner.remove("2.conv1", [0])


TOKENS = {"input_ids": torch.arange(14).view(2, 7)}
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Linear(4, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 3))


# How to build each, its input, and for some blocks the modules whose weights, at zero, silence them.
FAMILIES = {
    "mobilenet": (
        lambda: torchvision.models.MobileNetV2(
            3, 0.25, inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
        ),
        images(2, size=16),
        {"features.3.conv (block)": ["features.3.conv.3"]},
    ),
    "convnext": (
        lambda: timm.models.ConvNeXt(depths=(1, 2, 1, 1), dims=(8, 8, 8, 8), ls_init_value=1, drop_path_rate=0.2),
        images(2, size=32),
        {"stages.1.blocks.1 (block)": ["stages.1.blocks.1.mlp.fc2"]},
    ),
    "vit": (
        lambda: timm.models.VisionTransformer(16, 8, embed_dim=16, depth=2, num_heads=2, init_values=1),
        images(2, size=16),
        {"blocks.0.attn (block)": ["blocks.0.attn.proj"], "blocks.1.mlp (block)": ["blocks.1.mlp.fc2"]},
    ),
    "encoder": (
        encoder,
        torch.randn(2, 5, 4),
        {
            "1.layers.0.self_attn (block)": ["1.layers.0.self_attn.out_proj"],
            "1.layers.1 (block)": ["1.layers.1.linear2"],
        },
    ),
    "bert": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL)),
        TOKENS,
        {"bert.encoder.layer.0.attention (block)": ["bert.encoder.layer.0.attention.output.dense"]},
    ),
    "llama": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)),
        TOKENS,
        {
            "model.layers.0.self_attn (block)": ["model.layers.0.self_attn"],
            "model.layers.1.mlp (block)": ["model.layers.1.mlp"],
        },
    ),
    "gpt2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=50)),
        TOKENS,
        {"transformer.h.0.attn (block)": ["transformer.h.0.attn"]},
    ),
    "parallel": (
        lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SMALL)),
        TOKENS,
        {"gpt_neox.layers.0 (block)": ["gpt_neox.layers.0.attention", "gpt_neox.layers.0.mlp"]},
    ),
    "bart": (
        lambda: transformers.BartForConditionalGeneration(transformers.BartConfig(**BART, vocab_size=50)),
        TOKENS,
        {f"model.decoder.layers.0.{n} (block)": [f"model.decoder.layers.0.{n}"] for n in ("self_attn", "encoder_attn")},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore")
def test_families(family):
    build, x, silencers = FAMILIES[family]
    model = build().eval()
    dense = zero(copy.deepcopy(model), *(path for paths in silencers.values() for path in paths))
    pruner = pk.Pruner(model, None, x, blocks=True, score="l2", units=5)
    for name in silencers:
        pruner.remove(name, [0])
    with torch.no_grad():
        assert_same(first(model, x), first(dense, x), 1e-5)
    if hasattr(model, "generate"):
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": 2, "output_logits": True}
        got, want = (m.generate(**x, **options, return_dict_in_generate=True).logits for m in (model, dense))
        assert_same(got, want, 1e-5)

    event = pruner.prune()
    assert (event.macs, event.params) == pk.count(model, x)
    fresh = pk.load_state_dict(build(), model.state_dict(), example=x).eval()
    with torch.no_grad():
        assert_same(first(fresh, x), first(model, x), 1e-6)
    first(model.train(), x).sum().backward()
    again = pk.Pruner(fresh, None, x, blocks=True)
    again.load_state_dict(pruner.state_dict())
    assert {g.name: g.width for g in again.groups} == {g.name: g.width for g in pruner.groups}
    assert again.prune().removed == pruner.prune().removed


def _pure(self, x):
    return (x + self.branch(x)).tanh()


def _in_place(self, x):
    return (x + self.branch(x)).relu_()


def _through_a_view(self, x):
    y = x + self.branch(x)
    y[:, :2].neg_()
    return y


def _read_again(self, x):
    return (x + self.branch(x)).tanh() * x


@pytest.mark.parametrize(("body", "copies"), [(_pure, 0), (_in_place, 1), (_through_a_view, 1), (_read_again, 1)])
def test_the_shortcut_is_copied_only_where_that_could_matter(body, copies):
    def build():
        layers = {"stem": nn.Linear(4, 4), "branch": nn.Linear(4, 4), "head": nn.Linear(4, 2)}
        return Wired(lambda self, x: self.head(body(self, self.stem(x).tanh())), **layers)

    model, x = build(), torch.randn(3, 4)
    want = zero(copy.deepcopy(model), "branch")(x)
    pk.Pruner(model, None, x, blocks=True).remove("branch (block)", [0])
    for each in (model, pk.load_state_dict(build(), model.state_dict())):
        with Operators() as seen, torch.no_grad():
            assert_same(each(x), want, 1e-6)
        assert seen.counts["clone"] == copies
        each(x).sum().backward()


def test_a_block_inside_a_block():
    def forward(m, x):
        x = m.stem(x)
        return m.head(x + m.out(m.inner(x)))

    model, x = Wired(forward, stem=conv(3, 8), inner=Basic(8, 8), out=conv(8, 8), head=conv(8, 2)).eval(), images()
    pruner = pk.Pruner(model, None, x, blocks=True)
    for name, silencer in (("inner (block)", "inner.bn2"), ("(block)", "out")):
        want = zero(copy.deepcopy(model), silencer)(x)
        assert pruner.remove(name, [0]).macs == pk.count(model, x).macs
        assert_same(model(x), want, 1e-6)


def read_in_training(m, x):
    y = m.a(x := m.stem(x))
    return (m.head(x + m.b(y)), m.extra(y)) if m.training else m.head(x + m.b(y))


def sized_by_the_branch(m, x):
    y = m.b(m.a(x := m.stem(x)))
    return m.head(x + y).reshape(len(y), -1)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (read_in_training, "lacks an output in train mode"),
        (sized_by_the_branch, "the model fails with"),
        (lambda m, x: m.head(m.a((y := m.stem(x)) + m.b(m.a(y)))), "`a.weight` is also used outside it"),
        (lambda m, x: m.head((y := m.stem(x)) + F.conv2d(y, m.a.weight, padding=1)), "a module of their own"),
        (lambda m, x: m.head((y := m.stem(x)) + m.b(m.a(y)).sigmoid()), "in which the branch gives zeros"),
    ],
)
@pytest.mark.filterwarnings("ignore:These layers did not run")
def test_a_block_that_cannot_go_says_why(forward, words):
    model = Wired(forward, stem=conv(3, 8), a=conv(8, 8), b=conv(8, 8), head=conv(8, 2), extra=conv(8, 2))
    with pytest.warns(pk.PruneWarning, match=f"no block that can go.*{words}"):
        pruner = pk.Pruner(model, None, images(), blocks=True)
    (name,) = (name for name in locks(pruner) if "(block)" in name)
    with pytest.raises(pk.PruneError, match=words):
        pruner.remove(name, [0])


def test_options():
    with pytest.warns(pk.PruneWarning, match="no residual branch"):
        pk.Pruner(chain(4, 4), None, images(), blocks=True)
    for options, words in [({"blocks": 2}, "True or False"), ({"blocks": True, "allocation": "uniform"}, "global")]:
        with pytest.raises(pk.PruneError, match=words):
            pk.Pruner(network(), None, images(), **options)
    with pytest.raises(pk.PruneError, match="had blocks=True"):
        pk.Pruner(network(), None, images()).load_state_dict(
            pk.Pruner(network(), None, images(), blocks=True).state_dict()
        )


@pytest.mark.parametrize(
    "options",
    [{"ignore": [name]} for name in ("1 (block)", "1.conv1", "1")]
    + [{"min_channels": floors} for floors in ({"1.conv1": 2}, {"1 (block)": 1})],
)
def test_what_is_protected_keeps_its_block(options):
    pruner = pk.Pruner(network(), None, images(), blocks=True, score="l2", units=1000, **options)
    widths = pruner.prune().widths
    assert pruner.done and [widths[f"{n} (block)"] for n in "123"] == [1, 0, 0]


@pytest.mark.parametrize("family", ["vit", "bert"])
@pytest.mark.filterwarnings("ignore")
def test_a_class_token_keeps_one_attention(family):
    build, x, _ = FAMILIES[family]
    pruner = pk.Pruner(build().eval(), None, x, blocks=True, score="l2", units=1000)
    attentions = [name for name in blocks_of(pruner) if ".att" in name]
    widths = pruner.prune().widths
    assert [name for name in blocks_of(pruner) if widths[name]] == attentions[-1:]

    for one, other in (attentions, attentions[::-1]):
        pruner = pk.Pruner(build().eval(), None, x, blocks=True)
        pruner.remove(one, [0])
        with pytest.raises(pk.PruneError, match="would otherwise be constant"):
            pruner.remove(other, [0])


def test_the_errors_around_blocks_name_the_remedy():
    with pytest.raises(pk.PruneError, match="only with blocks=True"):
        pk.Pruner(network(), None, images()).remove("1 (block)", [0])
    pk.Pruner(model := network(), None, images(), blocks=True).remove("1 (block)", [0])
    with pytest.raises(pk.PruneError, match=r"has lost `1\..*fresh model"):
        pk.load_state_dict(model, network().state_dict())


OPTIONS = {"keep": pk.Macs(0.08), "rounds": 3, "blocks": True, "min_channels": 4, "window": 3}


def train(model, optimizer, pruner, steps, distill=False, after=lambda: None):
    for step in steps:
        x, y = batch(step, 8)
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) + (pruner.distillation_loss(x) if distill else 0)).backward()
        optimizer.step()
        after()
        pruner.prune_every(3)


def start_training():
    torch.manual_seed(0)
    model = network()
    return model, torch.optim.AdamW(model.parameters(), 0.01)


@pytest.fixture(scope="module")
def whole_run():
    """The last weights and the history of a run that never stops, and its checkpoint before each step."""
    model, optimizer = start_training()
    checkpoints = []
    with pk.Pruner(model, optimizer, images(), distill=True, **OPTIONS) as pruner:
        for step in range(11):
            torch.save([part.state_dict() for part in (model, optimizer, pruner)], file := io.BytesIO())
            checkpoints.append(file.getvalue())
            train(model, optimizer, pruner, [step], distill=True)
    assert pruner.done and any("(block)" in name for event in pruner.history[:2] for name in event.removed)
    return model.state_dict(), pruner.history, checkpoints


@pytest.mark.parametrize(("stop", "resize_first"), [(2, False), (5, True), (8, False), (8, True)])
@pytest.mark.filterwarnings("ignore:The pruner closed")
def test_resume_is_exact(whole_run, stop, resize_first):
    weights, history, checkpoints = whole_run
    (fresh, optimizer), saved = start_training(), torch.load(io.BytesIO(checkpoints[stop]), weights_only=True)
    if resize_first:
        pk.load_state_dict(fresh, saved[0])
    resumed = pk.Pruner(fresh, optimizer, images(), distill=True, **OPTIONS)
    pk.load_state_dict(fresh, saved[0])
    optimizer.load_state_dict(saved[1])
    resumed.load_state_dict(saved[2])
    with resumed:
        train(fresh, optimizer, resumed, range(stop, 11), distill=True)
    assert resumed.history == history
    assert_same(fresh.state_dict(), weights)


def test_followers_copies_files_and_plots(tmp_path):
    model, x = network(), images()
    optimizer, ema = sgd(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0), use_buffers=True)
    with pk.Pruner(model, optimizer, x, followers=[ema], **OPTIONS) as pruner:
        train(model, optimizer, pruner, range(2), after=lambda: ema.update_parameters(model))
        json.dumps(pruner.state_dict())
        assert b"prunekit" not in pickle.dumps(model) and pk.plots.ranking(pruner)
        train(model, optimizer, pruner, range(2, 9), after=lambda: ema.update_parameters(model))
    assert pruner.done and not model[3].conv1.weight.numel()
    assert pk.plots.widths(pruner) and pk.plots.removals(pruner) and pk.plots.history(pruner)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    for other in (ema, copy.deepcopy(model), pk.load_state_dict(network(), tmp_path / "weights")):
        assert_same(other.eval()(x), model.eval()(x), 1e-5)
    program = torch.onnx.export(model, (x,), dynamo=True, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert_same(torch.tensor(session.run(None, {"x": x.numpy()})[0]), model(x), 1e-4)
    convs = [m for m in model.modules() if isinstance(m, nn.Conv2d) and m.weight.numel()]
    assert sum(node.op_type == "Conv" for node in program.model_proto.graph.node) == len(convs)


def test_a_compiled_model_prunes_alike():
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(block(3, 8), Basic(8, 8), nn.Flatten(), nn.Linear(8 * 6 * 6, 5))
        wrapped, optimizer = wrap(model), sgd(model)
        with pk.Pruner(wrapped, optimizer, images(), **OPTIONS | {"rounds": 2, "keep": pk.Macs(0.15)}) as pruner:
            train(wrapped, optimizer, pruner, range(7))
        return [event.removed for event in pruner.history], model.eval()(batch(0)[0])

    got, want = run(lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)), run(lambda model: model)
    assert got[0] == want[0] and any("1 (block)" in removed for removed in got[0])
    assert_same(got[1], want[1], 1e-3)


def test_a_failure_puts_the_block_back(monkeypatch):
    model = network()
    optimizer = sgd(model)
    train_step(model, optimizer)
    pruner = pk.Pruner(model, optimizer, images(), blocks=True)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    monkeypatch.setattr(apply, "restart_lbfgs", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pruner.remove("1 (block)", [0])
    assert_same((model.state_dict(), optimizer.state_dict()["state"]), before)
    assert hook_count(model) == 0 and repr(model) == repr(network())
    assert all(p.requires_grad and p.grad.shape == p.shape for p in model.parameters())


def test_a_marker_from_a_later_release_is_refused():
    model = network()
    pk.Pruner(model, None, images(), blocks=True).remove("1 (block)", [0])
    state = {key.replace("_removed_v1", "_removed_v2"): value for key, value in model.state_dict().items()}
    with pytest.raises(pk.PruneError, match="Upgrade prunekit"):
        pk.load_state_dict(fresh := network(), state)
    assert repr(fresh) == repr(network())
