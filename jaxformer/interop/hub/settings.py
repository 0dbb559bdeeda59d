"""Reading the fields of a config.json that many families share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxformer._core import checks
from jaxformer.inputs.config import Config
from jaxformer.inputs.rope_scaling import LinearScaling, ProportionalScaling, RopeScaling, Scaling, YarnScaling
from jaxformer.interop.hub.family import Settings

_ACTIVATIONS = {
    "relu": "relu", "relu2": "relu2", "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu", "swish": "silu", "tanh": "tanh",
}  # fmt: skip
_TYPES = {int: "an integer", float: "a number", bool: "true or false"}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def typed(published: Settings, defaults: Settings) -> Settings:
    """`published`, if each field has the type of its default. A whole number may be written as 8.0, a flag as 0."""
    fields = dict(published)
    for name, value in published.items():
        kind = type(defaults.get(name))
        if value is None or kind not in _TYPES:
            continue
        is_number = isinstance(value, int | float) and math.isfinite(value) and (kind is bool or value is not True)
        if not is_number or kind(value) != value:
            raise ValueError(f"{name} must be {_TYPES[kind]}, got {value!r}")
        if kind is not float:
            fields[name] = kind(value)
    return fields


def require(s: Settings, **implemented: Any) -> None:
    """Refuse settings that change the maths in a way that is not implemented."""
    for name, value in implemented.items():
        if s.get(name) not in (None, value):
            raise ValueError(f"{name}={s[name]!r} is not implemented")


def activation(s: Settings, name: str) -> str:
    if s[name] not in _ACTIVATIONS:
        raise ValueError(f"{name}={s[name]!r} is not implemented")
    return _ACTIVATIONS[s[name]]


def sizes(s: Settings, activation_field: str = "hidden_act") -> Settings:
    return {
        "d_model": s["hidden_size"], "num_heads": s["num_attention_heads"], "num_layers": s["num_hidden_layers"],
        "d_ff": s["intermediate_size"], "vocab_size": s["vocab_size"], "max_len": s["max_position_embeddings"],
        "activation": activation(s, activation_field), "tie_embeddings": s["tie_word_embeddings"],
    }  # fmt: skip


def rope(s: Settings) -> Settings:
    """RoPE's base and scaling. Older configs have rope_theta and rope_scaling, and newer ones rope_parameters."""
    return _rope(s, rope_parameters(s))


def partial_rope(s: Settings) -> Settings:
    """For a family in which RoPE may rotate only some channels."""
    rope = dict(rope_parameters(s))
    fraction = rope.pop("partial_rotary_factor", None) or s.get("partial_rotary_factor") or 1.0
    return _rope(s | {"partial_rotary_factor": 1}, rope) | {"rope_fraction": fraction}


def rope_of_kind(s: Settings, kind: str, base: float, *, is_scaled: bool) -> Settings:
    """For a family whose rope_parameters hold a set for each kind of layer, to which rope_scaling only adds."""
    sets, scaling = s.get("rope_parameters") or {}, s.get("rope_scaling") or {}
    if _is_nested(scaling):
        sets, scaling = scaling, {}
    rope = (sets.get(kind) or {}) | (scaling if is_scaled else {})
    found = _rope_with_base(s, rope, base)
    if sets and not _is_nested(sets) and _rope_with_base(s, sets, base) != found:
        raise ValueError(
            f"rope_parameters has one set for all layers, which Transformers ignores in this family. Give it an entry "
            f"for each of {FULL} and {SLIDING}"
        )
    yarn, truncate = found["rope_scaling"], sets.get("truncate", True)
    if isinstance(yarn, YarnScaling) and yarn.truncate != truncate:
        raise ValueError(
            f"the YaRN of {kind} has truncate={yarn.truncate}, but in this family Transformers uses {truncate} "
            f"whatever that says. For its result, set truncate to {truncate} there"
        )
    return found


def _rope_with_base(s: Settings, rope: Settings, base: float) -> Settings:
    if rope.get("rope_type") == "proportional":
        scaling = ProportionalScaling(fraction=rope.get("partial_rotary_factor", 1.0), factor=rope.get("factor", 1.0))
        require(s, partial_rotary_factor=1)
        return {"rope_base": rope.get("rope_theta") or base, "rope_scaling": scaling}
    return _rope(s | {"rope_theta": base, "original_max_position_embeddings": None}, rope)


