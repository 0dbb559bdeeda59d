"""One table for each family of published models: its settings as a Config, and where its tensors go.

A table maps a part of `TransformerParams` to the checkpoint's module. `defaults` are
those of Transformers, for fields that a config.json leaves out.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from jaxformer.config import Config, RopeScaling

Settings = Any  # A config.json, as a dict.

_ACTIVATIONS = {
    "relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu", "swish": "silu", "tanh": "tanh",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Family:
    prefix: str  # Before every name outside the head, or left off.
    defaults: Settings
    config: Callable[[Settings], Config]
    parts: dict[str, str]
    layer: str
    layer_parts: dict[str, str]
    has_bias: Callable[[Settings, str], bool] = lambda settings, part: True
    kernels_are_in_out: bool = False  # torch.nn.Linear stores [out, in].
    unused_positions: Callable[[Settings], int] = lambda settings: 0


def _require(settings: Settings, **implemented: Any) -> None:
    """Refuse settings that change the maths in a way that is not implemented."""
    for name, value in implemented.items():
        if settings.get(name) not in (None, value):
            raise ValueError(f"{name}={settings[name]!r} is not implemented")


def _activation(settings: Settings, name: str) -> str:
    if settings[name] not in _ACTIVATIONS:
        raise ValueError(f"{name}={settings[name]!r} is not implemented")
    return _ACTIVATIONS[settings[name]]


def _sizes(s: Settings) -> Settings:
    return {
        "d_model": s["hidden_size"], "num_heads": s["num_attention_heads"], "num_layers": s["num_hidden_layers"],
        "d_ff": s["intermediate_size"], "vocab_size": s["vocab_size"], "max_len": s["max_position_embeddings"],
        "activation": _activation(s, "hidden_act"), "tie_embeddings": s["tie_word_embeddings"],
    }  # fmt: skip


def _bert_config(s: Settings) -> Config:
    _require(s, position_embedding_type="absolute", add_cross_attention=False)
    return Config(
        **_sizes(s),
        positions="learned",
        causal=s["is_decoder"],
        norm_eps=s["layer_norm_eps"],
        dropout=s["hidden_dropout_prob"],
        attention_dropout=s["attention_probs_dropout_prob"],
    )


BERT = Family(
    prefix="bert.",
    defaults={
        "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "hidden_act": "gelu", "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "is_decoder": False,
        "tie_word_embeddings": True,
    },
    config=_bert_config,
    parts={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "head": "cls.predictions.decoder",
        "head_bias": "cls.predictions",
        "head_transform": "cls.predictions.transform.dense",
        "head_norm": "cls.predictions.transform.LayerNorm",
    },
    layer="encoder.layer.{}.",
    layer_parts={
        "query": "attention.self.query", "key": "attention.self.key", "value": "attention.self.value",
        "out": "attention.output.dense", "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense", "down": "output.dense", "ffn_norm": "output.LayerNorm",
    },
)  # fmt: skip


def _roberta_config(s: Settings) -> Config:
    cfg = _bert_config(s)
    return cfg if cfg.activation == "gelu" else cfg.replace(head_activation="gelu")  # Its head always uses GELU.


ROBERTA = dataclasses.replace(
    BERT,
    config=_roberta_config,
    prefix="roberta.",
    defaults=BERT.defaults | {"vocab_size": 50265, "pad_token_id": 1},
    parts=BERT.parts
    | {
        "head": "lm_head.decoder",
        "head_bias": "lm_head",
        "head_transform": "lm_head.dense",
        "head_norm": "lm_head.layer_norm",
    },
    unused_positions=lambda settings: settings["pad_token_id"] + 1,  # Real tokens count from just after this id.
)

XLM_ROBERTA = dataclasses.replace(ROBERTA, defaults=ROBERTA.defaults | {"vocab_size": 30522})


def _gpt2_config(s: Settings) -> Config:
    _require(s, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return Config(
        d_model=s.get("hidden_size", s["n_embd"]),
        num_heads=s.get("num_attention_heads", s["n_head"]),
        num_layers=s.get("num_hidden_layers", s["n_layer"]),
        max_len=s.get("max_position_embeddings", s["n_positions"]),
        d_ff=s["n_inner"],
        vocab_size=s["vocab_size"],
        activation=_activation(s, "activation_function"),
        tie_embeddings=s["tie_word_embeddings"],
        positions="learned",
        causal=True,
        norm_placement="pre",
        norm_eps=s["layer_norm_epsilon"],
        dropout=s["resid_pdrop"],
        attention_dropout=s["attn_pdrop"],
        embedding_dropout=None if s["embd_pdrop"] == s["resid_pdrop"] else s["embd_pdrop"],
    )


GPT2 = Family(
    prefix="transformer.",
    defaults={
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None,
        "activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True,
    },
    config=_gpt2_config,
    parts={"tokens": "wte", "positions": "wpe", "final_norm": "ln_f", "head": "lm_head"},
    layer="h.{}.",
    layer_parts={
        "query_key_value": "attn.c_attn", "out": "attn.c_proj", "attention_norm": "ln_1",
        "up": "mlp.c_fc", "down": "mlp.c_proj", "ffn_norm": "ln_2",
    },
    kernels_are_in_out=True,
)  # fmt: skip


def _rope(s: Settings) -> Settings:
    """Older configs have rope_theta and rope_scaling; newer ones have rope_parameters."""
    rope = s.get("rope_scaling") or s.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):  # One set for each type of layer.
        used = [rope[kind] for kind in s.get("layer_types") or rope]
        if any(settings != used[0] for settings in used):
            raise ValueError("rope_parameters that differ between layer_types are not implemented")
        rope = used[0] or {}
    _require(s | rope, partial_rotary_factor=1, rope_interleaved=False)
    kind, scaling = rope.get("rope_type") or rope.get("type") or "default", None
    if kind == "llama3":
        scaling = RopeScaling(
            factor=rope["factor"],
            original_len=s.get("original_max_position_embeddings")
            or rope.get("original_max_position_embeddings", s["max_position_embeddings"]),
            low_turns=rope["low_freq_factor"],
            high_turns=rope["high_freq_factor"],
        )
    elif kind != "default":
        raise ValueError(f"rope_type={kind!r} (in rope_scaling or rope_parameters) is not implemented")
    return {"rope_base": rope.get("rope_theta") or s.get("rope_theta") or 10_000.0, "rope_scaling": scaling}


def _window(s: Settings) -> int | None:
    """The window of every layer. Layers before `max_window_layers` have none."""
    if not s["use_sliding_window"] or s["sliding_window"] is None:
        return None
    ends = (0, s["num_hidden_layers"] - 1)
    kinds = s.get("layer_types") or ["sliding" if i >= s["max_window_layers"] else "full" for i in ends]
    if len(set(kinds)) > 1:
        raise ValueError("a sliding_window on some layers only (layer_types, max_window_layers) is not implemented")
    return s["sliding_window"] if kinds[0].startswith("sliding") else None


def _llama_config(s: Settings) -> Config:
    return Config(
        **_sizes(s),
        **_rope(s),
        num_kv_heads=s["num_key_value_heads"],
        head_dim=s["head_dim"],
        use_bias=bool(s["attention_bias"] and s["mlp_bias"]),
        positions="rope",
        causal=True,
        norm_placement="pre",
        norm="rms",
        norm_eps=s["rms_norm_eps"],
        gated=True,
        attention_dropout=s["attention_dropout"],
    )


_QKV, _MLP = ("query", "key", "value"), ("gate", "up", "down")

LLAMA = Family(
    prefix="model.",
    defaults={
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False,
        "mlp_bias": False, "attention_dropout": 0.0,
    },
    config=_llama_config,
    parts={"tokens": "embed_tokens", "final_norm": "norm", "head": "lm_head"},
    layer="layers.{}.",
    layer_parts={
        "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj",
        "attention_norm": "input_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
        "ffn_norm": "post_attention_layernorm",
    },
    has_bias=lambda settings, part: settings["mlp_bias" if part in _MLP else "attention_bias"],
)  # fmt: skip

MISTRAL = dataclasses.replace(
    LLAMA,
    defaults=LLAMA.defaults
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    config=lambda s: _llama_config(s).replace(window=_window(s | {"use_sliding_window": True, "max_window_layers": 0})),
    has_bias=lambda settings, part: False,
)

QWEN2 = dataclasses.replace(
    LLAMA,
    defaults=LLAMA.defaults | {
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28, "use_sliding_window": False,
    },
    config=lambda s: _llama_config(s).replace(window=_window(s)),
    has_bias=lambda settings, part: part in _QKV,
)  # fmt: skip

QWEN3 = dataclasses.replace(
    QWEN2,
    defaults=QWEN2.defaults | {"head_dim": 128},
    config=lambda s: QWEN2.config(s).replace(qk_norm=True),
    layer_parts=LLAMA.layer_parts | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
    has_bias=lambda settings, part: part not in _MLP and settings["attention_bias"],
)

FAMILIES = {
    "bert": BERT, "roberta": ROBERTA, "xlm-roberta": XLM_ROBERTA, "gpt2": GPT2,
    "llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3,
}  # fmt: skip


def recognise(published: Settings) -> tuple[Family, Settings, Config]:
    """The family of a config.json, its settings with the defaults filled in, and their Config."""
    kind = published.get("model_type")
    if kind is None:  # The oldest configs name only their class.
        name = "".join(published.get("architectures") or []).lower()
        kind = next((known for known in FAMILIES if name.startswith(known)), None)
    if kind not in FAMILIES:
        raise ValueError(f"model_type={kind!r} is not a family that can be imported; those are {', '.join(FAMILIES)}")
    _require(published, quantization_config=None, pruned_heads={})
    family = FAMILIES[kind]
    settings = family.defaults | published | {"model_type": kind}
    settings |= {name: 0.0 for name, rate in settings.items() if rate is None and re.search("dropout|pdrop", name)}
    cfg = family.config(settings)
    _require(published, is_causal=cfg.causal)
    return family, settings, cfg.replace(max_len=(cfg.max_len or 0) - family.unused_positions(settings))
