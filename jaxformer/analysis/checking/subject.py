"""The block, stack or model under test, and copies of its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxformer._core import checks, parts
from jaxformer._core.dtypes import is_float, is_narrow
from jaxformer.decoding.step import decode, decode_stack
from jaxformer.inputs.config import Config, of_one_layer
from jaxformer.layers.quantized import Quantized
from jaxformer.models.block import BlockParams
from jaxformer.models.stack import StackParams, stack
from jaxformer.models.stacked_layers import unstack_layers
from jaxformer.models.transformer import TransformerParams, transformer
from jaxformer.site import slots

NEXT_TO_ZERO = 2e-4  # An array with nothing larger, such as a new LayerScale, hides as much as zeros do.


class _NoHead(struct.PyTreeNode):
    """With this head, `transformer` and `decode` give the hidden states."""

    def __call__(self, h: jax.Array) -> jax.Array:
        return h


class Subject(NamedTuple):
    """A block is held as a stack of one layer. Weights and activations are in at least float32."""

    params: Any
    cfg: Config
    is_block: bool

    @classmethod
    def of(cls, params: Any, cfg: Config) -> Self:
        checks.instance("cfg", cfg, Config)
        is_block = not isinstance(params, StackParams | TransformerParams)
        if is_block:
            if slots.is_mix_up(params, BlockParams):
                raise TypeError(
                    f"params must be a BlockParams, a layer of your own, a StackParams or a TransformerParams; "
                    f"got {type(params).__name__}. To check a part, put it in a block"
                )
            params, cfg = StackParams((params,)), of_one_layer(cfg).replace(num_layers=1, scan_layers=False)
        elif isinstance(params, TransformerParams) and params.head is None:
            params, cfg = params.replace(head=_NoHead()), cfg.replace(logit_scale=None, logit_cap=None)
        return cls(widen(params), _in_float32(cfg), is_block)

    @property
    def is_model(self) -> bool:
        return isinstance(self.params, TransformerParams)

    def looped(self) -> Self:
        """The same layers, each with a path of its own."""
        if not self.cfg.scan_layers:
            return self
        layers = self.params.stack if self.is_model else self.params
        layers = layers.replace(blocks=unstack_layers(layers.blocks))
        params = self.params.replace(stack=layers) if self.is_model else layers
        return self._replace(params=params, cfg=self.cfg.replace(scan_layers=False))

    @property
    def on_whole_sequences(self) -> Callable[..., Any]:
        return transformer if self.is_model else stack

    @property
    def with_a_cache(self) -> Callable[..., Any]:
        return decode if self.is_model else decode_stack

    def perturbed(self) -> Self:
        """With no zeros, and no two weights that cancel. Signs and ranges stay, since a part may count on them."""
        rng = np.random.default_rng(0)

        def perturb(x: np.ndarray) -> np.ndarray:
            noise = rng.random(x.shape, np.float32)
            is_matrix = x.ndim > 1 + self.cfg.scan_layers
            fresh = (2 * noise - 1) * x.shape[-2] ** -0.5 if is_matrix else 0.1 + 0.2 * noise
            is_zero = (x == 0) | (abs(x).max(initial=0) < NEXT_TO_ZERO)
            return np.where(is_zero, fresh, x * (0.8 + 0.15 * noise))

        return self._with_weights(perturb)

    def jittered(self, size: float, seed: int = 0) -> Self:
        """With each weight moved by up to this share of itself."""
        rng = np.random.default_rng(seed)
        return self._with_weights(lambda x: x * rng.uniform(1 - size, 1 + size, x.shape[-1:]).astype(x.dtype))

    def _with_weights(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        def changed(x: Any) -> Any:
            if not is_float(x):
                return x
            new = np.asarray(change(np.asarray(x)), x.dtype)
            return jax.device_put(new, x.sharding if getattr(x, "committed", False) else None)

        # The scales of quantized weights are rightly next to zero.
        return self._replace(params=jax.tree.map(changed, self.params, is_leaf=lambda x: isinstance(x, Quantized)))

    def public_path(self, names: list[str]) -> str:
        """A path in `self.params` as one in the params that `check` was given."""
        return ".".join(names[2:] if self.is_block else names) or "the block itself"

    def part_at(self, path: str) -> str:
        """The public path of the part that ran under `path`, for looped layers.

        One that was made on the spot is not in the params, so its maker is named. So is a user's part that has applied
        one of ours, which is right by itself.
        """
        names = [name.partition("#")[0] for name in path.split(".") if name]
        if self.is_model and names[0] in ("blocks", "final_norm"):
            names.insert(0, "stack")
        node, depth, of_users_part = self.params, 0, None
        for name in names:
            known, children, _ = parts.one_level(node)
            if name not in known:
                break
            node, depth = children[known.index(name)], depth + 1
            of_users_part = depth if parts.is_users(node) else of_users_part
        return self.public_path(names[: of_users_part or depth])


def widen(tree: Any) -> Any:
    """`tree` with its narrow floats in float32. No type stays weak, so that copies of it share its programs."""

    def widened(x: Any) -> Any:
        if is_float(x) and is_narrow(x.dtype):
            return x.astype(jnp.float32)
        return x.astype(x.dtype) if getattr(x, "weak_type", False) else x

    return jax.tree.map(widened, tree)


def _in_float32(cfg: Config) -> Config:
    def changes(settings: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in ("dtype", "param_dtype"):
            if settings.get(name) is not None and is_narrow(settings[name]):
                found[name] = jnp.float32
        if settings.get("backend") in ("cudnn", "splash"):  # They multiply in 16 bits.
            found["backend"] = "auto"
        return found

    pattern = None if cfg.layer_pattern is None else [{**layer, **changes(layer)} for layer in cfg.layer_pattern]
    return cfg.replace(layer_pattern=pattern, encoder=cfg.encoder, **changes(vars(cfg)))
