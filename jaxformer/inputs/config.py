"""The model's settings."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer._core import checks
from jaxformer.inputs.positions import checked_axes
from jaxformer.inputs.rope_scaling import Scaling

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
    "rope_axes",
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
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Config:
    """The settings of a model.

    Only `d_model` and `num_heads` are required. With the other fields at their defaults, a `Config` describes the block
    of Vaswani et al. (2017), without dropout. Give every field by keyword.

    A `Config` is frozen and hashable, and `replace` returns a changed copy. It is also a static pytree, so you can pass
    it through `jax.jit` and `jax.vmap` without `static_argnums`.

    Some fields only decide which weights the `init_…` functions create. They are marked "Initialisation only" below.
    After that, a model uses the weights that it is given, so changing such a field does not add or remove a part.
    Without `params=`, `init_cache` makes room for the blocks that these fields would give.

    A setting of attention that no layer reads, such as `window` with recurrent mixers only, is refused when the model
    runs.

    Attributes:
        d_model: The width of the residual stream. At most 2²⁰.
        num_heads: The number of query heads. It must divide `d_model`, unless `head_dim` is set.
        num_layers: The number of blocks in a stack. The default is 1, and the limit is 10,000.
        d_ff: The number of hidden units in the FFN, or in each expert. The default, `None`, means `4 * d_model`. At
            most 2²⁶.
        num_kv_heads: The number of key and value heads, for grouped-query attention. It must divide `num_heads`. The
            default, `None`, means `num_heads`. Use 1 for multi-query attention.
        head_dim: The number of channels in each head. The default, `None`, means `d_model // num_heads`. The product
            `num_heads * head_dim` is at most 2²⁰.
        norm_placement: Where the norms go: `"post"` (the default), `"pre"` or `"parallel"`. `block` gives the formulas.
            With `"pre"` and `"parallel"`, `init_stack` adds a final norm.
        norm: `"layer"` for LayerNorm (the default), or `"rms"` for RMSNorm.
        norm_eps: The ε of the norms. The default is `1e-5`.
        qk_norm: Whether attention gets norms for each head's queries and keys. They are applied before RoPE. The
            default is `False`. Initialisation only.
        activation: The FFN's activation: `"relu"` (the default), `"relu2"` (squared ReLU), `"gelu"` (exact),
            `"gelu_tanh"` (the tanh approximation), `"silu"` or `"tanh"`.
        gated: Whether the FFN gets a gate. With `activation="silu"` this is SwiGLU. The default is `False`.
            Initialisation only.
        use_bias: Whether the projections of attention and the FFN, LayerNorms and the head get biases. The default is
            `True`. Initialisation only.
        positions: The position encoding: `"sinusoidal"` (the default), `"learned"`, `"rope"`, `"alibi"` or `"none"`.
            `embed` adds the first two. RoPE and ALiBi act inside attention.
        rope_base: The base of RoPE's frequencies, often called theta. The default is 10,000.
        rope_scaling: How to extend RoPE to a longer context: a `RopeScaling` (Llama 3), `LinearScaling`, `YarnScaling`
            or `ProportionalScaling`. The default is `None`.
        rope_fraction: The fraction of each head's channels that RoPE rotates, counted from the first channel. It must
            give an even number of channels. The default is 1.
        rope_axes: For RoPE over several axes, as in images, video and point clouds: the number of consecutive channels
            that each axis rotates, such as `(16, 24, 24)`. They are even, and add up to the channels that RoPE rotates.
            `positions=` is then `[*batch, length, axes]`, and only RoPE and `site.positions` read it. Without
            `positions=`, every axis counts tokens. The default, `None`, means one axis.
        causal: Whether a query is kept from seeing later keys. The default, `None`, acts as `False` and compares equal
            to it. But `transformer` and `unembed` give logits over a vocabulary only if you state `True` or `False`,
            because a model that sees later tokens can read the next token instead of predicting it.
        window: The size of the sliding window. A query sees only keys that are fewer than `window` tokens away, on both
            sides unless `causal` is set. Padding does not count. The default, `None`, means no window.
        dropout: The dropout rate on the embeddings and on each sublayer's output. The default is 0. Every kind of
            dropout runs only in a call that is given a `key`.
        attention_dropout: The dropout rate on the attention weights. The default is 0.
        ffn_dropout: The dropout rate on the FFN's hidden units. The default is 0. `Experts` do not support it.
        embedding_dropout: A separate dropout rate for the embeddings. The default, `None`, means `dropout`.
        vocab_size: The number of rows in the token table, which a whole model needs. The default is `None`, and the
            limit is 2²⁶.
        max_len: The number of rows in a learned position table, which `positions="learned"` needs. It does not limit
            the length with other position encodings. The default is `None`, and a learned table's limit is 2²⁶.
        tie_embeddings: Whether the head gets no kernel, so that it computes the logits from the token table. The
            default is `False`. Initialisation only.
        embedding_scale: A factor on the token embeddings, before positions are added. The default, `None`, means no
            scaling. `EmbeddingParams` applies it, also when a part of your own applies the `EmbeddingParams`.
        logit_scale: A factor on the logits over the vocabulary. The default, `None`, means no scaling. `HeadParams`
            applies it, also when a part of your own applies the `HeadParams`.
        logit_cap: A soft cap on those logits, `cap * tanh(logit / cap)`. `HeadParams` applies it after `logit_scale`.
            The default, `None`, means no cap.
        head_activation: The activation in a `HeadParams` that has a `transform`, as RoBERTa's does. The default,
            `None`, means `activation`.
        attention_scale: The factor on the products of queries and keys. The default, `None`, means `1 / √head_dim`.
        score_cap: A soft cap on the attention scores, `cap * tanh(score / cap)`. The default, `None`, means no cap.
        residual_scale: A factor on each sublayer's output, before it is added to the residual stream. The default,
            `None`, means no scaling.
        mixer: The part that mixes tokens, in a block's `attention` slot: `"attention"` (the default), `"latent"` for
            `LatentAttention`, `"gated_delta"` for `GatedDelta`, `"mamba2"` for `Mamba2` or `"conv"` for `ShortConv`.
            Initialisation only.
        num_experts: The number of experts. If it is set, a mixture of experts (MoE) takes the place of the FFN. The
            default is `None`, and the limit is 2²⁰. Initialisation only.
        active_experts: The number of experts that each token is routed to, from 1 to `num_experts`. It is required with
            `num_experts`. The default is `None`.
        cross_attention: Whether each block gets a third sublayer, which attends to `context`. The default is `False`.
            Initialisation only.
        encoder: The `Config` of an encoder. If it is set, the model is an encoder-decoder, and the other fields
            describe the decoder. The decoder's blocks then get cross-attention. The default is `None`.
        dtype: The dtype of the activations. The default, `None`, means the dtype of the input, or of the embedding for
            tokens. Use `jnp.bfloat16` for mixed precision.
        param_dtype: The dtype of new parameters. The default is float32.
        scan_layers: Whether the layers are stacked along a leading axis and run by `lax.scan`, so that compile time
            does not grow with depth. The default is `False`. See `stack_layers`.
        remat: Whether each layer is recomputed in the backward pass to save memory (gradient checkpointing). The
            default is `False`.
        layer_pattern: Settings that differ between layers, as a tuple of dicts that override fields. The tuple repeats
            over the layers, so `({"window": 128}, {})` alternates local and global attention. It cannot override the
            fields that describe the whole model, such as `d_model`, `vocab_size` and `dtype`. It can set `positions`
            only to `"rope"`, `"alibi"` or `"none"`. The default is `None`. See `for_layer`.
        backend: The attention kernel: `"auto"` (the default), `"dense"`, `"tiled"`, `"cudnn"`, `"mosaic"`, `"splash"`,
            or a function of your own as described in `attention`. See "Speed and hardware" in the manual.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a field is outside its range, or two fields do not fit together.

    Examples:
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=64, num_heads=4)
        >>> cfg.replace(norm_placement="pre", norm="rms")
        Config(d_model=64, num_heads=4, norm_placement='pre', norm='rms')

        A size that is left as `None` follows the other fields:

        >>> cfg.ffn_size, cfg.replace(d_model=128).ffn_size
        (256, 512)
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
    causal: bool | None = None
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
    rope_axes: Sequence[int] | None = None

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
        settle(checks.flag, "qk_norm", "gated", "use_bias", "tie_embeddings", "scan_layers", "remat")
        settle(checks.flag, "causal", optional=True)
        settle(checks.number, "norm_eps")
        settle(above_zero, "attention_scale", "score_cap", "embedding_scale", "logit_scale", "logit_cap", optional=True)
        settle(above_zero, "residual_scale", optional=True)
        settle(above_zero, "rope_fraction")
        settle(checked_axes, "rope_axes", optional=True)
        settle(checks.flag, "cross_attention")
        settle(up_to(checks.MOST_WIDTH), "num_experts", "active_experts", optional=True)
        settle(lambda name, value: checks.number(name, value, least=1.0), "rope_base")
        settle(rate, "dropout", "attention_dropout", "ffn_dropout")
        settle(rate, "embedding_dropout", optional=True)
        settle(checks.float_dtype, "param_dtype")
        settle(checks.float_dtype, "dtype", optional=True)
        if callable(self.mixer):
            raise ValueError(
                f"mixer must be the name of a built-in mixer, got {self.mixer!r}. "
                f"To use a mixer of your own, put it in a block's attention slot with modify"
            )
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
            raise ValueError(
                f"RoPE rotates pairs of channels, so {name} must be even and above 0; got {self.rope_size}"
            )
        rotates_heads = self.positions == "rope" and self.mixer == "attention"  # Latent attention has its own width.
        if rotates_heads and self.rope_axes and sum(self.rope_axes) != self.rope_size:
            raise ValueError(
                f"rope_axes must add up to the {self.rope_size} channels that RoPE rotates in each head, got "
                f"{self.rope_axes}. To leave the last channels unrotated, set rope_fraction"
            )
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
                raise ValueError(f"layer_pattern cannot set {odd[0]!r}, which is not a per-layer field of Config")
            if overrides.get("positions") in ("sinusoidal", "learned"):
                raise ValueError("layer_pattern can set positions only to 'rope', 'alibi' or 'none'")
            layer = self.replace(layer_pattern=None, **overrides)
            checked.append(Overrides({name: getattr(layer, name) for name in overrides}))
        return tuple(checked)

    def _compared(self) -> tuple[Any, ...]:
        """Stating `causal=False` does not make another model. Configs that were stored without stating it say False."""
        return bool(self.causal), _fields_but_causal(self)

    def __eq__(self, other: object) -> bool:
        return self._compared() == other._compared() if isinstance(other, Config) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._compared())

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
        """Return the settings of one layer, with its entry of `layer_pattern` applied.

        Use it with functions that create or run a single layer, such as `init_block` and `block`.

        Args:
            index: The layer's index, counted from 0.

        Returns:
            A `Config` with no `layer_pattern`. If this config has none, it is returned as it is.

        Examples:
            >>> import jaxformer as jf
            >>> cfg = jf.Config(d_model=16, num_heads=2, layer_pattern=({"window": 4}, {}))
            >>> [cfg.for_layer(index).window for index in range(4)]
            [4, None, 4, None]
        """
        if self.layer_pattern is None:
            return self
        return self.replace(layer_pattern=None, **self.layer_pattern[index % len(self.layer_pattern)])

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Sizes that are `None`, such as `d_ff`, stay `None`, so they follow the new values.

        The changes do not reach `encoder`, which is a separate `Config`. To change both halves of an encoder-decoder,
        write `cfg.replace(dtype=dtype, encoder=cfg.encoder.replace(dtype=dtype))`. You get a warning if you change only
        the decoder's `dtype` or `param_dtype`, and it then differs from the encoder's.

        Args:
            **changes: The new values, by field name.

        Returns:
            A new `Config`, which is checked like any other.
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
        """The number of hidden units in the FFN: `d_ff`, or `4 * d_model` if that is `None`."""
        return self.d_ff or 4 * self.d_model

    @property
    def head_size(self) -> int:
        """The number of channels in each head: `head_dim`, or `d_model // num_heads` if that is `None`."""
        return self.head_dim or self.d_model // self.num_heads

    @property
    def rope_size(self) -> int:
        """The number of channels that RoPE rotates in each head: `int(head_size * rope_fraction)`."""
        return int(self.head_size * self.rope_fraction)

    @property
    def kv_heads(self) -> int:
        """The number of key and value heads: `num_kv_heads`, or `num_heads` if that is `None`."""
        return self.num_kv_heads or self.num_heads


