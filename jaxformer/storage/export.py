"""Lets `jax.export` serialize programs whose arguments are jaxformer's pytrees."""

import json
from typing import Any

from jax import export

from jaxformer._core import parts
from jaxformer.inputs.config import Config
from jaxformer.inputs.masks import Mask
from jaxformer.site.cache import Cache
from jaxformer.storage.format import config_from_json, config_to_json


def _register(kind: type, serialize: Any, deserialize: Any, from_children: Any = None) -> None:
    export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxformer.{kind.__name__}",
        serialize_auxdata=serialize,
        deserialize_auxdata=deserialize,
        from_children=from_children,
    )


def _with_tuples(value: Any) -> Any:
    """Settings as they were before JSON made lists of their tuples."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _register_part(kind: type) -> None:
    settings = parts.settings_of(kind)
    others = [name for name in parts.declared(kind) if name not in settings]

    def from_children(values: Any, children: Any) -> Any:
        # The constructor fills in the fields that a class has gained since the program was exported.
        return kind(**dict(zip(others, children, strict=False)), **dict(zip(settings, values, strict=False)))

    _register(
        kind,
        lambda values: json.dumps(values).encode() if values else b"",
        lambda text: _with_tuples(json.loads(text)) if text else (),
        from_children,
    )


_register(Config, lambda cfg: config_to_json(cfg).encode(), config_from_json)
for _kind in (*parts.BUILT_IN.values(), Mask, Cache):
    _register_part(_kind)
