"""Flax Linen modules over jaxformer's functions."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import flax.linen as nn
from jax import Array

from jaxformer._core import checks
from jaxformer.inputs.config import Config
from jaxformer.interop.nested import check_sizes, from_dict, has_dropout, to_dict
from jaxformer.models.block import BlockParams, block, init_block
from jaxformer.models.stack import StackParams, init_stack, stack
from jaxformer.models.transformer import TransformerParams, encode_source, init_transformer, transformer

__all__ = ["Block", "Stack", "Transformer"]


class _Module(nn.Module):
    cfg: Config
    deterministic: bool | None = None

    _kind: ClassVar[type]
    _init: ClassVar[Callable[..., Any]]
    _apply: ClassVar[Callable[..., Array]]

    def __call__(self, x: Any, *, deterministic: bool | None = None, **kwargs: Any) -> Array:
        """Apply `block`, `stack` or `transformer` with the module's weights.

        Args:
            x: The input, `[*batch, length, d_model]`. A `Transformer` takes token ids, `[*batch, length]`.
            deterministic: True switches dropout off. False switches it on, and then needs a `"dropout"` RNG. If the
                config has dropout, give this either here or in the constructor, but not in both.
            **kwargs: Keyword arguments of that function, such as `mask`, `positions` or `context`, but not `key`.

        Returns:
            An array with the shape of `x`. A `Transformer` returns logits.

        Raises:
            ValueError: If the weights are missing, or do not have the sizes that the config gives them.
        """
        return self._run(type(self)._apply, x, deterministic, kwargs)

    @nn.compact
    def _run(self, fn: Callable[..., Array], x: Any, deterministic: bool | None, kwargs: Any) -> Array:
        if self.is_initializing() and not self.variables.get("params"):
            for name, part in to_dict(type(self)._init(self.make_rng("params"), self.cfg)).items():
                self.put_variable("params", name, part)
        if not self.variables.get("params"):
            raise ValueError(f"{type(self).__name__} found no params: call apply with the variables from init")
        key = None
        if has_dropout(self.cfg) and not nn.merge_param("deterministic", self.deterministic, deterministic):
            key = self.make_rng("dropout")
        params = self.to_params(self.variables)
        check_sizes(params, self.cfg)
        return fn(params, x, self.cfg, key=key, **kwargs)

    @classmethod
    def to_params(cls, variables: Mapping[str, Any]) -> Any:
        """Convert Linen variables to plain params.

        Args:
            variables: This module's variables, or its entry in the `"params"` collection of a larger model. Boxed
                weights, such as `nn.Partitioned`, are unboxed.

        Returns:
            `BlockParams`, `StackParams` or `TransformerParams`, to match the module.

        Raises:
            ValueError: If a key is not the name of a field of the params.
        """
        return from_dict(cls._kind, nn.meta.unbox(variables.get("params", variables)))

    @classmethod
    def from_params(cls, params: Any) -> dict[str, Any]:
        """Convert plain params to Linen variables.

        Args:
            params: `BlockParams`, `StackParams` or `TransformerParams`, to match the module.

        Returns:
            The variables for `apply`: a dict that holds nested dicts of arrays under the key `"params"`.

        Raises:
            TypeError: If nested dicts of arrays cannot describe the params. This is so for a custom part, a `LoRA`,
                quantized weights, scanned layers that differ, and a part with a setting that is not the default.
        """
        checks.instance("params", params, cls._kind)
        return {"params": to_dict(params)}


class Block(_Module):
    """One Transformer block as a Flax Linen module.

    `module.init(key, x)` draws the weights with `init_block`. `module.apply(variables, x, mask=mask)` runs the block on
    `x` of shape `[*batch, length, d_model]`, and returns the same shape. It takes the keyword arguments of `block`,
    except `key`. Dropout draws from the `"dropout"` RNG stream.

    The variables are nested dicts with the names of `BlockParams`, such as
    `variables["params"]["attention"]["query"]["kernel"]`. The class methods `to_params` and `from_params` convert
    between the two forms. A Linen module holds plain weights only, so use the NNX module for custom parts, LoRA or
    quantized weights. See "Other libraries' models" in the manual.

    Attributes:
        cfg: The model's `Config`.
        deterministic: True switches dropout off, and False switches it on. If `cfg` has dropout, give this either here
            or in the call, as for `nn.Dropout`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxformer as jf
        >>> from jaxformer.interop.linen import Block
        >>> module = Block(jf.Config(d_model=16, num_heads=2))
        >>> x = jnp.ones((2, 8, 16))
        >>> variables = module.init(jax.random.key(0), x)
        >>> module.apply(variables, x).shape
        (2, 8, 16)
        >>> Block.to_params(variables).attention.query.kernel.shape
        (16, 16)
    """

    _kind, _init, _apply = BlockParams, staticmethod(init_block), staticmethod(block)


class Stack(_Module):
    """A stack of Transformer blocks as a Flax Linen module.

    `module.init(key, x)` draws the weights with `init_stack`. `module.apply(variables, x, mask=mask)` runs the stack on
    `x` of shape `[*batch, length, d_model]`, and returns the same shape. It takes the keyword arguments of `stack`,
    except `key`. Dropout, `to_params` and `from_params` work as in this module's `Block`.

    The variables have the names of `StackParams`. Looped layers have the keys `"0"`, `"1"` and so on, under `"blocks"`.

    Attributes:
        cfg: The model's `Config`.
        deterministic: True switches dropout off, and False switches it on. If `cfg` has dropout, give this either here
            or in the call, as for `nn.Dropout`.
    """

    _kind, _init, _apply = StackParams, staticmethod(init_stack), staticmethod(stack)


class Transformer(_Module):
    """A whole model, from tokens to logits, as a Flax Linen module.

    `module.init(key, tokens)` draws the weights with `init_transformer`. `module.apply(variables, tokens, mask=mask)`
    takes `tokens` of shape `[*batch, length]`, and returns the logits, `[*batch, length, vocab]`. It takes the keyword
    arguments of `transformer`, except `key`. Dropout, `to_params` and `from_params` work as in this module's `Block`.

    The variables have the names of `TransformerParams`. To generate text, pass `Transformer.to_params(variables)` and
    the config to `generate`.

    Attributes:
        cfg: The model's `Config`.
        deterministic: True switches dropout off, and False switches it on. If `cfg` has dropout, give this either here
            or in the call, as for `nn.Dropout`.
    """

    _kind, _init, _apply = (
        TransformerParams,
        staticmethod(init_transformer),
        staticmethod(transformer),
    )

    def encode_source(self, source: Any, *, deterministic: bool | None = None, **kwargs: Any) -> Array:
        """Run the encoder of an encoder-decoder model.

        Call it as `module.apply(variables, source, method="encode_source")`. `init` accepts the same `method`, and then
        creates the weights of the whole model.

        Args:
            source: The encoder's input, such as token ids of shape `[*batch, source_length]`.
            deterministic: True switches dropout off. False switches it on, and then needs a `"dropout"` RNG. If the
                config has dropout, give this either here or in the constructor, but not in both.
            **kwargs: The source's `mask`, if it has one.

        Returns:
            The encoder's hidden states, `[*batch, source_length, d_context]`. Pass them as `context` when you call the
            module, with the source's mask as `context_mask`.
        """
        return self._run(encode_source, source, deterministic, kwargs)
