"""From token ids to the stack's input: X = E_token + E_pos."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import checks, layouts, parts, static_leaves
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer._core.parts import Part, field
from jaxformer.inputs import entry, masks
from jaxformer.inputs.config import Config, read_input
from jaxformer.inputs.entry import Keywords, as_array
from jaxformer.inputs.masks import Mask, poison
from jaxformer.inputs.positions import sinusoidal_encoding
from jaxformer.inputs.taps import Taps
from jaxformer.layers.linear import normal
from jaxformer.layers.norms import Norm
from jaxformer.site import foreign, slots
from jaxformer.site.dropout import embedding_rate
from jaxformer.site.entries import Entries
from jaxformer.site.scope import Scope
from jaxformer.site.site import Site, run_part
from jaxformer.site.slots import Slot


class Signal(Part):
    """An embedding whose input has no entry for each token, such as an image."""

    frames_per_token: ClassVar[int | None] = None  # If the input is a sequence too.

    def token_shape(self, x: Any) -> tuple[int, ...]:
        """Check an input, and work out what tokens it becomes.

        Args:
            x: The embedding's input.

        Returns:
            The shape `(*batch, length)`.
        """
        raise NotImplementedError

    def input_shape(self, length: int) -> tuple[int, ...]:
        """Work out an input that becomes this many tokens.

        Args:
            length: The number of tokens.

        Returns:
            The input's shape, with no batch axis.
        """
        raise NotImplementedError

    def token_mask(self, mask: Mask | None, length: int) -> Mask | None:
        """Convert a mask that may describe the input to one that describes the tokens.

        Args:
            mask: The mask of the call, or None.
            length: The number of tokens.

        Returns:
            `mask` itself, if it describes the tokens already.
        """
        return mask


class EmbeddingParams(Part):
    """The parameters of the embedding layer, which maps token ids to vectors.

    `init_embedding` makes them, and `embed` applies them.

    Attributes:
        tokens: The token table, `[vocab_size, d_model]`. It is `None` in an encoder that shares its decoder's table.
        positions: The table of learned positions, `[max_len, d_model]`, or `None`.
        token_types: The table of token types, as in BERT, `[types, d_model]`, or `None`.
        norm: A `Norm` that is applied to the sum of the embeddings, as in BERT, or `None`.
    """

    tokens: Any = field("vocab", "embed")
    positions: Array | None = field("positions", "embed", default=None)
    token_types: Array | None = field("types", "embed", default=None)
    norm: Norm | None = field("embed", default=None)

    @parts.low_level
    def __call__(self, tokens: Array, *, site: Site) -> Array:
        tokens, valid = read_tokens(tokens), site.given("mask").valid
        x, is_outside = _sum_of_rows(self, tokens, site)
        dtype = self.tokens.dtype if site.cfg.dtype is None else site.cfg.dtype
        x = site.dropout(site.apply(self.norm, x).astype(dtype), embedding_rate(site.cfg))
        if tokens.shape != site.valid.shape:  # A part of the user's looks up other ids than the call's.
            valid = None
        return masks.zero_padding(poison(x, masks.zero_padding(is_outside, valid).any(axis=-1)), valid)


@jax.jit
def init_embedding(key: Array, cfg: Config) -> EmbeddingParams:
    """Create the token table, and a table of positions if they are learned.

    The tables start normal with standard deviation 1, which is about the size of the sinusoidal encoding. If
    `cfg.embedding_scale` is set, the token table's deviation is divided by it, so that the scaled rows have
    deviation 1.

    With `cfg.tie_embeddings`, the token table also computes the logits. Both tables then start with deviation
    `min(0.02, 2 / d_model)`, whatever the scale. That keeps the first loss near `log(vocab_size)`.

    Args:
        key: A random key.
        cfg: The model's `Config`. It needs `vocab_size`, and also `max_len` if `positions` is `"learned"`.

    Returns:
        An `EmbeddingParams` in `cfg.param_dtype`, with no token types and no norm.

    Raises:
        ValueError: If `cfg` lacks a size that is needed.
    """
    if cfg.vocab_size is None:
        raise ValueError("an embedding needs cfg.vocab_size, got None")
    tokens, positions = jax.random.split(key)
    deviation = tied_deviation(cfg.d_model) if cfg.tie_embeddings else 1.0
    unscaled = deviation if cfg.tie_embeddings else deviation / (cfg.embedding_scale or 1)
    params = EmbeddingParams(normal(tokens, (cfg.vocab_size, cfg.d_model), unscaled, cfg.param_dtype))
    if cfg.positions != "learned":
        return params
    if cfg.max_len is None:
        raise ValueError("positions='learned' needs cfg.max_len, got None")
    return params.replace(positions=normal(positions, (cfg.max_len, cfg.d_model), deviation, cfg.param_dtype))


def tied_deviation(d_model: int) -> float:
    """That with which a token table starts, if it is the head's kernel too."""
    return min(0.02, 2 / d_model)


