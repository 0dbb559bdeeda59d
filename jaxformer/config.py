"""The model's settings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks

BACKENDS = ("auto", "dense", "tiled", "cudnn", "splash")
Backend = str | Callable[..., jax.Array]

_CHOICES = {
    "norm_placement": ("post", "pre"),
    "norm": ("layer", "rms"),
    "activation": ("relu", "gelu", "gelu_tanh", "silu", "tanh"),
    "positions": ("sinusoidal", "learned", "rope", "alibi", "none"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's stretch of RoPE to a longer context.

    A channel that turns fewer than `low_turns` times in `original_len` tokens is slowed by `factor`. One that turns
    more than `high_turns` times is kept, and those between are blended.
    """

    factor: float
    original_len: int
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, least=1.0)
        checks.positive_int("original_len", self.original_len)
        checks.number("low_turns", self.low_turns, below=checks.number("high_turns", self.high_turns))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Every setting of a model. With only `d_model` and `num_heads` it is the block of Vaswani et al. (2017).

    Frozen, hashable and a static pytree, so it passes through `jit` and `vmap` with no `static_argnums`.
    docs/api.md describes each field.

    >>> Config(d_model=64, num_heads=4).replace(d_model=128).ffn_size
    512
    """

    d_model: int
    num_heads: int
    num_layers: int = 1
    d_ff: int | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
    norm_placement: str = "post"
    norm: str = "layer"
    norm_eps: float = 1e-5
    qk_norm: bool = False
    activation: str = "relu"
    gated: bool = False
    use_bias: bool = True
    positions: str = "sinusoidal"
    rope_base: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    causal: bool = False
    window: int | None = None
    dropout: float = 0.0
    attention_dropout: float = 0.0
    ffn_dropout: float = 0.0
    embedding_dropout: float | None = None
    vocab_size: int | None = None
    max_len: int | None = None
    tie_embeddings: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scan_layers: bool = False
    remat: bool = False
    backend: Backend = "auto"
    head_activation: str | None = None

    def __post_init__(self) -> None:
        def settle(check: Callable[[str, Any], Any], *names: str, optional: bool = False) -> None:
            # Plain Python values, so that equal settings hash alike and can be written as JSON.
            for name in names:
                if not (optional and getattr(self, name) is None):
                    object.__setattr__(self, name, check(name, getattr(self, name)))

        def rate(name: str, value: Any) -> float:
            return checks.number(name, value, below=1.0)

        def up_to(most: int) -> Callable[[str, Any], int]:
            return functools.partial(checks.positive_int, most=most)

        settle(up_to(checks.MOST_LAYERS), "num_layers")
        settle(up_to(checks.MOST_WIDTH), "d_model", "num_heads")
        settle(up_to(checks.MOST_WIDTH), "num_kv_heads", "head_dim", optional=True)
        settle(up_to(checks.MOST_UNITS), "d_ff", "vocab_size", optional=True)
        settle(checks.positive_int, "window", "max_len", optional=True)
        settle(checks.flag, "qk_norm", "gated", "use_bias", "causal", "tie_embeddings", "scan_layers", "remat")
        settle(checks.number, "norm_eps")
        settle(lambda name, value: checks.number(name, value, least=1.0), "rope_base")
        settle(rate, "dropout", "attention_dropout", "ffn_dropout")
        settle(rate, "embedding_dropout", optional=True)
        settle(checks.float_dtype, "param_dtype")
        settle(checks.float_dtype, "dtype", optional=True)
        for name, choices in _CHOICES.items():
            checks.one_of(name, getattr(self, name), choices)
        if self.head_activation is not None:
            checks.one_of("head_activation", self.head_activation, _CHOICES["activation"])
        if not callable(self.backend):
            checks.one_of("backend", self.backend, BACKENDS)
        if self.rope_scaling is not None:
            checks.instance("rope_scaling", self.rope_scaling, RopeScaling)

        if self.head_dim is None and self.d_model % self.num_heads:
            raise ValueError(
                f"d_model={self.d_model} must be a multiple of num_heads={self.num_heads}, or set head_dim"
            )
        checks.positive_int("num_heads · head_dim", self.num_heads * self.head_size, checks.MOST_WIDTH)
        if self.positions == "learned" and self.max_len is not None:
            checks.positive_int("max_len", self.max_len, checks.MOST_UNITS)
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_heads={self.num_heads} must be a multiple of num_kv_heads={self.kv_heads}")
        if self.positions == "rope" and self.head_size % 2:
            raise ValueError(f"RoPE turns pairs of channels, so head_dim must be even; got {self.head_size}")

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Sizes left as `None` follow the new values."""
        return dataclasses.replace(self, **changes)

    @property
    def ffn_size(self) -> int:
        """`d_ff`, by default 4 · d_model."""
        return self.d_ff or 4 * self.d_model

    @property
    def head_size(self) -> int:
        """`head_dim`, by default d_model / num_heads."""
        return self.head_dim or self.d_model // self.num_heads

    @property
    def kv_heads(self) -> int:
        """`num_kv_heads`, by default num_heads."""
        return self.num_kv_heads or self.num_heads


def read_input(x: Any, cfg: Config, *axes: str, name: str = "x") -> jax.Array:
    """`x` checked to be [..., *axes, d_model], in the dtype that `cfg` computes in."""
    checks.instance("cfg", cfg, Config)
    x = checks.floats(name, x, *axes, "d_model", last=cfg.d_model)
    return x.astype(x.dtype if cfg.dtype is None else cfg.dtype)
