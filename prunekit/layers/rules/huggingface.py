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
    """Recognise the layout by the block's children, since many models copy one of a few under their own class names."""
    if _has(block, "output.dense", "self.query.weight", "self.all_head_size"):
        return [_bert_heads(block)]
    if _has(block, "c_attn", "c_proj.nf", "split_size", "num_heads"):
        width = Axis(block.c_proj.nf, tensors=[At("c_proj.weight", 1)], attributes=present(block, "embed_dim"))
        return [_gpt2_heads(block), width]
    if _has(block, "q_proj", "k_proj.out_features", "v_proj", "o_proj", "head_dim"):
        return [_llama_heads(block)]
    return []


def _has(block: Any, *paths: str) -> bool:
    """Whether the block has this layout. PEFT's adapters move its weights, so a block with those is traced instead."""
    has_adapters = any(is_a(module, "BaseTunerLayer") for module in block.modules())
    return not has_adapters and present(block, *paths) == list(paths)


def _bert_heads(block: Any) -> Axis:
    return Axis(
        block.self.num_attention_heads,
        filters=[At(f"self.{name}.weight", 0) for name in ("query", "key", "value")],
        columns=[At("output.dense.weight", 1)],
        attributes=["self.num_attention_heads", "self.all_head_size"],
        sealed=True,
    )


def _gpt2_heads(block: Any) -> Axis:
    queries = [At("q_attn.weight", 1)] if present(block, "q_attn") else []  # cross-attention has them apart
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
    if not _has(block, "up_proj.weight", "intermediate_size", "hidden_size"):
        return []
    shape, sizes = block.up_proj.weight.shape, [("intermediate_size", 0), ("hidden_size", 1)]
    return [Axis(shape[dim], tensors=[At("up_proj.weight", dim)], attributes=[name]) for name, dim in sizes]