def check_ids(params: EmbeddingParams | Any, tokens: Any, cfg: Config, keywords: Keywords) -> None:
    """Raise for any index outside its table that can be seen before tracing."""
    slots.refuse_mix_up(params, EmbeddingParams)
    params = None if parts.is_users(params) else our_embedding(params)
    if not isinstance(params, EmbeddingParams):
        return
    if params.tokens is None:
        raise ValueError("this encoder shares its decoder's token table: call encode_source with the whole model")
    mask, positions, token_types = keywords.get("mask", Mask()), keywords.get("positions"), keywords.get("token_types")
    checks.indices("tokens", tokens, len(params.tokens), mask.valid, "token")
    if params.token_types is not None:
        checks.indices("token_types", token_types, len(params.token_types), mask.valid, "token type")
    if params.positions is not None and "reset" not in keywords:
        positions = None if cfg.rope_axes else positions
        shape = jnp.shape(as_array(tokens))
        if positions is None and shape and isinstance(shape[-1], int) and shape[-1] > len(params.positions):
            with jax.ensure_compile_time_eval():
                positions = masks.count_positions(masks.read(mask, shape), shape)
        checks.indices("positions", positions, len(params.positions), mask.valid, "learned position")


@entry.compiled(check=check_ids)
def embed(
    params: EmbeddingParams | Any,
    tokens: ArrayLike,
    cfg: Config,
    *,
    mask: Mask | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch length d_model"]:
    r"""Turn token ids into the vectors that the first block takes.

    $$
    x_t = s \, E_{\text{token}}[\text{id}_t] + E_{\text{pos}}[t]
    $$

    The factor $s$ is `cfg.embedding_scale`. By default there is none, so rows are not multiplied by √d_model. The
    position term is the sinusoidal encoding or a row of the learned table. RoPE and ALiBi add nothing here, because
    they act in attention. If `params` has token types, their rows are added too. The norm, if there is one, and
    dropout come last.

    Args:
        params: An `EmbeddingParams`. It may also be `Patches` for images, `Frames` for audio, or a part of your own.
        tokens: Token ids, `[*batch, length]`. `Patches` takes images instead, and `Frames` takes audio features.
        cfg: The model's `Config`.
        mask: A `Mask` that marks padding and packed sequences.
        positions: Each token's position, `[*batch, length]`. By default the real tokens of each sequence are counted
            from 0.
        token_types: Each token's type, `[*batch, length]`, if `params` has a table of token types. The default is 0.
        key: A random key, which switches dropout on.

    Returns:
        The embeddings, `[*batch, length, d_model]`, with zeros at padded tokens. Their dtype is `cfg.dtype`, or by
        default that of the token table.

    Raises:
        ValueError: If a real token's id, position or type lies outside its table. Under `jit` the values are not known
            in time to raise, so that row of the batch becomes NaN. Also if `positions` or `token_types` is given to an
            embedding that does not use it.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> params = jf.init_embedding(jax.random.key(0), cfg)
        >>> jf.embed(params, jnp.array([[1, 2, 3]]), cfg).shape
        (1, 3, 16)
    """
    keywords = entry.given(mask=mask, positions=positions, key=key, token_types=token_types)
    x, scope = run_embedding(params, tokens, cfg, keywords, None)
    if not parts.any_users_part_asks_for_site(params):
        scope.call.reads.refuse_keywords(keywords)
    return scope.call.poison_faulty_rows(x)


def read_tokens(tokens: Any, name: str = "tokens") -> Array:
    tokens = checks.integers(name, tokens)
    if tokens.ndim == 0:
        raise ValueError(f"{name} must have shape [*batch, length], got a scalar")
    return tokens


def our_embedding(params: Any) -> Any:
    """`params` if it is a built-in embedding, or else the only built-in embedding that it wraps, or None."""
    found = parts.instances_in(params, EmbeddingParams | Signal)
    return found[0] if len(found) == 1 else None


def token_table(params: Any) -> Any:
    """The table to which a head or an encoder is tied."""
    holder = params if hasattr(getattr(params, "tokens", None), "shape") else our_embedding(params)
    if not hasattr(holder, "tokens"):
        raise ValueError(
            f"the head or the encoder is tied to the token table, but the {type(params).__name__} has no `tokens`, "
            f"and does not wrap exactly one EmbeddingParams"
        )
    return holder.tokens


def run_embedding(
    params: Any, inputs: Any, cfg: Config, keywords: Keywords, taps: Taps | None, entries: Entries | None = None
) -> tuple[Array, Scope]:
    """The stack's input, and the scope of its tokens."""
    checks.instance("cfg", cfg, Config)
    inputs = jnp.asarray(inputs)
    scope = _open(params, inputs, cfg, keywords, taps, entries)
    shape, are_ids = scope.call.shape, jnp.issubdtype(inputs.dtype, jnp.integer)
    scope = scope.with_call(embedding=params, tokens=inputs if are_ids and inputs.shape == shape else None)
    if parts.is_users(params) and inputs.shape[: len(shape)] == shape and not isinstance(our_embedding(params), Signal):
        inputs = scope.call.clear(inputs)
    x = run_part(Slot("embedding", params), inputs, scope)
    if not shape or x.shape[:-1] != shape or (parts.is_users(params) and x.shape[-1] != cfg.d_model):
        expected = (*shape, cfg.d_model)
        raise ValueError(f"the {type(params).__name__} in 'embedding' must return {expected}, got {x.shape}")
    scope.call.reads.refuse_settings([cfg], ["embedding_scale"])
    return scope.call.clear(read_input(x, cfg, name="the embedding's output")), scope


def _open(params: Any, inputs: Array, cfg: Config, keywords: Keywords, taps: Taps | None, entries: Any) -> Scope:
    """The scope of the tokens that ids [*batch, length], features [*batch, length, n] or a signal will become."""
    ours, are_ids = our_embedding(params), jnp.issubdtype(inputs.dtype, jnp.integer)
    if parts.is_users(params) and not parts.asks_for_site(params):  # It may take any input.

        def run(hidden: Any, inputs: Array) -> Array:
            return foreign.as_part(static_leaves.show(hidden), "embedding")(inputs)

        unsplit = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (static_leaves.hide(params), inputs))
        shape = jax.eval_shape(run, *unsplit).shape[:-1]
    elif isinstance(ours, Signal) and not (are_ids and parts.is_users(params)):
        shape, given = ours.token_shape(inputs), keywords.get("mask", Mask())
        if given.segments is not None:
            raise ValueError(f"{type(ours).__name__} cannot take packed sequences (mask.segments)")
        if (mask := ours.token_mask(given, shape[-1])) is not given:
            return Scope.open(cfg, shape, keywords | {"mask": mask}, taps).with_call(input_valid=given.valid)
    elif parts.is_users(params):
        shape = inputs.shape if are_ids else inputs.shape[:-1]
    else:
        shape = read_tokens(inputs).shape
    return Scope.open(cfg, shape, keywords, taps, entries)


