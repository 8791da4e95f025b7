"""The class that `pk.adapt` gives an `nn.MultiheadAttention`, so that it can lose heads and input width separately."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PrunableAttention(nn.MultiheadAttention):
    """It has the parameters and results of its base class, but `num_heads * head_dim` may differ from `embed_dim`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, so pass the mask too.")
        batched = query.dim() == 3
        if self.in_proj_weight is None:
            weights: tuple[Tensor, ...] = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        q, k, v = (self._heads(F.linear(*parts)) for parts in zip((query, key, value), weights, biases, strict=True))
        mask = self._mask(attn_mask, key_padding_mask, q)

        extra = []
        if self.bias_k is not None and self.bias_v is not None:
            extra.append((self._heads(self.bias_k), self._heads(self.bias_v)))
        if self.add_zero_attn:
            extra.append((k.new_zeros(1, self.num_heads, 1, self.head_dim),) * 2)
        for more_k, more_v in extra:
            k = torch.cat([k, more_k.expand(len(k), -1, -1, -1)], 2)
            v = torch.cat([v, more_v.expand(len(v), -1, -1, -1)], 2)
            mask = None if mask is None else F.pad(mask, (0, 1))

        dropout = self.dropout if self.training else 0.0
        attention = None
        if need_weights:
            logits = q @ k.transpose(2, 3) * self.head_dim**-0.5
            attention = F.dropout((logits if mask is None else logits + mask).softmax(-1), dropout)
            mixed = attention @ v
            attention = attention.mean(1) if average_attn_weights else attention
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        if not batched:
            return self.out_proj(mixed[0]), None if attention is None else attention[0]
        return self.out_proj(mixed if self.batch_first else mixed.transpose(0, 1)), attention

    def _heads(self, x: Tensor) -> Tensor:
        """Reshape an unbatched, batch-first or sequence-first tensor to [batch, heads, positions, head size]."""
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
        """Combine the attention mask and the padding mask into one that is added to the logits."""
        masks = []
        if pairs is not None:
            masks.append(pairs.unflatten(0, (len(q), self.num_heads)) if pairs.dim() == 3 else pairs)
        if padding is not None:
            masks.append(padding.reshape(len(q), 1, 1, -1))
        total = None
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -torch.inf)
            total = mask if total is None else total + mask
        return total if total is None else total.to(q.dtype)
