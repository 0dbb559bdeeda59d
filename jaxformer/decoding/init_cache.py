"""`init_cache`: a dry run on one token shows what each part keeps."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks, parts, static_leaves
from jaxformer.decoding import step
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.lora import LoRA
from jaxformer.models.block import BlockParams
from jaxformer.models.stack import StackParams, init_stack
from jaxformer.models.stacked_layers import read_layers, unstack_layers
from jaxformer.models.transformer import TransformerParams
from jaxformer.site import cache as caches
from jaxformer.site.cache import Cache


def init_cache(
    cfg: Config,
    batch_shape: int | Sequence[int],
    max_len: int,
    *,
    dtype: DTypeLike | None = None,
    rolling: bool = False,
    params: TransformerParams | StackParams | None = None,
    cond: Any = None,
    keep_tokens: bool = False,
) -> Cache:
    """Make an empty KV cache for `decode` or `decode_stack`.

    Args:
        cfg: The model's config.
        batch_shape: The batch axes of the inputs, as a tuple or one integer.
        max_len: The most tokens that each row can take, up to 2²⁶. It limits only the layers that store every token,
            and not recurrent or rolling layers.
        dtype: The dtype of the keys and values. The default is `cfg.dtype`. If that is `None`, the cache starts in
            `cfg.param_dtype`, and widens at the first call whose activations are wider. Recurrent state is kept in at
            least float32, and the keys of `site.map_queries` in their own dtypes.
        rolling: Whether a layer with a sliding window stores only the tokens in its window. If every attention layer
            rolls, each gets room for a whole window, and a row can go on past `max_len`. A layer that shares its keys
            never rolls.
        params: The model, or its stack. Pass it if a part of your own keeps state, or attends with other sizes than
            the config's. A dry run on one token then finds what each part stores. Only the shapes of the parameters
            are read. Without `params`, the cache fits the blocks that `init_block` makes from `cfg`.
        cond: The conditioning input for that dry run, if a part reads `site.cond`. Give it as for a call on one token.
        keep_tokens: Whether to keep the ids of each row's first `max_len` tokens too. `generate` needs them to continue
            with a `repetition_penalty` or an n-gram ban.

    Returns:
        An empty `Cache`, in which every row has length 0.

    Raises:
        ValueError: If `max_len` is out of range, or `cond` is given without `params`.

    Examples:
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, vocab_size=10, causal=True)
        >>> cache = jf.init_cache(cfg, (1,), max_len=8)
        >>> cache.layers[0]["k"].shape
        (1, 2, 8, 8)
    """
    checks.instance("cfg", cfg, Config)
    batch = tuple(batch_shape) if isinstance(batch_shape, Sequence) else (batch_shape,)
    is_chosen = dtype is not None
    dtype = checks.float_dtype("dtype", next(x for x in (dtype, cfg.dtype, cfg.param_dtype) if x is not None))
    max_len, rolling = checks.positive_int("max_len", max_len, checks.MOST_TOKENS), checks.flag("rolling", rolling)
    if params is not None:
        groups, outside = groups_for(params, cfg, batch, dtype, checked(cond=cond))
    elif cond is None:
        groups, outside = _groups_for_init_stack(cfg.replace(backend="auto"), batch, dtype), None
    else:
        raise ValueError("init_cache got cond= without params=. It reads cond only to run params on one token")
    # A choice needs a note only if it looks like the default, and activations can be wider than it.
    looks_unchosen = cfg.dtype is None and dtype == cfg.param_dtype
    rounds = is_chosen and looks_unchosen and dtype != jnp.result_type(float)
    room = caches.MOST_LENGTH if rolling and caches.can_roll_for_ever(cfg, groups) else max_len
    cache = caches.empty(cfg, batch, room, dtype, groups, outside, rolling=rolling, rounds=rounds)
    return caches.with_ids(cache, max_len) if checks.flag("keep_tokens", keep_tokens) else cache


def smallest_cache(params: Any, cfg: Config, batch: tuple[int, ...], max_len: int, dtype: Any, keywords: Any) -> Cache:
    """An empty cache that can take `max_len` tokens in each row."""
    max_len = checks.positive_int("max_len", max_len, checks.MOST_TOKENS)
    # A user's function as the back end would need a rolling cache's keys put in order at every step.
    rolling = not any(callable(layer.backend) for layer in period(cfg))
    groups, outside = groups_for(params, cfg, batch, dtype, keywords)
    return caches.empty(cfg, batch, max_len, dtype, groups, outside, rolling=rolling, may_grow=True)


def groups_for(params: Any, cfg: Config, batch: tuple[int, ...], dtype: Any, keywords: Keywords) -> tuple[Any, Any]:
    """What each group of layers keeps, and what the parts outside the layers keep."""
    if not isinstance(params, TransformerParams | StackParams):
        raise TypeError(f"params must be a TransformerParams or a StackParams, got {type(params).__name__}")
    shapes = jax.eval_shape(lambda params: params, static_leaves.hide(params))
    stack = shapes.stack if isinstance(shapes, TransformerParams) else shapes
    kinds = read_layers(stack.blocks, cfg).groups
    looped = stack.replace(blocks=unstack_layers(stack.blocks)) if cfg.scan_layers else stack
    found = _dry_run(looped if stack is shapes else shapes.replace(stack=looped), cfg, batch, dtype, keywords)
    return [(layers, caches.merged([found.layers[index] for index in layers])) for layers in kinds], found.outside


@functools.lru_cache(maxsize=256)
def _groups_for_init_stack(cfg: Config, batch: tuple[int, ...], dtype: Any) -> list[caches.Group]:
    """Only the first layers are run, since the others repeat them."""

    def shapes(cfg: Config) -> StackParams:
        return jax.eval_shape(lambda: init_stack(jax.random.key(0), cfg))

    first = cfg.replace(num_layers=len(period(cfg)), scan_layers=False)
    found, layers = _dry_run(shapes(first), first, batch, dtype, {}).layers, list(range(cfg.num_layers))
    if not cfg.scan_layers:
        kinds = [[layer] for layer in layers]
    elif all(layer.mixer == "attention" for layer in period(cfg)):  # One group then fits any kinds of block.
        kinds = [layers]
    else:
        kinds = read_layers(shapes(cfg).blocks, cfg).groups
    return [(kind, caches.merged([found[layer % len(found)] for layer in kind])) for kind in kinds]


def _dry_run(params: Any, cfg: Config, batch: tuple[int, ...], dtype: Any, keywords: Keywords) -> Cache:
    """The shapes that looped layers store for one token. Nothing is computed."""
    if "context" not in keywords and (width := _context_width(params, cfg)):
        keywords = keywords | {"context": jax.ShapeDtypeStruct((*batch, 1, width), dtype)}

    def one_token(params: Any, keywords: Keywords) -> Cache:
        if isinstance(params, StackParams):
            inputs = jnp.zeros((*batch, 1, cfg.d_model), dtype)
        else:
            inputs = jnp.zeros((*batch, 1), jnp.int32)
        looped, cache = cfg.replace(scan_layers=False, remat=False), caches.for_dry_run(cfg, batch, dtype)
        return step.dry_run(static_leaves.show(params), inputs, looped, cache, keywords)

    try:
        return jax.eval_shape(one_token, static_leaves.hide(params), keywords)
    except Exception as error:
        error.add_note(
            "This happened in a dry run on one token, which finds the shapes of the cache. If a part reads site.cond, "
            "pass cond= to init_cache. If the params or cfg have cross-attention, the dry run uses a dummy context, "
            "whose width comes from the cross-attention or the encoder."
        )
        raise


def _context_width(params: Any, cfg: Config) -> int | None:
    """That of the context that these layers attend to, if they do."""
    slots = [block.cross_attention for block in parts.instances_in(params, BlockParams)]
    for attention in parts.instances_in(slots, AttentionParams):
        if isinstance(attention.key, LoRA):
            return attention.key.down.shape[-2]
        if not parts.is_users(attention.key):
            return jax.eval_shape(lambda key: key.kernel, attention.key).shape[-2]
    if any(slot is not None for slot in slots) or cfg.cross_attention or cfg.encoder:
        return (cfg.encoder or cfg).d_model
    return None
