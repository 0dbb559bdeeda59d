"""Causal attention with score and mask functions, each written for jaxformer and for PyTorch's FlexAttention."""

import jax.numpy as jnp
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.t5.modeling_t5 import T5Attention

import jaxformer as jf


def window(query, key):
    return (query - key < 256) | (key < 64)


OURS = {
    "plain": lambda table: {},
    "soft cap": lambda table: {"score": lambda scores, at: 30 * jnp.tanh(scores / 30)},
    "T5 buckets": lambda table: {"score": jf.RelativeBias(table, bidirectional=False)},
    "window and global keys": lambda table: {"mask": jf.Mask(rule=lambda at: window(at.query, at.key))},
}


def by_distance(table, length):
    """T5's `table` [32, heads] as [heads, length], which FlexAttention reads in one step."""
    buckets = T5Attention._relative_position_bucket(-torch.arange(length, device=table.device), False, 32, 128)
    return table[buckets].T.contiguous()


def flex(case, length, device):
    """Compiled FlexAttention, as a function of q, k and v [batch, heads, length, width] and of `by_distance`."""

    def rule(b, h, i, j):
        return (j <= i) & window(i, j) if "window" in case else j <= i

    blocks = create_block_mask(rule, None, None, length, length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(q, k, v, biases):
        score = {
            "soft cap": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
            "T5 buckets": lambda s, b, h, i, j: s + biases[h, (i - j).clamp(min=0)],
        }.get(case)
        return compiled(q, k, v, score_mod=score, block_mask=blocks)

    return attend
