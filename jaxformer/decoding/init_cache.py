"""Making a cache: by the config, or by a dry run that shows what each part keeps."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxformer._core import checks, parts, static_leaves
from jaxformer._core.dtypes import at_least_float32
from jaxformer.decoding import step
from jaxformer.decoding.cache import Cache, layer_groups, merged
from jaxformer.inputs.config import Config, period
from jaxformer.inputs.entry import Keywords, checked
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.lora import LoRA
from jaxformer.models.block import BlockParams
from jaxformer.models.stack import StackParams, init_stack
from jaxformer.models.stacked_layers import read_layers, unstack_layers
from jaxformer.models.transformer import TransformerParams
from jaxformer.site.entries import ROLLING, SHARES, Stores, is_state


def init_cache(
    cfg: Config,
    batch_shape: int | Sequence[int],
    max_len: int,
    *,
    dtype: DTypeLike | None = None,
    rolling: bool = False,
    params: TransformerParams | StackParams | None = None,
    cond: Any = None,
) -> Cache:
    """Make an empty KV cache for `decode` or `decode_stack`.

    Args:
        cfg: The model's config.
        batch_shape: The batch axes of the inputs, as a tuple or one integer.
        max_len: The most tokens that each row can take, up to 2²⁶. It limits only the layers that store every token,
            and not recurrent or rolling layers.
        dtype: The dtype of the keys and values. The default is `cfg.dtype`, or `cfg.param_dtype` if that is `None`.
            Recurrent state is kept in at least float32.
        rolling: Whether a layer with a sliding window stores only the tokens in its window. If every attention layer
            rolls, each gets room for a whole window, and a row can go on past `max_len`. A layer that uses ALiBi or
            shares its keys never rolls.
        params: The model, or its stack. Pass it if a part of your own keeps state, or attends with other sizes than
            the config's. A dry run on one token then finds what each part stores. Only the shapes of the parameters
            are read. Without `params`, the cache fits the blocks that `init_block` makes from `cfg`.
        cond: The conditioning input for that dry run, if a part reads `site.cond`. Give it as for a call on one token.

    Returns:
        A `Cache` of zeros, in which every row has length 0.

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
    dtype = checks.float_dtype("dtype", next(x for x in (dtype, cfg.dtype, cfg.param_dtype) if x is not None))
    max_len, rolling = checks.positive_int("max_len", max_len, checks.MOST_TOKENS), checks.flag("rolling", rolling)
    if params is None and any(layer.mixer != "attention" for layer in period(cfg)):
        params = jax.eval_shape(lambda: init_stack(jax.random.key(0), cfg))
    if params is not None:
        groups, outside = _dry_run(params, cfg, batch, dtype, checked(cond=cond))
    elif cond is None:
        groups, outside = _by_config(cfg, batch, dtype), None
    else:
        raise ValueError("init_cache got cond= without params=. It reads cond only to run params on one token")
    with_keys = [(layers, stores) for layers, stores in groups if "k" in stores]
    if rolling and not _has_alibi(cfg) and all(_window(cfg, *group) for group in with_keys):
        max_len = checks.MOST_TOKENS
    return _empty(cfg, batch, max_len, dtype, rolling, groups, outside)


def smallest_cache(params: Any, cfg: Config, batch: tuple[int, ...], max_len: int, dtype: Any, keywords: Any) -> Cache:
    """An empty cache that can take `max_len` tokens in each row. Only a window that is shorter than that rolls."""
    max_len = checks.positive_int("max_len", max_len, checks.MOST_TOKENS)
    # A user's function as the back end would need a rolling cache's keys put in order at every step.
    rolling = not any(callable(layer.backend) for layer in period(cfg))
    return _empty(cfg, batch, max_len, dtype, rolling, *_dry_run(params, cfg, batch, dtype, keywords))


# The layers that share one dict of stores, and the shapes that one of those layers needs for one token.
Group = tuple[list[int], Stores]


def _by_config(cfg: Config, batch: tuple[int, ...], dtype: Any) -> list[Group]:
    kinds = [jax.ShapeDtypeStruct((*batch, layer.kv_heads, 1, layer.head_size), dtype) for layer in period(cfg)]
    by_layer = [dict.fromkeys("kv", kinds[index % len(kinds)]) for index in range(cfg.num_layers)]
    return [(layers, merged([by_layer[index] for index in layers])) for layers in layer_groups(None, cfg)]


