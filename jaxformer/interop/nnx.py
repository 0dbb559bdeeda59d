"""Flax NNX modules over jaxformer's functions."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from flax import nnx, struct
from jax import Array

from jaxformer._core import callables, checks, parts, static_leaves
from jaxformer._core.axes import KNOWN_ONLY_WHOLE, NNX_PREFIX, axes_of, is_looped, path_names
from jaxformer._core.roles import role_of
from jaxformer.inputs.config import Config
from jaxformer.interop.nested import from_dict, has_dropout, kind_of
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear, linear
from jaxformer.layers.lora import LoRA
from jaxformer.layers.norms import Norm, Scale
from jaxformer.layers.quantized import Quantized
from jaxformer.models.block import BlockParams, block, init_block
from jaxformer.models.embedding import EmbeddingParams
from jaxformer.models.heads import HeadParams
from jaxformer.models.stack import StackParams, init_stack, stack
from jaxformer.models.transformer import TransformerParams, encode_source, init_transformer, transformer
from jaxformer.site import foreign

__all__ = ["Block", "Stack", "Transformer"]


class _Part(nnx.Module):
    """A level of the parameter tree. Its attributes are further parts, Variables, or the user's own modules."""

    def __init__(self, params: Any) -> None:
        for name, child in parts.children(params).items():
            is_setting = name in parts.settings_of(type(params))
            if child is not None or (
                is_setting and type(params).__name__ in KNOWN_ONLY_WHOLE
            ):  # It may tell which part this is.
                setattr(self, name, child if is_setting else _wrap(child))

    def __call__(self, h: Array, *, site: Any) -> Array:
        """For `site.apply`, in a user's module that wraps this one. Its fields tell which part it is."""
        names = {name for name in vars(self) if not name.startswith("_")}
        for kind in (Norm, AttentionParams, FeedForwardParams, BlockParams, EmbeddingParams, HeadParams):
            if names <= parts.declared(kind_of(kind, names)).keys():
                return site.apply(from_dict(kind, _unwrap(self, kind)), h)
        raise TypeError(
            f"site.apply takes a part no larger than a block, got one with the fields {', '.join(sorted(names))}"
        )


class _Linear(_Part):
    """It can be called, as `nnx.LoRA` asks of the module that it wraps."""

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return linear(from_dict(Linear, _unwrap(self, Linear)), x)


class _Frozen(struct.PyTreeNode):
    """A user's NNX module as a callable pytree."""

    graph: Any = struct.field(pytree_node=False)
    state: Any

    def __call__(self, h: Array, **keywords: Any) -> Array:
        module = nnx.merge(self.graph, self.state, copy=True)
        with foreign.unchanging(module):
            return module(h, **keywords)


class _FrozenWithSite(_Frozen):
    def __call__(self, h: Array, *, site: Any) -> Array:  # type: ignore[override]
        return super().__call__(h, site=site)


class _QuantizedWeight(nnx.Variable):
    """The values or the scales of a `Quantized`."""

    is_quantized: ClassVar[bool] = True  # For `training.init_state`, which does not import NNX.


class _Own(nnx.Module):
    """A user's callable pytree, a `LoRA` or a `Quantized`. Each array is a Param, except for quantized weights."""

    def __init__(self, part: Any) -> None:
        hidden = static_leaves.hide_all_but_numbers(part)
        leaves, treedef = jax.tree.flatten_with_path(hidden)
        self.treedef: Any = treedef
        self.names = tuple("_".join([NNX_PREFIX, *path_names(path)]) for path, _ in leaves)
        fixed = [x for found in parts.instances_in(part, Quantized) for x in (found.values, found.scales)]
        declared = axes_of(hidden, by_name=False)
        for name, (path, x), axes in zip(self.names, leaves, declared, strict=True):
            # A state has no fields to read a role from, so the Param keeps it.
            role: dict[str, Any] = {"role": axes.role} if axes.role == role_of(path, x, axes) else {}
            setattr(self, name, _QuantizedWeight(x) if any(x is other for other in fixed) else nnx.Param(x, **role))


def _wrap(node: Any) -> Any:
    if is_looped(node):
        return nnx.List(map(_wrap, node))
    if isinstance(node, _Frozen):
        return nnx.merge(node.graph, node.state, copy=True)
    if isinstance(node, LoRA | Quantized) or parts.is_users(node):
        return _Own(node)
    if isinstance(node, Scale):
        return nnx.Param(node.scale)
    if parts.is_built_in(node):
        return _Linear(node) if isinstance(node, Linear) else _Part(node)
    return nnx.Param(node)


