"""`trace`: capture and replace activations, purely."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxformer import blocks, masks, model
from jaxformer._core import checks
from jaxformer.config import Config, read_input
from jaxformer.embedding import as_array, read_tokens
from jaxformer.layers.relations import for_self_attention
from jaxformer.layers.taps import Tap
from jaxformer.sharding import layouts

NAMES = ("resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid_post")
Edit = Callable[[Array, Array], Array]


class _Probe(Tap):
    def __init__(
        self, capture: tuple[str, ...], edit: Mapping[str, Edit], valid: Array | None, layer: Array, memory: None
    ) -> None:
        super().__init__(layer, memory)
        self.capture, self.edit, self.valid = capture, edit, valid
        self.wants_pattern = "pattern" in (*capture, *edit)

    def __call__(self, name: str, value: Array) -> Array:
        if name in self.edit:
            edited = self.edit[name](value, self.layer)
            if getattr(edited, "shape", None) != value.shape:
                found = getattr(edited, "shape", type(edited).__name__)
                raise ValueError(f"edit[{name!r}] must return an array of its input's shape {value.shape}, got {found}")
            value = layouts.like(jnp.asarray(edited).astype(value.dtype), value)
        value = self.clear_padding(name, value)
        if name in self.capture:
            self.captured[name] = value
        return value

    def clear_padding(self, name: str, value: Array) -> Array:
        if name == "pattern" and self.valid is not None:
            return jnp.where(self.valid[..., None, :, None] & self.valid[..., None, None, :], value, 0)
        return masks.zero_padding(value, self.valid)


def trace(
    fn: Callable[..., Array],
    params: Any,
    x: Any,
    cfg: Config,
    *,
    capture: str | Iterable[str] = (),
    edit: Mapping[str, Edit] | None = None,
    **kwargs: Any,
) -> tuple[Array, dict[str, Array]]:
    """`fn(params, x, cfg, **kwargs)`, and the activations named in `capture`, each [layers, *batch, …].

    Args:
        fn: `block`, `stack`, `encode` or `transformer`.
        capture: any of resid_pre, q, k, v, pattern, z, attn_out, resid_mid, mlp_in, mlp_out and resid_post.
        edit: for any of those names, a function `(value, layer) -> value`. `layer` is an array, so choose a layer with
            `jnp.where(layer == 2, new, value)`. Captures see edits.

    A call with `edit` is compiled anew each time, since its functions may close over anything: put it under `jit`.

    >>> import jaxformer as jf
    >>> cfg = jf.Config(d_model=8, num_heads=2, num_layers=3)
    >>> _, seen = trace(jf.stack, jf.init_stack(jax.random.key(0), cfg), jnp.ones((5, 8)), cfg, capture=["pattern"])
    >>> seen["pattern"].shape
    (3, 2, 5, 5)
    """
    if fn not in (blocks.block, blocks.stack, model.encode, model.transformer):
        raise ValueError(f"fn must be jaxformer's block, stack, encode or transformer; got {fn!r}")
    inspect.signature(fn).bind(params, x, cfg, **kwargs)
    capture, edit = (capture,) if isinstance(capture, str) else tuple(capture), dict(edit or {})
    if unknown := [name for name in (*capture, *edit) if name not in NAMES]:
        raise ValueError(f"no activation is named {', '.join(map(repr, unknown))}; the names are {', '.join(NAMES)}")
    for name, function in edit.items():
        if not callable(function):
            raise TypeError(f"edit[{name!r}] must be a function (value, layer) -> value, got {type(function).__name__}")
    if callable(cfg.backend) and "pattern" in (*capture, *edit):
        raise ValueError("'pattern' runs dense attention, which would replace the function in cfg.backend")
    masks.check_concrete("mask", kwargs.get("mask"))
    checks.positions(kwargs.get("positions"), getattr(kwargs.get("mask"), "valid", None))
    if fn in (model.encode, model.transformer):
        model.check_tokens(params, x, kwargs.get("mask"), kwargs.get("positions"), kwargs.get("token_types"))
    if edit:
        return jax.jit(functools.partial(_run, fn, capture, edit=edit))(params, as_array(x), cfg, kwargs)
    return _run_compiled(fn, capture, params, as_array(x), cfg, kwargs)


def _run(
    fn: Any, capture: tuple[str, ...], params: Any, x: Any, cfg: Config, kwargs: dict[str, Any], edit: Any = None
) -> tuple[Array, dict[str, Array]]:
    on_tokens = fn in (model.encode, model.transformer)
    x = read_tokens(x) if on_tokens else read_input(x, cfg, "length")
    valid = masks.read(kwargs.get("mask"), x.shape if on_tokens else x.shape[:-1]).valid
    make_tap = functools.partial(_Probe, capture, edit or {}, valid)
    if on_tokens:
        return model.run_model(params, x, cfg, **kwargs, logits=fn is model.transformer, make_tap=make_tap)
    info = for_self_attention(x, cfg, kwargs.get("mask"), kwargs.get("bias"), kwargs.get("positions"))
    if fn is blocks.stack:
        y, _, captured = blocks.run_stack(params, x, cfg, info, kwargs.get("key"), make_tap)
        return y, captured

    def one_block(params: blocks.BlockParams, x: Array) -> tuple[Array, dict[str, Array]]:
        tap = make_tap(jnp.int32(0), None)
        y = blocks.run_block(params, x, cfg, info, kwargs.get("key"), tap)
        return y, {name: value[None] for name, value in tap.captured.items()}

    return (jax.checkpoint(one_block) if cfg.remat else one_block)(params, masks.zero_padding(x, valid))


_run_compiled = jax.jit(_run, static_argnums=(0, 1))
