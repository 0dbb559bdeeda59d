"""Multi-head latent attention (MLA)."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxformer._core import parts
from jaxformer._core.dtypes import spread
from jaxformer.config import Config, of_one_layer
from jaxformer.layers.linear import Linear, init_projection, normal
from jaxformer.layers.mixing import in_heads, joined_heads, size_or
from jaxformer.layers.norms import Norm, init_norm, rms_norm
from jaxformer.site.site import Site


@parts.plain_part
class LatentAttention(struct.PyTreeNode):
    """A part for the `attention` slot whose keys and values come from one small latent (DeepSeek-AI, 2024, V2).

        c = latent_norm(latent(h))                    u = query_norm(query_latent(h)), or else h
        q = [query(u), RoPE(rotary_query(u))]         k = [c · key_up, RoPE(rotary_key(h))]
        y = out(attention(q, k, c · value_up))

    A cache keeps only c and the rotary key, which all heads share. Decoding never expands them: it moves `key_up`
    to the query, and `value_up` to the output. So under a cache, the "q", "k" and "z" of `trace` are as wide as the
    latent, and there is no "v". `trace` sees c as "latent".

    Its sizes come from its weights and `cfg.num_heads`. It does not read `qk_norm`, `num_kv_heads` or `rope_fraction`.

    Attributes:
        query, rotary_query: maps to num_heads · key_dim and to num_heads · rotary_dim.
        latent, rotary_key: maps from d_model to latent_dim and to rotary_dim.
        latent_norm: of [latent_dim], or None.
        key_up, value_up: arrays [latent_dim, num_heads · key_dim] and [latent_dim, num_heads · value_dim].
        out: the map back to d_model.
        query_latent, query_norm: a narrow map before the queries, and its norm. Both may be None.
        rms_eps: if it is set, both norms are RMSNorm with this epsilon, whatever the config says.
    """

    query: Linear = parts.slot(Linear, "latent", "per_head")
    rotary_query: Linear = parts.slot(Linear, "latent", "per_head")
    latent: Linear = parts.slot(Linear, "embed", "unsplit")
    rotary_key: Linear = parts.slot(Linear, "embed", "unsplit")
    latent_norm: Norm | None = parts.slot(Norm, "unsplit")
    key_up: Array = parts.array("unsplit", "per_head")
    value_up: Array = parts.array("unsplit", "per_head")
    out: Linear = parts.slot(Linear, "per_head", "embed")
    query_latent: Linear | None = parts.slot(Linear, "embed", "unsplit", default=None)
    query_norm: Norm | None = parts.slot(Norm, "unsplit", default=None)
    rms_eps: float | None = parts.setting(None)

    def __call__(self, h: Array, *, site: Site) -> Array:
        heads = site.cfg.num_heads

        def normed(norm: Norm | None, x: Array) -> Array:
            return site.apply(norm, x) if norm is None or self.rms_eps is None else rms_norm(norm, x, eps=self.rms_eps)

        u = normed(self.query_norm, site.apply(self.query_latent, h))
        q = in_heads(site.apply(self.query, u), heads)
        rotary_q = site.rotate(in_heads(site.apply(self.rotary_query, u), heads))
        rotary_k = site.rotate(site.apply(self.rotary_key, h)[..., None, :])
        c = site.tap("latent", normed(self.latent_norm, site.apply(self.latent, h)))
        key_up, value_up = (in_heads(jnp.asarray(up, h.dtype), heads) for up in (self.key_up, self.value_up))
        scale = site.cfg.attention_scale or (q.shape[-1] + rotary_q.shape[-1]) ** -0.5

        if site.has_cache:
            q = jnp.concatenate([jnp.einsum("...hd,chd->...hc", q, key_up), rotary_q], axis=-1)
            k = jnp.concatenate([c[..., None, :], rotary_k], axis=-1)
            mean_latent = site.attend(q, k, None, scale=scale, rotate=False)[..., : c.shape[-1]]
            z = jnp.einsum("...hc,chd->...hd", mean_latent, value_up)
        else:  # This way the heads are narrower, so that attention costs less.
            k, v = jnp.einsum("...c,chd->...hd", c, key_up), jnp.einsum("...c,chd->...hd", c, value_up)
            k = jnp.concatenate([k, jnp.zeros_like(rotary_q) + spread(rotary_k, rotary_q.shape)], axis=-1)
            z = site.attend(jnp.concatenate([q, rotary_q], axis=-1), k, v, scale=scale, rotate=False)
        return site.apply(self.out, joined_heads(z))


@functools.partial(jax.jit, static_argnames=("latent_dim", "query_latent_dim", "rotary_dim", "value_dim"))
def init_latent_attention(
    key: Array,
    cfg: Config,
    *,
    latent_dim: int | None = None,
    query_latent_dim: int | None = None,
    rotary_dim: int | None = None,
    value_dim: int | None = None,
) -> LatentAttention:
    """A `LatentAttention` with the heads and head width of `cfg`. This is what `Config(mixer="latent")` makes.

    Args:
        latent_dim: by default the paper's four head widths, but at most d_model / 2.
        query_latent_dim: the width of a latent for the queries. By default there is none.
        rotary_dim: the channels that RoPE turns, which each head has beside its own. By default half a head's width,
            rounded up to an even number.
        value_dim: the width of a head's values, by default that of its keys.
    """
    cfg, keys = of_one_layer(cfg), jax.random.split(key, 8)
    heads, key_dim = cfg.num_heads, cfg.head_size
    latent_dim = size_or("latent_dim", latent_dim, min(4 * key_dim, (cfg.d_model + 1) // 2))
    rotary_dim = size_or("rotary_dim", rotary_dim, 2 * ((key_dim + 3) // 4))
    value_dim = size_or("value_dim", value_dim, key_dim)
    query_width = size_or("query_latent_dim", query_latent_dim, cfg.d_model)
    return LatentAttention(
        query=init_projection(keys[0], cfg, query_width, heads * key_dim),
        rotary_query=init_projection(keys[1], cfg, query_width, heads * rotary_dim),
        latent=init_projection(keys[2], cfg, cfg.d_model, latent_dim),
        rotary_key=init_projection(keys[3], cfg, cfg.d_model, rotary_dim),
        latent_norm=init_norm(cfg, size=latent_dim),
        key_up=normal(keys[4], (latent_dim, heads * key_dim), latent_dim**-0.5, cfg.param_dtype),
        value_up=normal(keys[5], (latent_dim, heads * value_dim), latent_dim**-0.5, cfg.param_dtype),
        out=init_projection(keys[6], cfg, heads * value_dim, cfg.d_model),
        query_latent=None if query_latent_dim is None else init_projection(keys[7], cfg, cfg.d_model, query_width),
        query_norm=None if query_latent_dim is None else init_norm(cfg, size=query_width),
    )
