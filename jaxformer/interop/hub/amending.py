"""A published config.json, amended for a model with more tokens, other layers or another RoPE.

Nothing here is trusted: the writer reads the result with the family's own reader, and compares that with `cfg`.
"""

from jaxformer.inputs.config import Config, period
from jaxformer.inputs.rope_scaling import LinearScaling, ProportionalScaling, RopeScaling, Scaling
from jaxformer.interop.hub.families import recognise
from jaxformer.interop.hub.family import Family, Settings
from jaxformer.interop.hub.settings import FULL, LINEAR, SLIDING, rope_parameters
from jaxformer.models.transformer import TransformerParams

_BASES = ("rope_theta", "rotary_emb_base", "rope_local_base_freq", "global_rope_theta", "local_rope_theta")


def amended(published: Settings, params: TransformerParams, cfg: Config, original: Config) -> Settings:
    """`published`, which reads as `original`, with what has changed in `cfg`. Other fields keep their spelling."""
    family, s, _ = recognise(published)
    config, changed = dict(published), []
    for ours, theirs in _vocabularies(cfg, original):
        if ours < theirs:  # Token ids, in the config and in the tokenizer, might lie past its end.
            raise ValueError(f"cfg.vocab_size is {ours}, but a vocabulary may only grow, and the original has {theirs}")
    if has_more_tokens(cfg, original):
        config |= _known(s, dict.fromkeys(("vocab_size", "decoder_vocab_size"), cfg.vocab_size))
        changed.append("cfg.vocab_size")
    if any(ours.num_layers != theirs.num_layers for ours, theirs in _sides(cfg, original)):
        config |= _known(s, _depths(cfg) | _layer_lists(cfg))
        changed.append("cfg.num_layers")
    if original.max_len and cfg.max_len and cfg.max_len != original.max_len and original.positions != "learned":
        config["max_position_embeddings"] = cfg.max_len
        changed.append("cfg.max_len")
    # A scaling may take its defaults from max_position_embeddings, so a new length spells them out.
    if original.positions == "rope" and ("cfg.max_len" in changed or not _ropes(cfg) <= _ropes(original)):
        config = _with_rope(config, family, s, cfg)
        changed.append("cfg.rope_base or cfg.rope_scaling")
    if not changed:
        return published
    config |= family.amend(family.defaults | config, params, cfg)
    try:
        recognise(config)
    except ValueError as error:
        raise ValueError(f"cannot save a {family.name} model with the new {', '.join(changed)}: {error}") from error
    return config


def has_more_tokens(cfg: Config, original: Config) -> bool:
    return any(ours > theirs for ours, theirs in _vocabularies(cfg, original))


def _vocabularies(cfg: Config, original: Config) -> list[tuple[int, int]]:
    sizes = [(ours.vocab_size, theirs.vocab_size) for ours, theirs in _sides(cfg, original)]
    return [(ours, theirs) for ours, theirs in sizes if ours and theirs]


def _sides(cfg: Config, original: Config) -> list[tuple[Config, Config]]:
    return [(cfg, original)] + ([(cfg.encoder, original.encoder)] if cfg.encoder and original.encoder else [])


def _known(s: Settings, fields: Settings) -> Settings:
    """Those fields that the family has a default for, or that this config.json holds."""
    return {name: value for name, value in fields.items() if name in s}


def _depths(cfg: Config) -> Settings:
    """Under each name that some family has for them. In an encoder-decoder, the plain names are the encoder's."""
    plain = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
    of_decoder = dict.fromkeys(("decoder_layers", "num_decoder_layers"), cfg.num_layers) if cfg.encoder else {}
    return dict.fromkeys(plain, (cfg.encoder or cfg).num_layers) | of_decoder


def _layer_lists(cfg: Config) -> Settings:
    """Each way in which some family tells its layers apart. A list overrules a rule such as "every fourth layer"."""
    layers = [cfg.for_layer(index) for index in range(cfg.num_layers)]
    kinds = [_kind(layer) for layer in layers]
    dense = [index for index, layer in enumerate(layers) if layer.num_experts is None]
    return {
        "layer_types": kinds,
        "layers_block_type": kinds,
        "full_attn_idxs": [index for index, kind in enumerate(kinds) if kind == FULL],
        "no_rope_layers": [int(layer.positions == "rope") for layer in layers],  # Despite its name, 1 means RoPE.
        "mlp_only_layers": dense,
        "decoder_sparse_step": 1,
        "first_k_dense_replace": len(dense),
    }


def _kind(layer: Config) -> str:
    """The layer's entry in layer_types."""
    others = {"gated_delta": LINEAR, "mamba2": LINEAR, "conv": "conv"}
    return others.get(layer.mixer, FULL if layer.window is None else SLIDING)


def _ropes(cfg: Config) -> set[tuple[str, float, Scaling | None]]:
    return {(_kind(layer), layer.rope_base, layer.rope_scaling) for layer in period(cfg)}


def _with_rope(config: Settings, family: Family, s: Settings, cfg: Config) -> Settings:
    """One set for all layers stays in the form that it had, since older readers know nothing of rope_parameters."""
    stale = ("rope_parameters", "rope_scaling", "original_max_position_embeddings", *_BASES)
    config = {name: value for name, value in config.items() if name not in stale}
    if family.has_rope_by_kind:
        sets = {_kind(layer): _scaling(layer.rope_scaling) | {"rope_theta": layer.rope_base} for layer in period(cfg)}
        return config | {"rope_parameters": sets}
    layer = cfg.for_layer(0)
    rope = _scaling(layer.rope_scaling)
    if fraction := rope_parameters(s).get("partial_rotary_factor"):
        rope["partial_rotary_factor"] = fraction
    if s.get("rope_parameters"):
        return config | {"rope_parameters": rope | {"rope_theta": layer.rope_base}}
    base = "rotary_emb_base" if "rotary_emb_base" in family.defaults else "rope_theta"
    return config | {"rope_scaling": rope, base: layer.rope_base}


def _scaling(scaling: Scaling | None) -> Settings:
    if scaling is None:
        return {"rope_type": "default"}
    factor = {"factor": float(scaling.factor)}
    if isinstance(scaling, LinearScaling):
        return {"rope_type": "linear", **factor}
    if isinstance(scaling, ProportionalScaling):
        return {"rope_type": "proportional", **factor, "partial_rotary_factor": float(scaling.fraction)}
    blend = {**factor, "original_max_position_embeddings": int(scaling.original_len)}
    low, high = float(scaling.low_turns), float(scaling.high_turns)
    if isinstance(scaling, RopeScaling):
        return {"rope_type": "llama3", **blend, "low_freq_factor": low, "high_freq_factor": high}
    yarn = {"rope_type": "yarn", **blend, "beta_slow": low, "beta_fast": high, "truncate": bool(scaling.truncate)}
    return yarn if scaling.amplitude is None else yarn | {"attention_factor": float(scaling.amplitude)}
