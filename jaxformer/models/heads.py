"""From hidden states to logits: over the vocabulary, or for a task."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, layouts, parts
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config
from jaxformer.inputs.masks import Mask, poison
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.linear import Linear, affine, is_linear
from jaxformer.layers.norms import Norm
from jaxformer.models.embedding import token_table
from jaxformer.site import slots
from jaxformer.site.scope import Scope
from jaxformer.site.site import Site, run_part
from jaxformer.site.slots import Slot

POOLINGS = ("first", "last", "mean", "max", "first_and_mean")


class HeadParams(Part):
    r"""The parameters of the language-model head, which maps hidden states to logits over the vocabulary.

    $$
    \text{logits} = h W + b
    $$

    BERT's head first applies `transform`, an activation function and `norm` to $h$. The activation is
    `cfg.head_activation`, or by default `cfg.activation`. `cfg.logit_scale` and `cfg.logit_cap` act on the logits.

    `init_transformer` makes the head. Its kernel starts normal with standard deviation 1 / (4 √d_model), and its bias
    starts at zero.

    Attributes:
        transform: A `Linear` from `d_model` to `d_model`, or `None`. The activation is applied only if this is present.
        norm: A `Norm` that is applied before the kernel, or `None`.
        kernel: The matrix $W$, `[d_model, vocab_size]`. It is `None` with tied embeddings, where $W$ is the transposed
            token table.
        bias: The bias $b$, `[vocab_size]`, or `None`.
    """

    transform: Linear | None = field("embed", "embed", default=None)
    norm: Norm | None = field("embed", default=None)
    kernel: Array | None = field("embed", "vocab", default=None)
    bias: Array | None = field("vocab", default=None)

    @parts.low_level
    def __call__(self, h: Array, *, site: Site) -> Array:
        h = _transformed(self, h, site.cfg.head_activation or site.cfg.activation, site)
        last = _to_vocabulary(self, site.given("embedding"))
        return scaled_and_capped(affine(last, h, is_decoding=site.has_cache, is_tied=self.kernel is None), site.cfg)


@parts.grown("pad_id")
class TaskHead(Part):
    """A head that classifies sequences, tags tokens or finds spans.

    Put it in the `head` slot of a model, and `transformer` returns its logits. It applies `pooling`, `transform`,
    `activation`, `norm` and `classifier`, in that order. Only `classifier` is required.

    With a `pooling`, it classifies whole sequences, and the logits are `[*batch, labels]`. Without one, it classifies
    each token, and the logits are `[*batch, length, labels]`. For extractive question answering, use two labels per
    token, which score the start and the end of the span.

    Attributes:
        classifier: A `Linear` from the features to the labels. There are `d_model` features, or twice as many with
            `"first_and_mean"` pooling.
        transform: A `Linear` that is applied before the classifier, such as BERT's pooler, or `None`.
        norm: A `Norm` that is applied just before the classifier, or `None`.
        pooling: `"first"`, `"last"`, `"mean"`, `"max"` or `"first_and_mean"`, as in `pool`. `None` keeps every token.
        activation: The name of the activation function, as in `Config`. It is applied only if there is a `transform`.
        pad_id: A token id that `"last"` pooling passes over at the end of a sequence, even where the mask calls it
            real, or `None`. Transformers' decoders classify in this way, so `from_pretrained` sets it to their
            `pad_token_id`. It needs token ids, so `unembed` refuses such a head.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_transformer(jax.random.key(0), cfg)
        >>> head = jf.TaskHead(jf.init_linear(jax.random.key(1), 16, 4), pooling="last")
        >>> jf.transformer(params.replace(head=head), jnp.array([[1, 2, 3]]), cfg).shape
        (1, 4)
    """

    classifier: Linear = field("features", "labels")
    transform: Linear | None = field("embed", "embed", default=None)
    norm: Norm | None = field("embed", default=None)
    pooling: str | None = field(static=True, default=None)
    activation: str = field(static=True, default="tanh")
    pad_id: int | None = field(static=True, default=None)

    @parts.low_level
    def __call__(self, h: Array, *, site: Site) -> Array:
        checks.one_of("activation", self.activation, ACTIVATIONS)
        mask = site.given("mask")
        if self.pad_id is not None:
            if self.pooling != "last":
                raise ValueError(f"TaskHead.pad_id needs pooling='last', got {self.pooling!r}. Set pad_id=None")
            h, mask = _without_pad_id(h, self.pad_id, site)
        if self.pooling is not None:
            h = _pool(h, self.pooling, mask)
        return site.apply(_whole(self.classifier), _transformed(self, h, self.activation, site))


def _without_pad_id(h: Array, pad_id: int, site: Site) -> tuple[Array, Mask]:
    """Mask the tokens with this id. A row that has no others keeps its first."""
    ids, mask = site.given("tokens"), site.given("mask")
    if ids is None:
        return h, mask
    ids = ids.astype(jnp.int32)
    ids = layouts.place(ids, (*layouts.spec(ids)[:-1], None))  # Masks are whole along the length.
    real = jnp.ones_like(ids, bool)
    if mask.valid is not None:
        real &= mask.valid
    others = real & (ids != pad_id)
    if site.has_cache:  # The token to read would lie in an earlier call.
        h = poison(h, real.any(axis=-1) & ~others.any(axis=-1))
    first = real & (real.cumsum(axis=-1, dtype=jnp.int32) == 1)
    return h, mask.replace(valid=others | first)


def pool(h: Float[ArrayLike, "*batch length d_model"], pooling: str, *, mask: Mask | None = None) -> Array:
    """Reduce each sequence's hidden states to one vector, ignoring padding.

    Args:
        h: The hidden states, `[*batch, length, d_model]`, as `encode` returns them.
        pooling: `"first"` or `"last"` takes that real token. `"mean"` and `"max"` reduce over the real tokens.
            `"first_and_mean"` concatenates the first real token and the mean of the others.
        mask: A `Mask` whose `valid` marks the real tokens.

    Returns:
        An array `[*batch, d_model]`, or `[*batch, 2 * d_model]` for `"first_and_mean"`. A row with no real token gives
        zeros.

    Raises:
        ValueError: If `pooling` is not one of these names, or if `mask` has `segments`, `pairs` or a `rule`. Those
            may divide a row into several sequences, and a row gives only one vector.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> h = jnp.array([[1.0], [3.0], [9.0]])
        >>> jf.pool(h, "mean", mask=jf.Mask(valid=jnp.array([1, 1, 0]))).tolist()
        [2.0]
    """
    masks.check_concrete("mask", mask)
    if mask is not None and (mask.pairs is not None or mask.rule is not None):
        raise ValueError("pool reads only mask.valid, not pairs or a rule: pass Mask(valid=mask.valid)")
    h = checks.floats("h", h, "length", "d_model")
    pooled = _pool(h, pooling, masks.read(mask, h.shape[:-1]))
    return masks.poison_if_faulty(pooled, mask, h.ndim - 2)


def _pool(h: Array, pooling: str, mask: Mask) -> Array:
    checks.one_of("pooling", pooling, POOLINGS)
    if mask.segments is not None:
        raise ValueError("pooling gives one vector for each row, so it cannot take packed sequences (mask.segments)")
    real = jnp.ones((1,) * (h.ndim - 2) + h.shape[-2:-1], bool) if mask.valid is None else mask.valid
    number = jnp.where(real, real.cumsum(axis=-1, dtype=jnp.int32), 0)  # From 1, and 0 for padding.

    def mean(of: Array) -> Array:
        total = masks.zero_padding(widened(h), of).sum(axis=-2)
        return (total / jnp.maximum(of.sum(axis=-1, keepdims=True), 1).astype(total.dtype)).astype(h.dtype)

    if pooling == "max":
        peak = jnp.where(layouts.like(real[..., None], h), h, -jnp.inf).max(axis=-2)
        return jnp.where(real.any(axis=-1, keepdims=True), peak, 0)
    if pooling == "first_and_mean":
        return jnp.concatenate([mean(number == 1), mean(number > 1)], axis=-1)
    last = real & (number == number.max(axis=-1, keepdims=True))
    return mean({"first": number == 1, "last": last, "mean": real}[pooling])


def run_head(params: Any, x: Array, scope: Scope) -> Array:
    """What is in the head slot of a model's `params`, applied to `x`."""
    head = _head_of(params)
    out = _run_in_head_slot(head, params, x, scope)
    if not parts.instances_in(head, TaskHead):  # Its logits are not over the vocabulary.
        scope.call.reads.refuse_settings([scope.layer.cfg], ["logit_scale", "logit_cap"])
    is_pooled = out.shape[:-1] != x.shape[:-1]
    return out if is_pooled else scope.call.clear(out)


