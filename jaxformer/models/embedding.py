"""From token ids to the stack's input: X = E_token + E_pos."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, checks, layouts, parts
from jaxformer._core.dtypes import at_least_float32, widened
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config, read_input, warn_of_unused
from jaxformer.inputs.entry import Keywords, checked, warn_if_lost
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.positions import sinusoidal_encoding
from jaxformer.inputs.taps import Taps
from jaxformer.layers.linear import normal
from jaxformer.layers.norms import Norm
from jaxformer.models.images_and_audio import Frames, Patches, is_by_frames, mask_by_tokens
from jaxformer.site.dropout import embedding_dropout
from jaxformer.site.entries import Entries
from jaxformer.site.record import Record
from jaxformer.site.site import Site, run_alone
from jaxformer.site.slots import Slot


@parts.part
class EmbeddingParams(struct.PyTreeNode):
    """The parameters of the embedding layer, which maps token ids to vectors.

    `init_embedding` makes them, and `embed` applies them.

    Attributes:
        tokens: The token table, `[vocab_size, d_model]`. It is `None` in an encoder that shares its decoder's table.
        positions: The table of learned positions, `[max_len, d_model]`, or `None`.
        token_types: The table of token types, as in BERT, `[types, d_model]`, or `None`.
        norm: A `Norm` that is applied to the sum of the embeddings, as in BERT, or `None`.
    """

    tokens: Any = parts.array("vocab", "embed")
    positions: Array | None = parts.array("positions", "embed", default=None)
    token_types: Array | None = parts.array("types", "embed", default=None)
    norm: Norm | None = parts.slot(Norm, "embed", default=None)

    def _run(self, tokens: Array, *, site: Site) -> Array:
        record = site._record.replace(has_tokens=jnp.shape(tokens) == site._record.shape)
        x, is_outside = _sum_of_rows(self, read_tokens(tokens), record)
        dtype = self.tokens.dtype if site.cfg.dtype is None else site.cfg.dtype
        x = embedding_dropout(site.apply(self.norm, x).astype(dtype), site.cfg, record.dropout_key)
        return record.clear(poison(x, record.clear(is_outside).any(axis=-1)))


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
    deviation = min(0.02, 2 / cfg.d_model) if cfg.tie_embeddings else 1.0
    unscaled = deviation if cfg.tie_embeddings else deviation / (cfg.embedding_scale or 1)
    params = EmbeddingParams(normal(tokens, (cfg.vocab_size, cfg.d_model), unscaled, cfg.param_dtype))
    if cfg.positions != "learned":
        return params
    if cfg.max_len is None:
        raise ValueError("positions='learned' needs cfg.max_len, got None")
    return params.replace(positions=normal(positions, (cfg.max_len, cfg.d_model), deviation, cfg.param_dtype))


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
    keywords = checked(mask=mask, positions=positions, key=key, token_types=token_types)
    check_ids(params, tokens, keywords)
    if positions is not None and not (embedding_reads_positions(params, cfg) or parts.any_asks_for_site(params)):
        raise ValueError(f"embed does not read positions= when cfg.positions is {cfg.positions!r}")
    warn_if_lost("embed", tokens, keywords, reads="positions" if embedding_reads_positions(params, cfg) else "nothing")
    return callables.jit_for(_embed, params)(params, as_array(tokens), cfg, keywords)


def _embed(params: Any, tokens: Any, cfg: Config, keywords: Keywords) -> Array:
    return run_embedding(params, tokens, cfg, keywords, None)[0]


def as_array(tokens: Any) -> Any:
    """Lists as one array, which `jit` would otherwise take as a pytree of scalars."""
    return jnp.asarray(tokens) if isinstance(tokens, list | tuple) else tokens


def embedding_reads_positions(params: Any, cfg: Config) -> bool:
    if parts.is_plain(params) and not parts.is_users(params):
        params = our_embedding(params)
    return isinstance(params, EmbeddingParams) and (params.positions is not None or cfg.positions == "sinusoidal")


def check_ids(params: EmbeddingParams | Any, tokens: Any, keywords: Keywords) -> None:
    """Raise for any index outside its table that can be seen before tracing."""
    if parts.is_users(params) or isinstance(params, Patches | Frames):
        return
    if parts.is_plain(params):  # A built-in wrapper, such as PerLayerEmbedding.
        check_ids(params.inner, tokens, keywords)  # type: ignore[union-attr]
        return
    checks.instance("params", params, EmbeddingParams)
    if params.tokens is None:
        raise ValueError("this encoder shares its decoder's token table: call encode_source with the whole model")
    mask, positions, token_types = keywords.get("mask", Mask()), keywords.get("positions"), keywords.get("token_types")
    checks.indices("tokens", tokens, len(params.tokens), mask.valid, "token")
    if params.token_types is not None:
        checks.indices("token_types", token_types, len(params.token_types), mask.valid, "token type")
    if params.positions is not None:
        shape = jnp.shape(as_array(tokens))
        if positions is None and shape and isinstance(shape[-1], int) and shape[-1] > len(params.positions):
            with jax.ensure_compile_time_eval():
                positions = masks.count_positions(masks.read(mask, shape), shape)
        checks.indices("positions", positions, len(params.positions), mask.valid, "learned position")


def read_tokens(tokens: Any, name: str = "tokens") -> Array:
    tokens = checks.integers(name, tokens)
    if tokens.ndim == 0:
        raise ValueError(f"{name} must have shape [*batch, length], got a scalar")
    return tokens


def our_embedding(params: Any) -> Any:
    """`params` if it is a built-in embedding, or else the only built-in embedding that it wraps, or None."""
    found = parts.instances_in(params, EmbeddingParams | Patches | Frames)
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
) -> tuple[Array, Record]:
    """The stack's input, and the record of its tokens."""
    checks.instance("cfg", cfg, Config)
    inputs = jnp.asarray(inputs)
    if parts.is_users(params):
        return _users_embedding(params, inputs, cfg, keywords, taps, entries)
    if isinstance(params, Patches | Frames):
        warn_of_unused(cfg, params, "embedding", "embedding_scale")
        record = _record_of_signal(params, inputs, cfg, keywords, taps)
    else:
        record = Record.open(cfg, read_tokens(inputs).shape, keywords, taps, entries)
    return run_alone(Slot("embedding", params), inputs, record), _after_embedding(record, params, inputs)


