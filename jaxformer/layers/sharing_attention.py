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
    """A part for the `attention` slot whose keys may also serve as its values, or serve later layers. Gemma 4 has it.

        q = query_norm(query(h))      k = key_norm(key(h))      v = value_norm(value(h)), or else value_norm(key(h))
        y = out(attention(q, k, v))

    A layer with no `key` attends to an earlier layer's keys and values, and keeps none in a cache (Brandon et al.,
    2024, "Reducing Transformer Key-Value Cache Size with Cross-Layer Attention").

    Attributes:
        query, out, key, value: as in `AttentionParams`. The last two may be None.
        query_norm, key_norm, value_norm: of [head_dim], or None.
        share: the name under which this layer gives its keys and values, or reads them if it has no `key`.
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
            raise ValueError("a SharingAttention with no key reads shared keys and values: it takes no value or norms")
        else:
            z = site.attend(q, None, None, share=self.share)
        return site.apply(self.out, joined_heads(z))
