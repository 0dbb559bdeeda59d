"""Gemma 4's own parts: an input for each layer and token, and attention that shares its keys."""

from typing import Annotated, Any

from jax import Array

from jaxformer._core.dtypes import widened
from jaxformer._core.parts import Part, field
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.linear import Linear, feature_vector
from jaxformer.layers.mixing import in_heads, joined_heads
from jaxformer.layers.norms import Norm
from jaxformer.models.block import BlockParams
from jaxformer.models.embedding import EmbeddingParams, our_embedding, table_rows
from jaxformer.site.site import Site

INPUTS = "per-layer inputs"


class PerLayerEmbedding(Part):
    r"""An embedding that also gives each layer its own input for each token, as in Gemma 3n and Gemma 4.

    It goes in a model's `embedding` slot, and returns `x = inner(tokens)` as usual. It also computes the per-layer
    inputs $e$, which each `PerLayerBlock` reads:

    $$
    e = \frac{\operatorname{norm}(p) + \sqrt{w} \, T[\text{id}]}{\sqrt{2}}
    $$

    Here $p$ is `projection(x)` divided by √d_model, $T$ is `layer_table`, and $w$ is the width of one layer's input.
    The part sends $e$, `[*batch, length, num_layers, width]`, with `site.send` under the name `"per-layer inputs"`.
    That reaches only the layers of the same call. So run the model whole, and not as `embed` and then `stack`.

    `from_pretrained` makes this part. It has no initialiser.

    Attributes:
        inner: The usual embedding, an `EmbeddingParams`.
        layer_table: The table of per-layer embeddings, `[vocab_size, num_layers * width]`. If you drop layers, drop
            their columns here and in `projection`.
        projection: A `Linear` from `d_model` to `num_layers * width`.
        norm: A `Norm` of size `width`, or `None`.
    """

    inner: Annotated[Any, EmbeddingParams] = field("vocab", "embed")
    layer_table: Array = field("vocab", "layer_inputs")
    projection: Linear = field("embed", "unsplit")
    norm: Norm | None = field("unsplit")

    def __call__(self, tokens: Array, *, site: Site) -> Array:
        table = getattr(our_embedding(self.inner), "tokens", None)
        if table is not None and len(table) > len(self.layer_table):
            raise ValueError(
                f"the token table has {len(table)} rows, but the embedding's layer_table has only "
                f"{len(self.layer_table)}. Add a row to both for each new token"
            )
        x, layers = site.apply(self.inner, tokens), site.cfg.num_layers
        projected = site.apply(self.norm, in_heads(site.apply(self.projection, x) * x.shape[-1] ** -0.5, layers))
        looked_up = in_heads(table_rows(self.layer_table, tokens), layers).astype(widened(x).dtype)
        site.send(INPUTS, ((widened(projected) + looked_up * looked_up.shape[-1] ** 0.5) * 0.5**0.5).astype(x.dtype))
        return x


class PerLayerBlock(Part):
    r"""A block followed by a sublayer that reads the layer's own embedding, as in Gemma 3n and Gemma 4.

    It is an entry of `stack.blocks`. It first computes `h = block(x)`, and then:

    $$
    u = f(\operatorname{gate}(h)) \odot e
    $$

    $$
    y = s \, (h + \operatorname{post}(\operatorname{out}(u)))
    $$

    Here $e$ is this layer's input from the model's `PerLayerEmbedding`, $f$ is `cfg.activation`, and $s$ is
    `layer_scale`.

    `from_pretrained` makes this part. It has no initialiser.

    Attributes:
        block: The usual block, a `BlockParams`.
        layer_scale: The factor on the layer's output, `[1]`.
        gate: A `Linear` from `d_model` to the width of $e$. If it is `None`, the sublayer is skipped, and the model
            needs no `PerLayerEmbedding`.
        out: A `Linear` from the width of $e$ back to `d_model`, or `None` if there is no `gate`.
        post: A `Norm` of size `d_model` on the sublayer's output, or `None`.
    """

    block: Annotated[Any, BlockParams] = field("embed")
    layer_scale: Array = field("unsplit")
    gate: Linear | None = field("embed", "unsplit", default=None)
    out: Linear | None = field("unsplit", "embed", default=None)
    post: Norm | None = field("embed", default=None)

    def __call__(self, x: Array, *, site: Site) -> Array:
        h = site.apply(self.block, x)
        if self.gate is not None:
            inputs = site.receive(INPUTS, None)
            if inputs is None:
                raise ValueError(
                    "a PerLayerBlock reads what a PerLayerEmbedding sends in the same call, and nothing was sent. "
                    "Run the whole model, with transformer, encode or decode"
                )
            gated = ACTIVATIONS[site.cfg.activation](site.apply(self.gate, h)) * inputs[..., site.layer, :]
            h += site.apply(self.post, site.apply(self.out, gated))
        wide = widened(h)
        return (wide * feature_vector("layer_scale", self.layer_scale, wide[..., :1])).astype(h.dtype)


class SharingAttention(Part):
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

    query: Linear = field("embed", "heads")
    out: Linear = field("heads", "embed")
    key: Linear | None = field("embed", "kv_heads", default=None)
    value: Linear | None = field("embed", "kv_heads", default=None)
    query_norm: Norm | None = field("head_dim", default=None)
    key_norm: Norm | None = field("head_dim", default=None)
    value_norm: Norm | None = field("head_dim", default=None)
    share: str | None = field(static=True, default=None)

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
