"""muP for the width (Yang et al., 2022), and CompleteP for the depth (Dey et al., 2025), from two models' shapes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxformer._core import checks, parts
from jaxformer._core.axes import Axes, axes_of, is_looped, map_with_axes, path_names
from jaxformer._core.dtypes import is_float, widened
from jaxformer._core.roles import role_of
from jaxformer.inputs.config import Config, period
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.latent_attention import LatentAttention
from jaxformer.layers.linear import Linear
from jaxformer.models.embedding import tied_deviation
from jaxformer.models.gemma4 import SharingAttention
from jaxformer.models.heads import HeadParams
from jaxformer.models.stacked_layers import unstack_layers
from jaxformer.models.transformer import TransformerParams
from jaxformer.training.optimizers import gets_muon


class _Factors(NamedTuple):
    """For one array."""

    start: float = 1.0
    rate: float = 1.0


def mup(
    params: TransformerParams,
    cfg: Config,
    base: TransformerParams,
    *,
    optimizer: str = "adam",
    base_cfg: Config | None = None,
) -> tuple[TransformerParams, Config, optax.GradientTransformation]:
    """Rescale a freshly initialised model, so that the learning rate that is best for a small one is best for it too.

    This is muP for the width, and CompleteP for the depth. Let m be the ratio of `d_model` to that of `base`, and L the
    ratio of the depths. The rules follow `roles`. At the size of `base`, nothing changes.

    | What | Rule |
    |---|---|
    | A matrix | Adam's rate ÷ the growth of its inputs. Muon's rate stays. |
    | A matrix whose outputs grow less than its inputs, such as a router | Also its variance × the ratio of the two |
    | The head's kernel, and tied embeddings | The variance that they have in `base`, and logits ÷ m |
    | Other embeddings, and vectors | Unchanged |
    | Residual branches | ÷ L |
    | Attention scores | ÷ the growth of `head_dim`, in place of its square root |

    A matrix of your own must be `[d_in, d_out]`, unless it is in a layer from `equinox.nn`. It must start with a
    variance in proportion to `1 / d_in`, as those of `init_linear` do. A layer of your own must apply
    `cfg.residual_scale`. `study.coordinate_check` tests the result.

    Weights do not show how they divide into heads. A stated `cfg.head_dim` is taken to be that of `base` too, unless
    you give `base_cfg`. If `head_dim` is `None`, and the model could have grown either more heads or wider heads, you
    must give `base_cfg`.

    Args:
        params: The large model's starting parameters, as from `init_transformer`.
        cfg: The large model's settings, with the same `logit_scale`, `residual_scale` and `attention_scale` as the
            small model's. The result has them rescaled.
        base: The parameters of the small model that you tuned, or their shapes. It must have the same parts as
            `params`, and be scanned if `params` is.
        optimizer: `"adam"` for Adam or AdamW, or `"muon"` for `training.muon` with its default scaling.
        base_cfg: The small model's settings, from which only the width of its heads is read.

    Returns:
        The `params` and the `cfg` to train, and an Optax transformation that scales each array's step. Put it after the
        optimizer, as in `optax.chain(optax.adam(rate), scale)`. It then scales AdamW's weight decay with the rate.

    Raises:
        ValueError: If `base` lacks an array that `params` has, or the width of its heads is needed and is not known.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> from jaxformer import training
        >>> small = jf.Config(d_model=16, num_heads=2, head_dim=8, vocab_size=10, causal=True)
        >>> base = jax.eval_shape(jf.init_transformer, jax.random.key(0), small)
        >>> cfg = small.replace(d_model=64, num_heads=8, num_layers=2)
        >>> params, cfg, scale = training.mup(jf.init_transformer(jax.random.key(0), cfg), cfg, base)
        >>> cfg.logit_scale, cfg.residual_scale
        (0.25, 0.5)
    """
    checks.instance("params", params, TransformerParams)
    checks.instance("cfg", cfg, Config)
    checks.instance("base", base, TransformerParams)
    checks.one_of("optimizer", optimizer, ("adam", "muon"))
    if base_cfg is not None:
        checks.instance("base_cfg", base_cfg, Config)
    small = {tuple(path_names(path)): x for path, x in jax.tree.leaves_with_path(base)}
    heads = parts.instances_in(params.head, HeadParams)
    has_logit_scale, is_tied = bool(heads), any(head.kernel is None for head in heads)
    transposed = {id(x) for x in _weights_of_equinox(params)}
    by_path: dict[tuple[str, ...], _Factors] = {}

    def started(path: Any, x: Any, axes: Axes) -> Any:
        if not is_float(x):
            return x
        names = tuple(path_names(path))
        shapes, role = (x.shape, _counterpart(names, x, small, base).shape), role_of(path, x, axes)
        if has_logit_scale and role == "head" and axes.meanings == ("embed", "vocab"):
            factors = _Factors(start=math.sqrt(shapes[0][0] / shapes[1][0]))
        elif is_tied and axes.meanings in (("vocab", "embed"), ("positions", "embed")) and "embedding" in names:
            factors = _Factors(start=tied_deviation(shapes[1][-1]) / tied_deviation(shapes[0][-1]))
        elif role == "vector" or (role == "embedding" and not _is_a_linear_map(axes)) or x.ndim < 2:
            factors = _Factors()
        else:
            sizes = _inputs_and_outputs(names, shapes, axes, is_transposed=id(x) in transposed)
            factors = _of_matrix(*sizes, is_muon=optimizer == "muon" and gets_muon(path, x, axes))
        by_path[names] = factors
        return _times(x, factors.start)

    def scaled(updates: Any, _: Any = None) -> Any:
        def of_array(path: Any, update: Any) -> Any:
            if is_float(update) and tuple(path_names(path)) not in by_path:
                raise ValueError(f"mup's scale is for params that have no {'.'.join(path_names(path))}")
            return _times(update, by_path[tuple(path_names(path))].rate) if is_float(update) else update

        return jax.tree.map_with_path(of_array, updates)

    new_params, new_cfg = map_with_axes(started, params), _rescaled_layers(params, cfg, base, base_cfg)
    if has_logit_scale:
        new_cfg = new_cfg.replace(logit_scale=_setting(cfg.logit_scale, 1.0, _width(base) / cfg.d_model))
    return new_params, new_cfg, optax.stateless(scaled)


def _counterpart(names: tuple[str, ...], x: Any, small: dict[tuple[str, ...], Any], base: Any) -> Any:
    """The same array in `base`. A deeper model's layers repeat those of `base`."""
    found, blocks = list(names), (base.encoder or base).stack.blocks if names[0] == "encoder" else base.stack.blocks
    if "blocks" in names and is_looped(blocks) and names[layer := names.index("blocks") + 1].isdecimal():
        found[layer] = str(int(names[layer]) % len(blocks))
    if getattr(small.get(tuple(found)), "ndim", None) != x.ndim:
        raise ValueError(
            f"base has no array like {'.'.join(names)}. Build both models with the same code and the same scan_layers, "
            f"at two sizes. The depth of base must hold a whole layer_pattern"
        )
    return small[tuple(found)]