def _unwrap(node: Any, kind: type | None, *, is_root: bool = False) -> Any:
    """What is in a slot for `kind`, in the form that `from_dict` takes."""
    if isinstance(node, nnx.Variable):
        return node.get_value()
    if isinstance(node, nnx.List):
        return {str(index): _unwrap(child, kind) for index, child in enumerate(node)}
    if isinstance(node, _Own):
        return node.treedef.unflatten(_unwrap(getattr(node, name), None) for name in node.names)
    if isinstance(node, _Module) and type(node).__call__ is not _Module.__call__ and not is_root:
        raise TypeError(
            f"{type(node).__name__}.__call__ would never run inside another jaxformer module, which uses only its "
            f"weights. Move that code to a plain nnx.Module that holds the block, whose __call__(self, x, *, site) "
            f"runs it with site.apply(self.block, x)"
        )
    if not isinstance(node, _Part):
        if isinstance(node, nnx.Module):
            return (_FrozenWithSite if callable(node) and parts.asks_for_site(node) else _Frozen)(*nnx.split(node))
        return callables.as_pytree(node)

    tree, declared = {}, parts.declared(kind_of(kind, vars(node))) if kind else {}
    for name, child in vars(node).items():
        if name in declared or isinstance(child, nnx.Param | nnx.List | _Part):  # `from_dict` refuses the misnamed.
            tree[name] = _unwrap(child, declared[name].kind if name in declared else None)
        elif _looks_like_a_part(child) and type(node).__module__ == __name__:  # A subclass may apply it itself.
            raise ValueError(
                f"{name} would never be applied, because this module's slots are {', '.join(declared)}. Put it in one "
                f"of those, or in a module of your own"
            )
    return tree


def _looks_like_a_part(node: Any) -> bool:
    """What `sow` and `perturb` leave on a module does not."""
    return isinstance(node, nnx.Module | nnx.Variable) and not isinstance(node, nnx.Intermediate | nnx.Perturbation)


class _Module(_Part):
    _kind: ClassVar[type]
    _init: ClassVar[Callable[..., Any]]
    _apply: ClassVar[Callable[..., Array]]

    def __init__(self, cfg: Config, *, rngs: nnx.Rngs | None = None, params: Any = None) -> None:
        """Draw new weights from `rngs`, or hold the given `params`."""
        checks.instance("cfg", cfg, Config)
        if params is None:
            if rngs is None:
                raise TypeError(f"{type(self).__name__} needs rngs= to make new weights, or params= to hold given ones")
            params = type(self)._init(rngs.params(), cfg)
        checks.instance("params", params, self._kind)
        super().__init__(params)
        self.cfg, self.deterministic = cfg, False
        is_random = has_dropout(cfg) or parts.any_users_part_asks_for_site(params)
        self.rngs: Any = nnx.data(rngs["dropout"].fork() if rngs is not None and is_random else None)

    def to_params(self) -> Any:
        """Return the module's current weights as plain params.

        Returns:
            `BlockParams`, `StackParams` or `TransformerParams`, to match the module. An NNX module that you put inside
            it becomes a callable pytree.
        """
        return from_dict(self._kind, _unwrap(self, self._kind, is_root=True))

    def set_view(self, deterministic: bool | None = None, **kwargs: Any) -> dict[str, Any]:
        """Switch dropout on or off, on behalf of `nnx.view`.

        Args:
          deterministic: If True, dropout is off. None leaves it as it is.
          **kwargs: Settings for other modules.

        Returns:
          The settings that this module did not use.
        """
        # `nnx.view_info` parses this docstring, and finds only arguments that are indented by two spaces.
        self.deterministic = self.deterministic if deterministic is None else deterministic
        return kwargs

    def __call__(  # type: ignore[override]
        self,
        x: Any,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        site: Any = None,
        **kwargs: Any,
    ) -> Array:
        """Apply `block`, `stack` or `transformer` with the module's weights.

        Args:
            x: The input, `[*batch, length, d_model]`. A `Transformer` takes token ids, `[*batch, length]`.
            deterministic: True switches dropout off for this call, and False switches it on. By default, dropout is on
                until `eval()` is called.
            rngs: Random streams for this call's dropout, in place of those that the constructor was given.
            site: Given by `site.apply`, when a part of your own holds this block.
            **kwargs: Keyword arguments of that function, such as `mask`, `positions` or `context`, but not `key`.

        Returns:
            An array with the shape of `x`. A `Transformer` returns logits.

        Raises:
            ValueError: If dropout is on and neither the constructor nor the call was given `rngs`.
        """
        if site is None:
            return self._call(type(self)._apply, x, deterministic, rngs, kwargs)
        if self.cfg.replace(num_layers=site.cfg.num_layers, scan_layers=site.cfg.scan_layers) != site.cfg:
            raise ValueError(
                f"site.apply runs this {type(self).__name__} with the layer's config, which is not its own. "
                f"For a sequence of the part's own, call it inside `with site.apart():`"
            )
        return site.apply(self.to_params(), x)

    def _call(self, fn: Callable[..., Array], x: Any, deterministic: bool | None, rngs: Any, kwargs: Any) -> Array:
        key, params = None, self.to_params()
        wants_key = has_dropout(self.cfg) or (
            parts.any_users_part_asks_for_site(params) and not (rngs is self.rngs is None)
        )
        if wants_key and not (self.deterministic if deterministic is None else deterministic):
            if rngs is None and self.rngs is None:
                raise ValueError(
                    "dropout needs rngs=, in this call or in the constructor. To switch dropout off, call eval()"
                )
            key = self.rngs() if rngs is None else rngs.dropout()
        return fn(params, x, self.cfg, key=key, **kwargs)


