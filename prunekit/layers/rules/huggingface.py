"""Rules for Hugging Face transformers, matched by name so that it need not be installed."""

from typing import Any

from ...runtime import is_a
from .rule import At, Axis, present, register
from .storage import shape_of


@register("transformers.pytorch_utils.Conv1D")
def transposed_linear(layer: Any) -> list[Axis]:
    inputs, outputs = shape_of(layer, "weight", 2)
    return [
        Axis(inputs, inputs=[At(0, -1)], columns=[At("weight", 0)], attributes=present(layer, "nx")),
        Axis(outputs, outputs=[At(0, -1)], filters=[At("weight", 1)], tensors=[At("bias", 0)], attributes=["nf"]),
    ]


@register("transformers.models.*Attention")
def attention(block: Any) -> list[Axis]:
    """Models copy one of a few layouts under their own names, so the children tell which it is."""
    if _has_adapters(block):
        return []
    if present(block, "output.dense") and len(present(block, "self.query.weight", "self.all_head_size")) == 2:
        return [_bert_heads(block)]
    if len(present(block, "c_attn", "c_proj.nf", "split_size", "num_heads")) == 4:
        width = Axis(block.c_proj.nf, tensors=[At("c_proj.weight", 1)], attributes=present(block, "embed_dim"))
        return [_gpt2_heads(block), width]
    if len(present(block, "q_proj", "k_proj.out_features", "v_proj", "o_proj", "head_dim")) == 5:
        return [_llama_heads(block)]
    return []


def _has_adapters(block: Any) -> bool:
    """Its weights are then not where these rules look, so its operators are traced."""
    return any(is_a(module, "BaseTunerLayer") for module in block.modules())


def _bert_heads(block: Any) -> Axis:
    return Axis(
        block.self.num_attention_heads,
        filters=[At(f"self.{name}.weight", 0) for name in ("query", "key", "value")],
        columns=[At("output.dense.weight", 1)],
        attributes=["self.num_attention_heads", "self.all_head_size"],
        sealed=True,
    )


def _gpt2_heads(block: Any) -> Axis:
    queries = [At("q_attn.weight", 1) for _ in present(block, "q_attn")]
    return Axis(
        block.num_heads,
        filters=[At("c_attn.weight", 1, repeat=3 - len(queries)), *queries],
        columns=[At("c_proj.weight", 0)],
        attributes=["num_heads", "split_size"],
        sealed=True,
    )


def _llama_heads(block: Any) -> Axis:
    """A unit is one key-value head with the query heads that share it."""
    return Axis(
        block.k_proj.out_features // block.head_dim,
        filters=[At(f"{name}_proj.weight", 0) for name in "qkv"],
        columns=[At("o_proj.weight", 1)],
        attributes=present(block, "num_heads", "num_attention_heads", "num_key_value_heads"),
        sealed=True,
    )


@register("transformers.models.gpt2.modeling_gpt2.GPT2Model")
def gpt2(model: Any) -> list[Axis]:
    return [Axis(model.embed_dim, tensors=[At("wte.weight", 1)], attributes=["embed_dim"])]


@register("transformers.models.*MLP")
def gated_mlp(block: Any) -> list[Axis]:
    if len(present(block, "up_proj.weight", "intermediate_size", "hidden_size")) < 3 or _has_adapters(block):
        return []
    shape, sizes = block.up_proj.weight.shape, [("intermediate_size", 0), ("hidden_size", 1)]
    return [Axis(shape[dim], tensors=[At("up_proj.weight", dim)], attributes=[name]) for name, dim in sizes]