def _is_a_linear_map(axes: Axes) -> bool:
    """Whether an array in the embedding sums over its last axis but one, where a table is looked up along it."""
    return axes.role is None and axes.meanings is not None and axes.meanings[-2] in ("in", "embed", "channels")


def _weights_of_equinox(params: Any) -> list[Any]:
    """Those of its own layers, which have their outputs first."""

    def is_layer(node: Any) -> bool:
        return type(node).__module__.startswith("equinox.nn")

    return jax.tree.leaves([node for node in jax.tree.leaves(params, is_leaf=is_layer) if is_layer(node)])


def _inputs_and_outputs(names: tuple[str, ...], shapes: Any, axes: Axes, *, is_transposed: bool) -> list[Any]:
    """For each of the two shapes, how many inputs and outputs one of its matrices has."""
    meanings = tuple(name for name in axes.meanings or () if name != "experts")
    own = [shape[len(shape) - len(meanings) if meanings else axes.leading :] for shape in shapes]
    if is_transposed:
        return [(math.prod(shape[1:]), shape[0]) for shape in own]
    if meanings[:1] == ("embed",):
        return [(shape[0], math.prod(shape[1:])) for shape in own]
    if meanings[-1:] == ("embed",):
        return [(math.prod(shape[:-1]), shape[-1]) for shape in own]
    if own[0][:-2] != own[1][:-2] and axes.role is None:
        raise ValueError(
            f"mup cannot tell which axes of {'.'.join(names)} are its inputs. Declare its 'embed' axis with field, or "
            f"role='matrix' if its last two axes are the inputs and the outputs"
        )
    return [shape[-2:] for shape in own]


