"""Llama, from which most later decoders differ in a few lines."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import Family, Head, Settings
from jaxformer.interop.hub.settings import rope, sizes


def decoder_config(s: Settings, activation_field: str = "hidden_act", **more: Any) -> Config:
    return Config(
        **sizes(s, activation_field),
        **more,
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


def has_attention_bias(s: Settings, part: str) -> bool:
    return part in ("query", "key", "value", "out") and s["attention_bias"]


LLAMA = Family(
    name="Llama",
    prefix="model.",
    defaults={
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False,
        "mlp_bias": False, "attention_dropout": 0.0,
    },
    config=lambda s: decoder_config(s, **rope(s)),
    names={
        "tokens": "embed_tokens", "final_norm": "norm",
        "layer": "layers.{}.",
        "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj",
        "attention_norm": "input_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
        "ffn_norm": "post_attention_layernorm",
    },
    heads={
        "ForCausalLM": Head(kernel="lm_head"),
        "ForSequenceClassification": Head(classifier="score", pooling="last"),
        "ForTokenClassification": Head(classifier="score"),
    },
    has_bias=lambda s, part: s["mlp_bias"] if part in ("gate", "up", "down") else has_attention_bias(s, part),
)  # fmt: skip