_fields_but_causal = operator.attrgetter(
    *(field.name for field in dataclasses.fields(Config) if field.name != "causal")
)


def period(cfg: Config) -> list[Config]:
    """The configs of the first layers, which the others repeat."""
    length = 1 if cfg.layer_pattern is None else len(cfg.layer_pattern)
    return [cfg.for_layer(index) for index in range(min(length, cfg.num_layers))]


def every_kind_of_layer(cfg: Config) -> list[Config]:
    """The configs in `period(cfg)`, followed by those of the encoder if there is one."""
    return period(cfg) + (period(cfg.encoder) if cfg.encoder else [])


def axis_sizes(cfg: Config) -> dict[str | None, set[int]]:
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
            "this function is for one layer, but cfg.layer_pattern gives the layers different settings. "
            "Pass cfg.for_layer(index)"
        )
    return cfg.for_layer(0)


def _dtype_in_force(cfg: Config, name: str) -> Any:
    return cfg.param_dtype if getattr(cfg, name) is None else getattr(cfg, name)


def read_input(x: Any, cfg: Config, *axes: str, name: str = "x") -> jax.Array:
    """`x` checked to be [..., *axes, d_model], in the dtype that `cfg` computes in."""
    checks.instance("cfg", cfg, Config)
    x = checks.floats(name, x, *axes, "d_model", last=cfg.d_model)
    return x.astype(x.dtype if cfg.dtype is None else cfg.dtype)