def _of_matrix(shape: tuple[int, ...], small: tuple[int, ...], *, is_muon: bool) -> _Factors:
    """The matrix and its steps keep their spectral norms in proportion to √(d_out / d_in) (Yang et al., 2023)."""
    (d_in, d_out), (small_in, small_out) = shape, small
    start = math.sqrt(min(1.0, (d_out / small_out) / (d_in / small_in)))
    if is_muon:  # Optax gives a step the spectral norm max(1, √(d_out / d_in)).
        return _Factors(start, math.sqrt(min(1.0, d_out / d_in) / min(1.0, small_out / small_in)))
    return _Factors(start, small_in / d_in)


def _times(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    x = jnp.asarray(x)
    return (widened(x) * factor).astype(x.dtype)


def _setting(value: float | None, default: float, factor: float) -> float | None:
    return value if factor == 1 else (default if value is None else value) * factor


def _width(params: Any) -> int:
    own = params.replace(encoder=None)
    for x, axes in zip(jax.tree.leaves(own), axes_of(own), strict=True):
        if is_float(x) and axes.meanings and "embed" in axes.meanings:
            return x.shape[axes.leading + axes.meanings.index("embed")]
    raise ValueError("mup cannot tell the d_model of base. Declare an axis of a part as 'embed', with field")


def _layers(params: Any) -> Any:
    blocks = params.stack.blocks
    return blocks if is_looped(blocks) else unstack_layers(blocks)


def _rescaled_layers(params: Any, cfg: Config, base: Any, base_cfg: Config | None) -> Config:
    """`cfg` with the scales of the residual branches and of the scores, also in its pattern and its encoder."""
    layers, kinds = _layers(params), period(cfg)
    depth_ratio, width_ratio = len(layers) / len(_layers(base)), cfg.d_model / _width(base)
    for index, layer in enumerate(_layers(base) if base_cfg is None else ()):
        _check_head_dim(layer, cfg.for_layer(index))
    changes = [
        {
            "residual_scale": _setting(kind.residual_scale, 1.0, 1 / depth_ratio),
            "attention_scale": _attention_scale(
                layers[index :: len(kinds)], kind, width_ratio, base_cfg and base_cfg.for_layer(index)
            ),
        }
        for index, kind in enumerate(kinds)
    ]
    if params.encoder is not None and cfg.encoder is not None:
        cfg = cfg.replace(
            encoder=_rescaled_layers(params.encoder, cfg.encoder, base.encoder, base_cfg and base_cfg.encoder)
        )
    if cfg.layer_pattern is None:
        return cfg.replace(**changes[0])
    if all(getattr(kind, name) == new[name] for kind, new in zip(kinds, changes, strict=True) for name in new):
        return cfg
    return cfg.replace(layer_pattern=[{**old, **new} for old, new in zip(cfg.layer_pattern, changes, strict=False)])


def _check_head_dim(small_layer: Any, cfg: Config) -> None:
    for attention in parts.instances_in(small_layer, AttentionParams):
        if cfg.head_dim and isinstance(attention.key, Linear) and attention.key.kernel.shape[-1] % cfg.head_dim:
            raise ValueError(
                f"base cannot have heads of width {cfg.head_dim}. Give base_cfg=, or set cfg.head_dim=None"
            )


def _growth_of_heads(cfg: Config, width_ratio: float) -> float:
    """That of their width, where the base's config is not at hand."""
    if cfg.head_dim is not None or width_ratio == 1:
        return 1.0
    small_width = round(cfg.d_model / width_ratio)
    if small_width % cfg.num_heads or not small_width % cfg.head_size:
        raise ValueError(
            f"mup cannot tell from base whether there are now more heads or wider heads. Give base_cfg=, the small "
            f"model's Config. Or, if the heads of both have one width, state cfg.head_dim={cfg.head_size}"
        )
    return width_ratio


def _attention_scale(layers: Any, cfg: Config, width_ratio: float, base_cfg: Config | None) -> float | None:
    latent = parts.instances_in(layers, LatentAttention)
    if not (latent or parts.instances_in(layers, AttentionParams | SharingAttention) or parts.users_parts(layers)):
        return cfg.attention_scale
    growth = _growth_of_heads(cfg, width_ratio) if base_cfg is None else cfg.head_size / base_cfg.head_size
    if growth == 1:
        return cfg.attention_scale
    width = cfg.head_size
    if latent:
        width = sum(x.kernel.shape[-1] for x in (latent[0].query, latent[0].rotary_query)) // cfg.num_heads
    return _setting(cfg.attention_scale, (width / growth) ** -0.5, 1 / growth)
