"""Flax NNX modules over jaxformer's functions."""

from collections.abc import Callable
from typing import Any, ClassVar

from flax import nnx
from jax import Array

from jaxformer import blocks, checks, model
from jaxformer.config import Config
from jaxformer.interop.nested import from_dict, has_dropout, to_dict

__all__ = ["Block", "Stack", "Transformer"]


class _Part(nnx.Module):
    """A level of the parameter tree, whose attributes are further parts or `nnx.Param`s."""

    def __init__(self, tree: dict[str, Any]) -> None:
        for name, child in tree.items():
            setattr(self, name, _wrap(child))

    def _tree(self) -> dict[str, Any]:
        kinds = nnx.Param | nnx.List | _Part
        return {name: _unwrap(child) for name, child in vars(self).items() if isinstance(child, kinds)}


def _wrap(node: Any) -> Any:
    if not isinstance(node, dict):
        return nnx.Param(node)
    return nnx.List(map(_Part, node.values())) if "0" in node else _Part(node)


def _unwrap(node: Any) -> Any:
    if isinstance(node, nnx.List):
        return {str(index): _unwrap(child) for index, child in enumerate(node)}
    return node._tree() if isinstance(node, _Part) else node.get_value()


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
        super().__init__(to_dict(params))
        self.cfg, self.deterministic = cfg, False
        self.rngs: Any = nnx.data(rngs["dropout"].fork() if rngs is not None and has_dropout(cfg) else None)

    def to_params(self) -> Any:
        """The current weights as plain params."""
        return from_dict(self._kind, self._tree())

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
        key = None
        if has_dropout(self.cfg) and not (self.deterministic if deterministic is None else deterministic):
            if rngs is None and self.rngs is None:
                raise ValueError(
                    "dropout needs rngs=, here or when the module is made; or call eval() to switch it off"
                )
            key = self.rngs() if rngs is None else rngs.dropout()
        return type(self)._apply(self.to_params(), x, self.cfg, key=key, **kwargs)


class Block(_Module):
    """`jaxformer.block`. `Block(cfg, rngs=nnx.Rngs(0))(x, mask=…)`."""

    _kind, _init, _apply = blocks.BlockParams, staticmethod(blocks.init_block), staticmethod(blocks.block)


class Stack(_Module):
    """`jaxformer.stack`."""

    _kind, _init, _apply = blocks.StackParams, staticmethod(blocks.init_stack), staticmethod(blocks.stack)


class Transformer(_Module):
    """`jaxformer.transformer`: tokens in, logits out."""

    _kind, _init, _apply = (
        model.TransformerParams,
        staticmethod(model.init_transformer),
        staticmethod(model.transformer),
    )
