"""Multi-head latent attention (MLA)."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer._core.dtypes import spread
from jaxformer._core.parts import Part, field
from jaxformer.inputs.config import Config, of_one_layer
from jaxformer.layers.linear import Linear, init_projection, normal
from jaxformer.layers.mixing import in_heads, joined_heads, size_or
from jaxformer.layers.norms import Norm, init_norm, rms_norm
from jaxformer.site.site import Site


class LatentAttention(Part):
    r"""Multi-head latent attention (MLA), which computes all keys and values from one small latent vector.

    It goes in a block's `attention` slot, and `init_latent_attention` makes it. It follows DeepSeek-V2 (DeepSeek-AI,
    2024). The input x is first compressed to the latent c:

    $$
    c = \operatorname{norm}(\operatorname{latent}(x))
    $$

    The keys and values are expanded from c, by `key_up` and `value_up`. RoPE acts on a few extra channels, which are
    concatenated to each head's queries and keys. Below, the matrices U are `key_up` and `value_up`, and the matrices R
    stand for `rotary_query` and `rotary_key`:

    $$
    q = [\operatorname{query}(u), \operatorname{RoPE}(u R_q)]
    $$

    $$
    k = [c U_k, \operatorname{RoPE}(x R_k)]
    $$

    $$
    y = \operatorname{out}(\operatorname{Attention}(q, k, c U_v))
    $$

    The queries' input u is `query_norm(query_latent(x))`, or x itself if those two are None. The scores are scaled by
    `cfg.attention_scale`, which defaults here to `1 / sqrt(key_dim + rotary_dim)`.

    The KV cache keeps only c and the rotary key, which all the heads share. Decoding never expands them. It applies
    `key_up` to the queries instead, and `value_up` to the output of attention. So with a cache, the `"q"`, `"k"` and
    `"z"` that `trace` captures are in the latent space, and there is no `"v"`. `trace` captures c as `"latent"`.

    The sizes come from the weights and from `cfg.num_heads`. This mixer does not read `cfg.qk_norm`,
    `cfg.num_kv_heads` or `cfg.rope_fraction`. The rotary channels are rotated only if `cfg.positions` is `"rope"`.

    Attributes:
        query: A `Linear` from the width of u to `num_heads * key_dim`.
        rotary_query: A `Linear` from the width of u to `num_heads * rotary_dim`.
        latent: A `Linear` from `d_model` to `latent_dim`.
        rotary_key: A `Linear` from `d_model` to `rotary_dim`.
        latent_norm: A `Norm` of shape `[latent_dim]`, or None.
        key_up: The matrix that expands the latent to keys, `[latent_dim, num_heads * key_dim]`.
        value_up: The matrix that expands the latent to values, `[latent_dim, num_heads * value_dim]`.
        out: A `Linear` from `num_heads * value_dim` back to `d_model`.
        query_latent: A `Linear` from `d_model` to `query_latent_dim`, which compresses the queries' input, or None.
        query_norm: A `Norm` of shape `[query_latent_dim]`, or None.
        rms_eps: If this is set, both norms are RMSNorms with this epsilon. If it is None, they follow `cfg.norm` and
            `cfg.norm_eps`.
    """

    query: Linear = field("latent", "per_head")
    rotary_query: Linear = field("latent", "per_head")
    latent: Linear = field("embed", "unsplit")
    rotary_key: Linear = field("embed", "unsplit")
    latent_norm: Norm | None = field("unsplit")
    key_up: Array = field("unsplit", "per_head")
    value_up: Array = field("unsplit", "per_head")
    out: Linear = field("per_head", "embed")
    query_latent: Linear | None = field("embed", "unsplit", default=None)
    query_norm: Norm | None = field("unsplit", default=None)
    rms_eps: float | None = field(static=True, default=None)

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
    """Create the parameters of multi-head latent attention (MLA).

    `Config(mixer="latent")` calls this with the default sizes. Call it yourself for other sizes, each at most 2²⁰.
    Every kernel is normal with variance `1 / d_in`, as in `init_linear`. That includes `key_up` and `value_up`. The
    norms start as in `init_norm`.

    Args:
        key: A random key.
        cfg: The config. There are `cfg.num_heads` heads, and `key_dim` is `cfg.head_size`.
        latent_dim: The width of the latent. The default is the paper's `4 * cfg.head_size`, but at most half of
            `d_model`, rounded up.
        query_latent_dim: The width of a separate latent for the queries. By default the queries have no latent.
        rotary_dim: The number of extra channels in each head that RoPE rotates. The default is half of
            `cfg.head_size`, rounded up to an even number.
        value_dim: The width of each value head. The default is `cfg.head_size`.

    Returns:
        A `LatentAttention`, for a block's `attention` slot.

    Raises:
        ValueError: If a size is out of range, or the layers of `cfg.layer_pattern` differ.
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
