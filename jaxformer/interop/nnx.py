"""Flax NNX modules over jaxformer's functions."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from flax import nnx, struct
from jax import Array

from jaxformer import blocks, model, stacks
from jaxformer._core import callables, checks, parts
from jaxformer._core.axes import NNX_PREFIX, is_looped, path_names
from jaxformer.config import Config
from jaxformer.embedding import EmbeddingParams
from jaxformer.heads import HeadParams
from jaxformer.interop.nested import from_dict, has_dropout, kind_of
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear, linear
from jaxformer.layers.lora import LoRA
from jaxformer.layers.multi_head import AttentionParams
from jaxformer.layers.norms import Norm, Scale
from jaxformer.layers.quantized import Quantized

__all__ = ["Block", "Stack", "Transformer"]


class _Part(nnx.Module):
    """A level of the parameter tree. Its attributes are further parts, Variables, or the user's own modules."""

    def __init__(self, params: Any) -> None:
        for name, child in parts.children(params).items():
            is_setting = name in parts.settings_of(type(params))
            if child is not None or (is_setting and parts.is_plain(params)):  # A setting may tell which part this is.
                setattr(self, name, child if is_setting else _wrap(child))

    def _run(self, h: Array, *, site: Any) -> Array:
        """For `site.apply`, in a user's module that wraps this one. Its fields tell which part it is."""
        names = {name for name in vars(self) if not name.startswith("_")}
        for kind in (Norm, AttentionParams, FeedForwardParams, blocks.BlockParams, EmbeddingParams, HeadParams):
            if names <= parts.declared(kind_of(kind, names)).keys():
                return site.apply(from_dict(kind, _unwrap(self, kind)), h)
        raise TypeError(f"site.apply takes a part up to a whole block, got one with {', '.join(sorted(names))}")


class _Linear(_Part):
    """It can be called, as `nnx.LoRA` asks of the module that it wraps."""

    def __call__(self, x: Array) -> Array:
        return linear(from_dict(Linear, _unwrap(self, Linear)), x)


class _Frozen(struct.PyTreeNode):
    """A user's NNX module as a callable pytree."""

    graph: Any = struct.field(pytree_node=False)
    state: Any

    def __call__(self, h: Array, **keywords: Any) -> Array:
        module = nnx.merge(self.graph, self.state, copy=True)
        before = dict(jax.tree.leaves_with_path(nnx.state(module)))
        out = module(h, **keywords)
        for path, value in jax.tree.leaves_with_path(nnx.state(module)):
            if before.get(path) is not value:
                raise ValueError(
                    f"{type(module).__name__} changed its {'.'.join(path_names(path))} inside a jaxformer module, "
                    f"where the change would be lost. A part must be pure: put it in eval mode, or apply it outside"
                )
        return out


class _FrozenWithSite(_Frozen):
    def __call__(self, h: Array, *, site: Any) -> Array:  # type: ignore[override]
        return super().__call__(h, site=site)


class _QuantizedWeight(nnx.Variable):
    """The values or the scales of a `Quantized`."""

    is_quantized: ClassVar[bool] = True  # For `training.init_state`, which does not import NNX.


class _Own(nnx.Module):
    """A user's callable pytree, a `LoRA` or a `Quantized`. Each array is a Param, except for quantized weights."""

    def __init__(self, part: Any) -> None:
        leaves, treedef = jax.tree.flatten_with_path(part)
        self.treedef: Any = treedef
        self.names = tuple("_".join([NNX_PREFIX, *path_names(path)]) for path, _ in leaves)
        fixed = [x for found in parts.instances_in(part, Quantized) for x in (found.values, found.scales)]
        for name, (_, x) in zip(self.names, leaves, strict=True):
            setattr(self, name, _QuantizedWeight(x) if any(x is other for other in fixed) else nnx.Param(x))


