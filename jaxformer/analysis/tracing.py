"""`trace`: capture and replace activations, purely."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.inputs.entry import TRACEABLE, requesting
from jaxformer.inputs.taps import Edit, Taps


def trace(
    fn: Callable[..., Any],
    params: Any,
    x: Any,
    cfg: Config,
    *args: Any,
    capture: str | Iterable[str] = (),
    edit: Mapping[str, Edit] | None = None,
    **kwargs: Any,
) -> tuple[Any, dict[str, Any]]:
    """Run a model, and capture or edit its activations.

    This calls `fn(params, x, cfg, *args, **kwargs)`. It is a pure function, so it works under `jit`, `vmap` and `grad`.

    These are the names of a standard block's activations, in the order in which they are computed:

    - The layer's input is `"resid_pre"`.
    - Attention has `"q"`, `"k"`, `"v"`, `"scores"`, `"pattern"`, `"z"`, `"result"` and `"attn_out"`.
    - The residual stream after attention is `"resid_mid"`.
    - The feed-forward network has `"mlp_in"`, `"mlp_pre"`, `"mlp_post"` and `"mlp_out"`.
    - The layer's output is `"resid_post"`.

    Experts, cross-attention and other mixers have further names, and a part of your own adds names with `site.tap`.
    See "Tracing" in the manual for every name and its shape. If a layer computes an activation several times, `"q#1"`
    names the first time and `"q#2"` the second.

    A call with `edit` is compiled again every time, because the edit functions may close over any value. To compile it
    once, put the call inside your own `jax.jit`.

    Args:
        fn: The function to run. It is one of `block`, `stack`, `encode`, `transformer`, `encode_source`, `decode`,
            `decode_stack`, `training.model_loss` and `generate`. `generate` takes edits, but no captures.
        params: The parameters for `fn`.
        x: The input for `fn`, such as token ids `[*batch, length]`.
        cfg: The model's `Config`.
        *args: Further positional arguments for `fn`, such as the cache for `decode`.
        capture: The name of the activation to return, or a list of names.
        edit: A dict from names to functions `(value, layer) -> new_value`. `value` is one layer's activation, and the
            model goes on with `new_value`, which must have the same shape. `layer` is the layer's index as an array,
            so choose a layer with `jnp.where(layer == 2, new, value)`, not with `if`.
        **kwargs: Keyword arguments for `fn`, such as `mask`.

    Returns:
        A pair of what `fn` returns and a dict from each name in `capture` to its activation, `[layers, *batch, ...]`.
        An activation that is also edited is captured after the edit. Layers that lack the name hold zeros.

    Raises:
        ValueError: If `fn` cannot be traced, the model has no activation with a given name, an edit changes a shape, or
            a captured activation has different shapes in different layers.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> params = jf.init_block(jax.random.key(0), cfg)
        >>> x = jnp.ones((2, 8, 16))
        >>> y, captured = jf.trace(jf.block, params, x, cfg, capture="pattern")
        >>> captured["pattern"].shape  # Layers, batch, heads, queries, keys
        (1, 2, 2, 8, 8)
    """
    if fn not in TRACEABLE:
        raise ValueError(
            f"fn must be one of jaxformer's {', '.join(known.__name__ for known in TRACEABLE)}; got {fn!r}"
        )
    for name, function in (edit or {}).items():
        if not callable(function):
            raise TypeError(f"edit[{name!r}] must be a function (value, layer) -> value, got {type(function).__name__}")
    taps = Taps((capture,) if isinstance(capture, str) else tuple(capture), dict(edit or {}))
    with requesting(taps):
        result = fn(params, x, cfg, *args, **kwargs)
    return result, taps.captured