def up_to_logits(params: Any, x: Array, scope: Scope) -> tuple[Array, Linear]:
    """Run a language model's head up to its last projection. Return that projection's input, and the projection."""
    head = _head_of(params)
    h = _run_in_head_slot(_BeforeLogits(head.transform, head.norm), params, x, scope)
    return h, _to_vocabulary(head, params.embedding)


class _BeforeLogits(HeadParams):
    @parts.low_level
    def __call__(self, h: Array, *, site: Site) -> Array:
        return _transformed(self, h, site.cfg.head_activation or site.cfg.activation, site)


def _head_of(params: Any) -> Any:
    head = params.head
    if head is None:
        raise ValueError("params.head is None, so this model has no logits: use encode for its hidden states")
    slots.refuse_mix_up(head, HeadParams, "params.head")
    return HeadParams(kernel=head.kernel, bias=head.bias) if is_linear(head) else head


def _run_in_head_slot(head: Any, params: Any, x: Array, scope: Scope) -> Array:
    scope = scope.with_call(embedding=params.embedding).with_layer(index=scope.layer.cfg.num_layers)
    return run_part(Slot("head", head), x, scope)


def _transformed(head: HeadParams | TaskHead, h: Array, activation: str, site: Site) -> Array:
    if head.transform is not None:
        h = ACTIVATIONS[activation](site.apply(_whole(head.transform), layouts.keep_whole(h)))
    return layouts.keep_whole(site.apply(head.norm, h))


def _whole(part: Any) -> Any:
    """A projection on every device, as the logits are."""
    return jax.tree.map(layouts.gathered, part) if is_linear(part) and not layouts.mesh_of(part).empty else part


def _to_vocabulary(head: HeadParams, embedding: Any) -> Linear:
    if head.kernel is not None:
        return Linear(layouts.gathered(head.kernel), head.bias)
    return Linear(layouts.gathered(token_table(embedding)).T, head.bias)


def scaled_and_capped(logits: Array, cfg: Config) -> Array:
    if cfg.logit_scale is not None:
        logits = logits * cfg.logit_scale
    if cfg.logit_cap is not None:
        logits = (cfg.logit_cap * jnp.tanh(widened(logits) / cfg.logit_cap)).astype(logits.dtype)
    return logits
