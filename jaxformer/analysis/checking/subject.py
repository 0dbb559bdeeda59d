"""The block, stack or model under test, in one form that can be run, decoded and traced."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxformer._core import checks
from jaxformer._core.dtypes import is_narrow
from jaxformer.analysis.checking.modes import Call, Sample
from jaxformer.analysis.tracing import trace
from jaxformer.decoding.context import cache_context
from jaxformer.decoding.init_cache import init_cache
from jaxformer.decoding.step import decode, decode_stack
from jaxformer.inputs.config import Config, of_one_layer
from jaxformer.inputs.entry import Keywords
from jaxformer.inputs.taps import EVERY_PART
from jaxformer.models.block import BlockParams
from jaxformer.models.stack import StackParams, stack
from jaxformer.models.stacked_layers import unstack_layers
from jaxformer.models.transformer import TransformerParams, transformer
from jaxformer.site import slots
from jaxformer.site.cache import Cache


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

    def run(self, x: Any, keywords: Keywords) -> jax.Array:
        return (transformer if self.is_model else stack)(self.params, x, self.cfg, **keywords)

    def run_each(self, sample: Sample, calls: list[Call], *, is_decoded: bool, is_traced: bool) -> Iterator[Any]:
        """Each call's output, or if traced what `EVERY_PART` captures. Decoded calls share one cache."""

        def run(fn: Any, x: Any, *args: Any, **keywords: Any) -> tuple[Any, Any]:
            if not is_traced:
                return fn(self.params, x, self.cfg, *args, **keywords), None
            result, captured = trace(fn, self.params, x, self.cfg, *args, capture=EVERY_PART, **keywords)
            return result, captured[EVERY_PART]

        cache = self._empty_cache(sample, calls[0]) if is_decoded else None
        for call in calls:
            x, keywords = sample.inputs(call)
            if cache is None:
                out, notes = run(transformer if self.is_model else stack, x, **keywords)
            else:
                keywords = {name: keywords[name] for name in keywords.keys() - {"context", "context_mask"}}
                (out, cache), notes = run(decode if self.is_model else decode_stack, x, cache, **keywords)
            yield jax.device_get(notes if is_traced else out)

    def _empty_cache(self, sample: Sample, call: Call) -> Cache:
        x, keywords = sample.inputs(Call(call.sequences, call.tokens[:, :1]))
        cond = keywords.get("cond")
        cache = init_cache(self.cfg, len(x), sample.length, params=self.params, cond=cond)
        if "context" not in keywords:
            return cache
        context, mask = keywords["context"], keywords["context_mask"]
        return cache_context(self.params, context, self.cfg, cache, mask=mask, cond=cond)

    def public_path(self, names: list[str]) -> str:
        """A path in `self.params` as one in the params that `check` was given."""
        return ".".join(names[2:] if self.is_block else names) or "the block itself"


def widen(tree: Any) -> Any:
    """`tree` with its narrow floats in float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if hasattr(x, "dtype") and is_narrow(x.dtype) else x, tree)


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