def rope_parameters(s: Settings) -> Settings:
    """The one set that all layers use. As in Transformers, rope_scaling takes the place of all of rope_parameters."""
    newer = _one_set(s, s.get("rope_parameters") or {})
    if not s.get("rope_scaling"):
        return newer
    older = _one_set(s, s["rope_scaling"])
    for name, default in (("rope_theta", 10_000.0), ("partial_rotary_factor", 1.0)):
        used = older.get(name) or s.get(name) or default
        if newer.get(name) not in (None, used):
            raise ValueError(
                f"rope_parameters has {name}={newer[name]}, but Transformers would use {used}, since rope_scaling "
                f"takes the place of all of it. Move the scaling into rope_parameters, and remove rope_scaling"
            )
    return older


def _is_nested(parameters: Settings) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())


def _one_set(s: Settings, parameters: Settings) -> Settings:
    if not _is_nested(parameters):
        return parameters
    used = [parameters[kind] for kind in s.get("layer_types") or parameters]
    if any(rope != used[0] for rope in used):
        raise ValueError("rope_parameters that differ between layer_types are not implemented in this family")
    return used[0] or {}


def _rope(s: Settings, rope: Settings) -> Settings:
    scaling = _scaling(s, rope)
    require(s | rope, partial_rotary_factor=1, rope_interleaved=False)
    return {"rope_base": rope.get("rope_theta") or s.get("rope_theta") or 10_000.0, "rope_scaling": scaling}


def _scaling(s: Settings, rope: Settings) -> Scaling | None:
    kind, longest = rope.get("rope_type") or rope.get("type") or "default", s["max_position_embeddings"]
    original = s.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or longest
    if isinstance(original, float) and original.is_integer():
        original = int(original)
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(factor=rope["factor"])
    if kind == "llama3":
        turns = {"low_turns": rope["low_freq_factor"], "high_turns": rope["high_freq_factor"]}
        return RopeScaling(factor=rope["factor"], original_len=original, **turns)
    if kind != "yarn":
        raise ValueError(f"rope_type={kind!r} (in rope_scaling or rope_parameters) is not implemented")
    factor, amplitude = rope.get("factor") or longest / original, rope.get("attention_factor")
    if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (1 + rope[name] * math.log(factor) / 10 for name in ("mscale", "mscale_all_dim"))
        amplitude = above / below
    turns = {"low_turns": rope.get("beta_slow") or 1.0, "high_turns": rope.get("beta_fast") or 32.0}
    return YarnScaling(
        factor=factor, original_len=original, amplitude=amplitude, truncate=rope.get("truncate", True), **turns
    )


def yarn_gain_on_scores(s: Settings) -> float:
    """The factor by which DeepSeek's scaled RoPE raises all attention scores."""
    rope = rope_parameters(s)
    if (rope.get("rope_type") or rope.get("type") or "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + rope["mscale_all_dim"] * math.log(rope["factor"]) / 10) ** 2


def mixers(s: Settings, others: Mapping[str, str], kind_of: Callable[[int], str]) -> list[Settings]:
    """Each layer's `mixer` field: as listed, or else by `kind_of(index)`. `others` maps their kinds to our mixers."""
    ours = {FULL: "attention", "attention": "attention", **others}
    return [{"mixer": ours[kind]} for kind in _kinds_of_layers(s, list(ours), kind_of)]


def layer_types(s: Settings, is_sliding: Any) -> Sequence[str]:
    """Each layer's kind of attention: as listed, or else by `is_sliding(index)`."""
    return _kinds_of_layers(s, [FULL, SLIDING], lambda index: SLIDING if is_sliding(index) else FULL)


def _kinds_of_layers(s: Settings, known: Sequence[str], kind_of: Callable[[int], str]) -> Sequence[str]:
    count = checks.positive_int("num_hidden_layers", s["num_hidden_layers"], checks.MOST_LAYERS)
    kinds = s.get("layer_types") or [kind_of(index) for index in range(count)]
    if len(kinds) < count or set(kinds) - set(known):
        raise ValueError(f"layer_types must give {' or '.join(known)} for each of {count} layers, got {kinds}")
    return kinds[:count]


def by_layer(cfg: Config, layers: Sequence[Settings]) -> Config:
    """`cfg` with each layer's own fields: what all share as plain fields, and the rest as the shortest pattern."""
    shared = {name: value for name, value in layers[0].items() if all(layer[name] == value for layer in layers)}
    if len(shared) == len(layers[0]):
        return cfg.replace(**shared)
    rest = [{name: value for name, value in layer.items() if name not in shared} for layer in layers]
    length = next(n for n in range(1, len(rest) + 1) if rest[n:] == rest[: len(rest) - n])
    return cfg.replace(**shared, layer_pattern=tuple(rest[:length]))