def _dry_run(
    params: Any, cfg: Config, batch: tuple[int, ...], dtype: Any, keywords: Keywords
) -> tuple[list[Group], Any]:
    """What each group of layers keeps, and what the parts outside the layers keep. Nothing is computed."""
    if not isinstance(params, TransformerParams | StackParams):
        raise TypeError(f"params must be a TransformerParams or a StackParams, got {type(params).__name__}")
    shapes = jax.eval_shape(lambda params: params, static_leaves.hide(params))
    stack = shapes.stack if isinstance(shapes, TransformerParams) else shapes
    read_layers(stack.blocks, cfg)
    looped = stack.replace(blocks=unstack_layers(stack.blocks)) if cfg.scan_layers else stack
    if "context" not in keywords and (width := _context_width(looped, cfg)):
        keywords = keywords | {"context": jax.ShapeDtypeStruct((*batch, 1, width), dtype)}

    def one_token(params: Any, keywords: Keywords) -> Cache:
        params = static_leaves.show(params)
        positions = jnp.zeros((*batch, 1), at_least_float32(dtype)) if _has_alibi(cfg) else None
        cache = Cache(({},) * cfg.num_layers, jnp.zeros(batch, jnp.int32), positions, positions)
        if isinstance(params, StackParams):
            inputs = jnp.zeros((*batch, 1, cfg.d_model), dtype)
        else:
            inputs = jnp.zeros((*batch, 1), jnp.int32)
        return step.dry_run(params, inputs, cfg.replace(scan_layers=False, remat=False), cache, keywords)

    try:
        found = jax.eval_shape(
            one_token, static_leaves.hide(looped if stack is shapes else shapes.replace(stack=looped)), keywords
        )
    except Exception as error:
        error.add_note(
            "This happened in a dry run on one token, which finds the shapes of the cache. If a part reads site.cond, "
            "pass cond= to init_cache. If the params or cfg have cross-attention, the dry run uses a dummy context, "
            "whose width comes from the cross-attention or the encoder."
        )
        raise
    groups = layer_groups(stack.blocks, cfg)
    return [(layers, merged([found.layers[index] for index in layers])) for layers in groups], found.outside


def _context_width(stack: StackParams, cfg: Config) -> int | None:
    """That of the context that these layers attend to, if they do."""
    slots = [block.cross_attention for block in parts.instances_in(stack, BlockParams)]
    for attention in parts.instances_in(slots, AttentionParams):
        if isinstance(attention.key, LoRA):
            return attention.key.down.shape[-2]
        if not parts.is_users(attention.key):
            return jax.eval_shape(lambda key: key.kernel, attention.key).shape[-2]
    if any(slot is not None for slot in slots) or cfg.cross_attention or cfg.encoder:
        return (cfg.encoder or cfg).d_model
    return None


def _has_alibi(cfg: Config) -> bool:
    return any(layer.positions == "alibi" for layer in period(cfg))


def _window(cfg: Config, layers: list[int], stores: Stores) -> int | None:
    """How many tokens these layers look back over, or None if they must keep them all."""
    kinds = period(cfg)
    configs = {kinds[index % len(kinds)] for index in layers}
    if SHARES in stores or any(layer.window is None or layer.positions == "alibi" for layer in configs):
        return None
    return max(layer.window or 0 for layer in configs)


def _empty(
    cfg: Config, batch: tuple[int, ...], max_len: int, dtype: Any, rolling: bool, groups: list[Group], outside: Any
) -> Cache:
    def zeros(name: str, x: Any, layer_axis: tuple[int, ...], slots: int) -> Array:
        shape = x.shape[len(batch) :]
        if not is_state(name):
            shape = (shape[0], slots, shape[2])
        is_key_or_value = name.partition("#")[0] in ("k", "v")
        return jnp.zeros((*batch, *layer_axis, *shape), dtype if is_key_or_value else x.dtype)

    def for_group(layers: list[int], shapes: Stores) -> Stores:
        window = _window(cfg, layers, shapes) if rolling and "k" in shapes else None
        slots, layer_axis = min(window or max_len, max_len), (len(layers),) if cfg.scan_layers else ()
        stores: Stores = {ROLLING: None} if slots < max_len else {}
        for name in shapes.keys() - {SHARES}:
            stores[name] = jax.tree.map(lambda x, name=name: zeros(name, x, layer_axis, slots), shapes[name])
        return dict(sorted(stores.items()))

    def for_alibi() -> Array | None:
        return jnp.zeros((*batch, max_len), at_least_float32(dtype)) if _has_alibi(cfg) else None

    stores = tuple(for_group(*group) for group in groups)
    return Cache(
        layers=stores[0] if cfg.scan_layers and len(stores) == 1 else stores,
        length=jnp.zeros(batch, jnp.int32),
        positions=for_alibi(),
        remainders=for_alibi(),
        outside=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outside),
    )