def _wrap(node: Any) -> Any:
    if is_looped(node):
        return nnx.List(map(_wrap, node))
    if isinstance(node, _Frozen):
        return nnx.merge(node.graph, node.state, copy=True)
    if isinstance(node, LoRA | Quantized) or (callable(node) and not parts.is_part(node)):
        return _Own(node)
    if isinstance(node, Scale):
        return nnx.Param(node.scale)
    if parts.is_part(node):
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
        warnings.warn(f"{type(node).__name__}.__call__ is never run here: only its weights are used", stacklevel=1)
    if not isinstance(node, _Part):
        if isinstance(node, nnx.Module):
            return (_FrozenWithSite if callable(node) and parts.asks_for_site(node) else _Frozen)(*nnx.split(node))
        return callables.as_pytree(node)

    tree, declared = {}, parts.declared(kind_of(kind, vars(node))) if kind else {}
    for name, child in vars(node).items():
        if name in declared or isinstance(child, nnx.Param | nnx.List | _Part):  # `from_dict` refuses the misnamed.
            tree[name] = _unwrap(child, declared.get(name, {}).get("kind"))
        elif isinstance(child, nnx.Module | nnx.Variable) and type(node).__module__ == __name__:
            warnings.warn(f"{name} is never applied, since the parts there are {', '.join(declared)}", stacklevel=1)
    return tree


class _Module(_Part):
    _kind: ClassVar[type]
    _init: ClassVar[Callable[..., Any]]
    _apply: ClassVar[Callable[..., Array]]

    def __init__(self, cfg: Config, *, rngs: nnx.Rngs | None = None, params: Any = None) -> None:
        """New weights from `rngs`, or the plain `params` given, in which case `rngs` is needed only for dropout."""
        checks.instance("cfg", cfg, Config)
        if params is None:
            if rngs is None:
                raise TypeError(f"{type(self).__name__} needs rngs= to make new weights, or params= to hold given ones")
            params = type(self)._init(rngs.params(), cfg)
        checks.instance("params", params, self._kind)
        super().__init__(params)
        self.cfg, self.deterministic = cfg, False
        is_random = has_dropout(cfg) or parts.any_asks_for_site(params)
        self.rngs: Any = nnx.data(rngs["dropout"].fork() if rngs is not None and is_random else None)

    def to_params(self) -> Any:
        """The current weights as plain params."""
        return from_dict(self._kind, _unwrap(self, self._kind, is_root=True))

    def set_view(self, deterministic: bool | None = None, **kwargs: Any) -> dict[str, Any]:
        """Used by `nnx.view`.

        Args:
            deterministic: if True, dropout is off.
        """
        self.deterministic = self.deterministic if deterministic is None else deterministic
        return kwargs

    def __call__(
        self, x: Any, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None, **kwargs: Any
    ) -> Array:
        """The function's result, with its keywords. Dropout is on until `eval()` or `deterministic=True`."""
        return self._call(type(self)._apply, x, deterministic, rngs, kwargs)

    def _call(self, fn: Callable[..., Array], x: Any, deterministic: bool | None, rngs: Any, kwargs: Any) -> Array:
        key, params = None, self.to_params()
        wants_key = has_dropout(self.cfg) or (parts.any_asks_for_site(params) and not (rngs is self.rngs is None))
        if wants_key and not (self.deterministic if deterministic is None else deterministic):
            if rngs is None and self.rngs is None:
                raise ValueError(
                    "dropout needs rngs=, here or when the module is made; or call eval() to switch it off"
                )
            key = self.rngs() if rngs is None else rngs.dropout()
        return fn(params, x, self.cfg, key=key, **kwargs)


class Block(_Module):
    """`jaxformer.block`. `Block(cfg, rngs=nnx.Rngs(0))(x, mask=…)`."""

    _kind, _init, _apply = blocks.BlockParams, staticmethod(blocks.init_block), staticmethod(blocks.block)


class Stack(_Module):
    """`jaxformer.stack`."""

    _kind, _init, _apply = blocks.StackParams, staticmethod(stacks.init_stack), staticmethod(stacks.stack)


class Transformer(_Module):
    """`jaxformer.transformer`: tokens in, logits out."""

    _kind, _init, _apply = (
        model.TransformerParams,
        staticmethod(model.init_transformer),
        staticmethod(model.transformer),
    )

    def encode_source(
        self, source: Any, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None, **kwargs: Any
    ) -> Array:
        """`jaxformer.encode_source`, whose result a call takes as `context=`."""
        return self._call(model.encode_source, source, deterministic, rngs, kwargs)
