"""The model's settings."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks
from jaxformer.rope_scaling import RopeScaling as RopeScaling  # Pickles look for it here.
from jaxformer.rope_scaling import Scaling

BACKENDS = ("auto", "dense", "tiled", "cudnn", "mosaic", "splash")
Backend = str | Callable[..., jax.Array]

_CHOICES = {
    "norm_placement": ("post", "pre", "parallel"),
    "norm": ("layer", "rms"),
    "activation": ("relu", "relu2", "gelu", "gelu_tanh", "silu", "tanh"),
    "positions": ("sinusoidal", "learned", "rope", "alibi", "none"),
    "mixer": ("attention", "latent", "gated_delta", "mamba2", "conv"),
}
# The fields that `layer_pattern` cannot override.
_OF_THE_WHOLE_MODEL = (
    "d_model", "num_layers", "vocab_size", "max_len", "tie_embeddings", "embedding_dropout", "head_activation", "dtype",
    "param_dtype", "scan_layers", "remat", "layer_pattern", "encoder", "embedding_scale", "logit_scale", "logit_cap",
)  # fmt: skip


class Overrides(dict[str, Any]):
    """One entry of a layer pattern: a dict that cannot change, and so can be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a Config cannot be changed: use cfg.replace(layer_pattern=...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return Overrides, (dict(self),)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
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
    rope_scaling: Scaling | None = None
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
    layer_pattern: Sequence[Mapping[str, Any]] | None = None
    attention_scale: float | None = None
    score_cap: float | None = None
    rope_fraction: float = 1.0
    cross_attention: bool = False
    encoder: "Config | None" = None
    num_experts: int | None = None
    active_experts: int | None = None
    embedding_scale: float | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None
    mixer: str = "attention"
    residual_scale: float | None = None

    def __post_init__(self) -> None:
        def settle(check: Callable[[str, Any], Any], *names: str, optional: bool = False) -> None:
            # Plain Python values, so that equal settings hash alike and can be written as JSON.
            for name in names:
                if not (optional and getattr(self, name) is None):
                    object.__setattr__(self, name, check(name, getattr(self, name)))

        def rate(name: str, value: Any) -> float:
            return checks.number(name, value, below=1.0)

        def above_zero(name: str, value: Any) -> float:
            if checks.number(name, value) == 0:
                raise ValueError(f"{name} must be above 0, got {value}")
            return float(value)

        def up_to(most: int) -> Callable[[str, Any], int]:
            return functools.partial(checks.positive_int, most=most)

        settle(up_to(checks.MOST_LAYERS), "num_layers")
        settle(up_to(checks.MOST_WIDTH), "d_model", "num_heads")
        settle(up_to(checks.MOST_WIDTH), "num_kv_heads", "head_dim", optional=True)
        settle(up_to(checks.MOST_UNITS), "d_ff", "vocab_size", optional=True)
        settle(checks.positive_int, "window", "max_len", optional=True)
        settle(checks.flag, "qk_norm", "gated", "use_bias", "causal", "tie_embeddings", "scan_layers", "remat")
        settle(checks.number, "norm_eps")
        settle(above_zero, "attention_scale", "score_cap", "embedding_scale", "logit_scale", "logit_cap", optional=True)
        settle(above_zero, "residual_scale", optional=True)
        settle(above_zero, "rope_fraction")
        settle(checks.flag, "cross_attention")
        settle(up_to(checks.MOST_WIDTH), "num_experts", "active_experts", optional=True)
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
        if not isinstance(self.rope_scaling, Scaling | None):
            raise TypeError(
                f"rope_scaling must be a RopeScaling, LinearScaling, YarnScaling or ProportionalScaling, "
                f"got {self.rope_scaling!r}"
            )
        if self.encoder is not None:
            checks.instance("encoder", self.encoder, Config)
            if self.encoder.encoder is not None or self.encoder.cross_attention:
                raise ValueError("encoder must be a Config with no encoder or cross_attention of its own")
        self._check_sizes()
        if self.layer_pattern is not None:
            object.__setattr__(self, "layer_pattern", self._checked_pattern())

    def _check_sizes(self) -> None:
        if self.head_dim is None and self.d_model % self.num_heads:
            raise ValueError(
                f"d_model={self.d_model} must be a multiple of num_heads={self.num_heads}, or set head_dim"
            )
        checks.positive_int("num_heads · head_dim", self.num_heads * self.head_size, checks.MOST_WIDTH)
        if self.positions == "learned" and self.max_len is not None:
            checks.positive_int("max_len", self.max_len, checks.MOST_UNITS)
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_heads={self.num_heads} must be a multiple of num_kv_heads={self.kv_heads}")
        if self.rope_fraction > 1:
            raise ValueError(f"rope_fraction must lie in (0, 1], got {self.rope_fraction}")
        if self.positions == "rope" and (self.rope_size % 2 or not self.rope_size):
            name = "head_dim" if self.rope_fraction == 1 else "rope_fraction · head_dim"
            raise ValueError(f"RoPE turns pairs of channels, so {name} must be even and above 0; got {self.rope_size}")
        if self.num_experts is not None and not 1 <= (self.active_experts or 0) <= self.num_experts:
            raise ValueError(
                f"active_experts must lie between 1 and num_experts={self.num_experts}, got {self.active_experts}"
            )

    def _checked_pattern(self) -> tuple[Overrides, ...]:
        pattern = self.layer_pattern
        if not isinstance(pattern, tuple | list) or not pattern or not all(isinstance(x, Mapping) for x in pattern):
            raise TypeError(f"layer_pattern must be a tuple of one or more dicts of fields, got {pattern!r}")
        allowed = {field.name for field in dataclasses.fields(self)} - set(_OF_THE_WHOLE_MODEL)
        checked = []
        for overrides in pattern:
            if odd := [name for name in overrides if name not in allowed]:
                raise ValueError(f"layer_pattern cannot set {odd[0]!r}, which is not a setting of one layer")
            if overrides.get("positions") in ("sinusoidal", "learned"):
                raise ValueError("layer_pattern can set positions only to 'rope', 'alibi' or 'none'")
            layer = self.replace(layer_pattern=None, **overrides)
            checked.append(Overrides({name: getattr(layer, name) for name in overrides}))
        return tuple(checked)

    def __repr__(self) -> str:
        """The fields that differ from their defaults."""
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            # NumPy takes None for float64 when it compares dtypes.
            if (value is None) != (field.default is None) or (
                field.default is dataclasses.MISSING or value != field.default
            ):
                shown.append(f"{field.name}={str(value) if isinstance(value, jnp.dtype) else value!r}")
        return f"Config({', '.join(shown)})"

    def for_layer(self, index: int) -> Self:
        """The config of one layer: this one, with its entry of `layer_pattern` applied.

        >>> Config(d_model=8, num_heads=2, layer_pattern=({"window": 4}, {})).for_layer(2)
        Config(d_model=8, num_heads=2, window=4)
        """
        if self.layer_pattern is None:
            return self
        return self.replace(layer_pattern=None, **self.layer_pattern[index % len(self.layer_pattern)])

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Sizes left as `None` follow the new values.

        An encoder has a config of its own, which does not follow. To change both, write
        `cfg.replace(dtype=dtype, encoder=cfg.encoder.replace(dtype=dtype))`. Leaving its dtypes behind gives a warning.
        """
        new = dataclasses.replace(self, **changes)
        if self.encoder is not None and "encoder" not in changes:
            for name in ("dtype", "param_dtype"):
                ours, theirs = _dtype_in_force(new, name), _dtype_in_force(self.encoder, name)
                if name in changes and ours != theirs:
                    warnings.warn(
                        f"the decoder's {name} is now {ours}, but the encoder's is still {theirs}. Add "
                        f"encoder=cfg.encoder.replace({name}=...) to change it too, or encoder=cfg.encoder to keep it",
                        stacklevel=2,
                    )
        return new

    @property
    def ffn_size(self) -> int:
        """`d_ff`, by default 4 · d_model."""
        return self.d_ff or 4 * self.d_model

    @property
    def head_size(self) -> int:
        """`head_dim`, by default d_model / num_heads."""
        return self.head_dim or self.d_model // self.num_heads

    @property
    def rope_size(self) -> int:
        """How many of each head's channels RoPE turns: the first rope_fraction · head_dim."""
        return int(self.head_size * self.rope_fraction)

    @property
    def kv_heads(self) -> int:
        """`num_kv_heads`, by default num_heads."""
        return self.num_kv_heads or self.num_heads


def period(cfg: Config) -> list[Config]:
    """The configs of the first layers, which the others repeat."""
    length = 1 if cfg.layer_pattern is None else len(cfg.layer_pattern)
    return [cfg.for_layer(index) for index in range(min(length, cfg.num_layers))]


def every_kind_of_layer(cfg: Config) -> list[Config]:
    """Those of the encoder too."""
    return period(cfg) + (period(cfg.encoder) if cfg.encoder else [])


def axis_sizes(cfg: Config) -> dict[str, set[int]]:
    """The sizes that `cfg` gives to the axes that parts declare. Layers may differ."""
    layers = every_kind_of_layer(cfg)
    heads = {layer.num_heads * layer.head_size for layer in layers}
    kv_heads = {layer.kv_heads * layer.head_size for layer in layers}
    return {
        "embed": {layer.d_model for layer in layers},
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": {layer.head_size for layer in layers} | heads | kv_heads,  # A norm may span all the heads.
        "ffn": {layer.ffn_size for layer in layers},
    }


def of_one_layer(cfg: Config) -> Config:
    """`cfg` for a function that runs one layer, and so cannot tell which entry of a pattern is meant."""
    checks.instance("cfg", cfg, Config)
    if cfg.layer_pattern is not None and len(set(cfg.layer_pattern)) > 1:
        raise ValueError(
            "cfg.layer_pattern describes a stack, and this call is for one layer: pass cfg.for_layer(index)"
        )
    return cfg.for_layer(0)


def _dtype_in_force(cfg: Config, name: str) -> Any:
    return cfg.param_dtype if getattr(cfg, name) is None else getattr(cfg, name)


def warn_of_unused(cfg: Config, part: Any, slot: str, *names: str) -> None:
    """Warn if any of these settings is given, since they do not act on this part."""
    for name in names:
        if getattr(cfg, name) is not None:
            warnings.warn(
                f"cfg.{name} is not applied to the {type(part).__name__} in {slot!r}. "
                f"Apply it in a part of your own, and set {name}=None",
                stacklevel=2,
            )


def read_input(x: Any, cfg: Config, *axes: str, name: str = "x") -> jax.Array:
    """`x` checked to be [..., *axes, d_model], in the dtype that `cfg` computes in."""
    checks.instance("cfg", cfg, Config)
    x = checks.floats(name, x, *axes, "d_model", last=cfg.d_model)
    return x.astype(x.dtype if cfg.dtype is None else cfg.dtype)