def _sum_of_rows(params: EmbeddingParams, tokens: Array, site: Site) -> tuple[Array, Array]:
    """E_token + E_pos in at least float32, and where an index lies outside its table."""
    cfg = site.cfg
    dtype = params.tokens.dtype if cfg.dtype is None else cfg.dtype
    if cfg.positions == "learned" and params.positions is None:
        raise ValueError(
            "cfg.positions is 'learned', but params has no table of positions. Make the params with this cfg, "
            "or set positions='none' for a model without them"
        )
    lookups = [("tokens", params.tokens, tokens)]
    if params.positions is not None:
        positions = checks.integers("positions for a learned table", site.given("positions"))
        lookups.append(("positions", params.positions, positions))
    if params.token_types is not None:
        token_types = site.given("token_types")
        types = checks.integers("token_types", jnp.zeros_like(tokens) if token_types is None else token_types)
        lookups.append(("token_types", params.token_types, checks.per_token("token_types", types, tokens.shape)))

    x, wild = jnp.zeros((), at_least_float32(dtype)), jnp.zeros_like(tokens, bool)
    for name, table, ids in lookups:
        rows, outside = _look_up(name, table, layouts.like(ids, tokens), cfg)
        if name == "tokens" and cfg.embedding_scale is not None:
            rows = rows * cfg.embedding_scale
        x, wild = x + rows.astype(x.dtype), wild | outside
    if cfg.positions == "sinusoidal":
        positions = layouts.like(site.given("positions"), tokens)
        x = x + layouts.like(sinusoidal_encoding(positions, cfg.d_model, dtype=x.dtype), x)
    return x, wild


def _look_up(name: str, table: Array, ids: Array, cfg: Config) -> tuple[Array, Array]:
    """The rows, with zeros for an id outside the table, and where those ids are."""
    table = checks.floats(f"the {name} table", table, "rows", "d_model", last=cfg.d_model)
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
    return table_rows(table, ids), (ids < 0) | (ids >= len(table))


@jax.custom_jvp
def table_rows(table: Array, ids: Array) -> Array:
    """Rows in at least float32. Only the gradient, a sum over tokens, needs the whole table that wide."""
    return widened(layouts.rows_of(table, ids))


@table_rows.defjvp
def _table_rows_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return table_rows(*primals), layouts.rows_of(widened(tangents[0]), primals[1])