def _after_embedding(record: Record, params: Any, inputs: Array) -> Record:
    """With what a head may need: the table that it is tied to, and the ids by which it finds a text's end."""
    are_ids = inputs.shape == record.shape and jnp.issubdtype(inputs.dtype, jnp.integer)
    return record.replace(embedding=params, token_ids=inputs if are_ids else None)


def _users_embedding(
    params: Any, inputs: Array, cfg: Config, keywords: Keywords, taps: Taps | None, entries: Entries | None
) -> tuple[Array, Record]:
    """Run a user's embedding on ids [*batch, length], features [*batch, length, n], or what a wrapped embedding takes.

    An embedding that does not ask for a site may take any input.
    """
    has_site, are_ids = parts.asks_for_site(params), jnp.issubdtype(inputs.dtype, jnp.integer)
    wrapped = our_embedding(params) if has_site else None
    if not has_site:
        warn_of_unused(cfg, params, "embedding", "embedding_scale")
    if "token_types" in keywords and not isinstance(wrapped, EmbeddingParams):
        raise ValueError("token_types was given, but an embedding of your own cannot read it: pass it in cond=")

    if isinstance(wrapped, Patches | Frames) and not are_ids:
        record = _record_of_signal(wrapped, inputs, cfg, keywords, taps)
    else:
        shape = inputs.shape if are_ids else inputs.shape[:-1]
        if not has_site:
            shape = jax.eval_shape(lambda params, inputs: params(inputs), params, inputs).shape[:-1]
        record = Record.open(cfg, shape, keywords, taps, entries)
        if inputs.shape[: len(shape)] == shape:
            inputs = record.clear(inputs)
    x, expected = run_alone(Slot("embedding", params), inputs, record), (*record.shape, cfg.d_model)
    if not record.shape or x.shape != expected:
        raise ValueError(f"the {type(params).__name__} in 'embedding' must return {expected}, got {x.shape}")
    return record.clear(read_input(x, cfg, name="the embedding's output")), _after_embedding(record, params, inputs)


