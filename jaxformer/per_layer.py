"""Per-layer embeddings, as in Gemma 3n and Gemma 4: each layer gets a small input of its own for each token."""

from typing import Any

from flax import struct
from jax import Array

from jaxformer._core import parts
from jaxformer._core.activations import ACTIVATIONS
from jaxformer._core.dtypes import widened
from jaxformer.blocks import BlockParams
from jaxformer.embedding import EmbeddingParams, table_rows
from jaxformer.layers.linear import Linear, feature_vector
from jaxformer.layers.mixing import in_heads
from jaxformer.layers.norms import Norm
from jaxformer.site.site import Site

INPUTS = "per-layer inputs"


@parts.plain_part
class PerLayerEmbedding(struct.PyTreeNode):
    """A part for the `embedding` slot. It gives x = inner(tokens), and sends an input e to each `PerLayerBlock`.

        e = (norm(projection(x) / √d_model) + √width · layer_table[tokens]) / √2

    It is sent as "per-layer inputs", [*batch, length, num_layers, width].

    Attributes:
        inner: the usual embedding.
        layer_table: [vocab, num_layers · width].
        projection: a map from d_model to num_layers · width.
        norm: of [width].
    """

    inner: Any = parts.slot(EmbeddingParams, "vocab", "embed")
    layer_table: Array = parts.array("vocab", "layer_inputs")
    projection: Linear = parts.slot(Linear, "embed", "unsplit")
    norm: Norm | None = parts.slot(Norm, "unsplit")

    def __call__(self, tokens: Array, *, site: Site) -> Array:
        x, layers = site.apply(self.inner, tokens), site.cfg.num_layers
        projected = site.apply(self.norm, in_heads(site.apply(self.projection, x) * x.shape[-1] ** -0.5, layers))
        looked_up = in_heads(table_rows(self.layer_table, tokens), layers).astype(widened(x).dtype)
        site.send(INPUTS, ((widened(projected) + looked_up * looked_up.shape[-1] ** 0.5) * 0.5**0.5).astype(x.dtype))
        return x


@parts.plain_part
class PerLayerBlock(struct.PyTreeNode):
    """An entry of `stack.blocks`: a block, then a sublayer that reads this layer's input e, then a scale.

        h = block(x)
        y = layer_scale · (h + post(out(activation(gate(h)) · e)))

    Attributes:
        block: the usual block.
        layer_scale: [1].
        gate, out: maps from d_model to the width of e, and back. With no `gate` there is no such sublayer, and the
            model needs no `PerLayerEmbedding`.
        post: a norm of [d_model], or None.
    """

    block: Any = parts.slot(BlockParams)
    layer_scale: Array = parts.array("unsplit")
    gate: Linear | None = parts.slot(Linear, "embed", "unsplit", default=None)
    out: Linear | None = parts.slot(Linear, "unsplit", "embed", default=None)
    post: Norm | None = parts.slot(Norm, "embed", default=None)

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