class Block(_Module):
    """One Transformer block as a Flax NNX module.

    Call it as `module(x, mask=mask)`, with `x` of shape `[*batch, length, d_model]`. The output has the same shape. The
    call takes the keyword arguments of `block`, except `key`. Dropout is on until you call `module.eval()`.

    Each weight is an `nnx.Param` at the path that it has in `BlockParams`, such as `module.attention.query.kernel`.
    `module.to_params()` returns the weights as plain params. You can replace a linear layer, a norm or the FFN with an
    NNX module of your own. See "Other libraries' models" in the manual.

    Args:
        cfg: The model's `Config`.
        rngs: The random streams. New weights are drawn from the `params` stream by `init_block`, and dropout
            draws from the `dropout` stream. If you pass `params`, `rngs` is needed only for dropout.
        params: Existing `BlockParams` to hold, in place of new weights.

    Raises:
        TypeError: If neither `rngs` nor `params` is given.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxformer as jf
        >>> from jaxformer.interop.nnx import Block
        >>> cfg = jf.Config(d_model=16, num_heads=2)
        >>> module = Block(cfg, rngs=nnx.Rngs(0))
        >>> module(jnp.ones((2, 8, 16))).shape
        (2, 8, 16)
        >>> module.to_params().attention.query.kernel.shape
        (16, 16)
    """

    _kind, _init, _apply = BlockParams, staticmethod(init_block), staticmethod(block)


class Stack(_Module):
    """A stack of Transformer blocks as a Flax NNX module.

    Call it as `module(x, mask=mask)`, with `x` of shape `[*batch, length, d_model]`. The output has the same shape. The
    call takes the keyword arguments of `stack`, except `key`. Dropout and `to_params` work as in this module's `Block`.

    The weights have the paths of `StackParams`, such as `module.blocks[0].ffn.up.kernel` when the layers are looped.

    Args:
        cfg: The model's `Config`.
        rngs: The random streams. New weights are drawn from the `params` stream by `init_stack`, and dropout
            draws from the `dropout` stream. If you pass `params`, `rngs` is needed only for dropout.
        params: Existing `StackParams` to hold, in place of new weights.

    Raises:
        TypeError: If neither `rngs` nor `params` is given.
    """

    _kind, _init, _apply = StackParams, staticmethod(init_stack), staticmethod(stack)


class Transformer(_Module):
    """A whole model, from tokens to logits, as a Flax NNX module.

    Call it as `module(tokens, mask=mask)`, with `tokens` of shape `[*batch, length]`. The output is the logits,
    `[*batch, length, vocab]`, or those of a `TaskHead`. The call takes the keyword arguments of `transformer`, except
    `key`. Dropout and `to_params` work as in this module's `Block`.

    The weights have the paths of `TransformerParams`, such as `module.embedding.tokens`. To generate text, pass
    `module.to_params()` and `module.cfg` to `generate`.

    Args:
        cfg: The model's `Config`.
        rngs: The random streams. New weights are drawn from the `params` stream by `init_transformer`, and dropout
            draws from the `dropout` stream. If you pass `params`, `rngs` is needed only for dropout.
        params: Existing `TransformerParams` to hold, in place of new weights.

    Raises:
        TypeError: If neither `rngs` nor `params` is given.
    """

    _kind, _init, _apply = (
        TransformerParams,
        staticmethod(init_transformer),
        staticmethod(transformer),
    )

    def encode_source(
        self, source: Any, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None, **kwargs: Any
    ) -> Array:
        """Run the encoder of an encoder-decoder model.

        Args:
            source: The encoder's input, such as token ids of shape `[*batch, source_length]`.
            deterministic: True switches dropout off for this call, and False switches it on. By default, dropout is on
                until `eval()` is called.
            rngs: Random streams for this call's dropout, in place of those that the constructor was given.
            **kwargs: The source's `mask`, if it has one.

        Returns:
            The encoder's hidden states, `[*batch, source_length, d_context]`. Pass them as `context` when you call the
            module, with the source's mask as `context_mask`.
        """
        return self._call(encode_source, source, deterministic, rngs, kwargs)