def _record_of_signal(params: Patches | Frames, x: Array, cfg: Config, keywords: Keywords, taps: Any) -> Record:
    mask = keywords.get("mask", Mask())
    if "token_types" in keywords or mask.segments is not None:
        raise ValueError(f"{type(params).__name__} reads neither token_types nor mask.segments")
    _warn_if_without_positions(params, cfg)
    shape = params.read(x)[1]
    if not (isinstance(params, Frames) and is_by_frames(mask, shape[-1])):
        return Record.open(cfg, shape, keywords, taps)
    record = Record.open(cfg, shape, keywords | {"mask": mask_by_tokens(mask, shape[-1])}, taps)
    return record.replace(real_frames=mask.valid)


def _warn_if_without_positions(params: Patches | Frames, cfg: Config) -> None:
    table = params.grid if isinstance(params, Patches) else params.positions
    if table is None and cfg.positions in ("sinusoidal", "learned"):
        warnings.warn(
            f"cfg.positions is {cfg.positions!r}, but {type(params).__name__} adds only its own table of positions, "
            f"and this one has none. Give it a table, as init_patches does, or init_frames with cfg.max_len. "
            f"Or set positions to 'rope', 'alibi' or 'none'",
            stacklevel=2,
        )


def _sum_of_rows(params: EmbeddingParams, tokens: Array, record: Record) -> tuple[Array, Array]:
    """E_token + E_pos in at least float32, and where an index lies outside its table."""
    cfg, positions, token_types = record.cfg, record.positions, record.token_types
    dtype = params.tokens.dtype if cfg.dtype is None else cfg.dtype
    if cfg.positions == "learned" and params.positions is None:
        raise ValueError(
            "cfg.positions is 'learned', but params has no table of positions. Make the params with this cfg, "
            "or set positions='none' for a model without them"
        )
    lookups = [("tokens", params.tokens, tokens)]
    if params.positions is not None:
        lookups.append(("positions", params.positions, checks.integers("positions for a learned table", positions)))
    if params.token_types is not None:
        types = checks.integers("token_types", jnp.zeros_like(tokens) if token_types is None else token_types)
        lookups.append(("token_types", params.token_types, checks.per_token("token_types", types, tokens.shape)))
    elif token_types is not None:
        raise ValueError("token_types was given, but params has no table of token types")

    x, wild = jnp.zeros((), at_least_float32(dtype)), jnp.zeros_like(tokens, bool)
    for name, table, ids in lookups:
        rows, outside = _look_up(name, table, layouts.like(ids, tokens), cfg)
        if name == "tokens" and cfg.embedding_scale is not None:
            rows = rows * cfg.embedding_scale
        x, wild = x + rows.astype(x.dtype), wild | outside
    if cfg.positions == "sinusoidal":
        x = x + layouts.like(sinusoidal_encoding(layouts.like(positions, tokens), cfg.d_model, dtype=x.dtype), x)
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


def poison(x: Array, rows: Array) -> Array:
    """x [*batch, length, features] with NaN in the batch rows that were given a bad value."""
    good = layouts.like(~rows[..., None, None], x).astype(x.dtype)
    return x * (good / good)  # A NaN constant would trip debug_nans on good input.
