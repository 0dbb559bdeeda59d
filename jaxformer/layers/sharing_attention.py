"""Attention that saves weights or cache by sharing its keys."""

from flax import struct
from jax import Array

from jaxformer._core import parts
from jaxformer.layers.linear import Linear
from jaxformer.layers.mixing import in_heads, joined_heads
from jaxformer.layers.norms import Norm
from jaxformer.site.site import Site


@parts.plain_part
class SharingAttention(struct.PyTreeNode):
    """Attention that can use its keys as values, or share keys and values between layers, as in Gemma 4.

    It goes in a block's `attention` slot. It projects the input to queries, keys and values, applies a norm to each,
    attends, and applies `out`. Leaving out a projection turns on one of two kinds of sharing:

    - With no `value`, the output of `key` also gives the values, as `value_norm(key(x))`. This saves parameters.
    - With no `key`, the layer attends to the keys and values of the latest earlier layer with the same `share` name.
      It keeps nothing in the KV cache. This is cross-layer attention (Brandon et al., 2024, "Reducing Transformer
      Key-Value Cache Size with Cross-Layer Attention"). `value`, `key_norm` and `value_norm` must then be None too.

    There is no initialiser. `from_pretrained` builds it for Gemma 4, and you can build it from `init_linear` and
    `init_norm`.

    Attributes:
        query: A `Linear` from `d_model` to `num_heads * head_dim`.
        out: A `Linear` from `num_heads * head_dim` back to `d_model`.
        key: A `Linear` from `d_model` to `num_kv_heads * head_dim`, or None.
        value: A `Linear` from `d_model` to `num_kv_heads * head_dim`, or None.
        query_norm: A `Norm` of shape `[head_dim]` for each query head, or None.
        key_norm: A `Norm` of shape `[head_dim]` for each key head, or None.
        value_norm: A `Norm` of shape `[head_dim]` for each value head, or None.
        share: A name for the shared keys and values, or None. A layer with a `key` offers its keys and values under
            this name. A layer with no `key` reads them.
    """

    query: Linear = parts.slot(Linear, "embed", "heads")
    out: Linear = parts.slot(Linear, "heads", "embed")
    key: Linear | None = parts.slot(Linear, "embed", "kv_heads", default=None)
    value: Linear | None = parts.slot(Linear, "embed", "kv_heads", default=None)
    query_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    key_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    value_norm: Norm | None = parts.slot(Norm, "head_dim", default=None)
    share: str | None = parts.setting(None)

    def __call__(self, h: Array, *, site: Site) -> Array:
        q = site.apply(self.query_norm, in_heads(site.apply(self.query, h), site.cfg.num_heads))
        if self.key is not None:
            k = in_heads(site.apply(self.key, h), site.cfg.kv_heads)
            v = k if self.value is None else in_heads(site.apply(self.value, h), site.cfg.kv_heads)
            z = site.attend(q, site.apply(self.key_norm, k), site.apply(self.value_norm, v), share=self.share)
        elif any(part is not None for part in (self.value, self.key_norm, self.value_norm)):
            raise ValueError(
                "a SharingAttention with key=None reads the keys and values of an earlier layer, "
                "so its value, key_norm and value_norm must be None too"
            )
        else:
            z = site.attend(q, None, None, share=self.share)
        return site.apply(self.out, joined_heads(z))
