"""Gemma, Gemma 2, and Gemma 3's text model."""

from typing import Any

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config, has_attention_bias
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.settings import FULL, SLIDING, by_layer, layer_types, require, rope, rope_of_kind


def _first(s: Settings) -> Config:
    require(s, use_bidirectional_attention=False)
    s = s | {"hidden_act": "gelu_pytorch_tanh"} if s["hidden_act"] == "gelu" else s  # The first configs were wrong.
    return decoder_config(s, **rope(s), embedding_scale=s["hidden_size"] ** 0.5)


def _later(s: Settings, **more: Any) -> Config:
    require(s, use_bidirectional_attention=False)
    scales = {"embedding_scale": s["hidden_size"] ** 0.5, "attention_scale": s["query_pre_attn_scalar"] ** -0.5}
    return decoder_config(s, "hidden_activation", **scales, **more, logit_cap=s["final_logit_softcapping"])


def _second(s: Settings) -> Config:
    cfg, windows = (
        _later(s, **rope(s), score_cap=s["attn_logit_softcapping"]),
        {FULL: None, SLIDING: s["sliding_window"]},
    )
    return by_layer(cfg, [{"window": windows[kind]} for kind in layer_types(s, lambda index: index % 2 == 0)])


def _third(s: Settings) -> Config:
    require(s, attn_logit_softcapping=None)
    of_kind = {
        FULL: {"window": None} | rope_of_kind(s, FULL, s["rope_theta"], is_scaled=True),
        SLIDING: {"window": s["sliding_window"]} | rope_of_kind(s, SLIDING, s["rope_local_base_freq"], is_scaled=False),
    }
    cfg, kinds = _later(s, qk_norm=True), layer_types(s, lambda index: (index + 1) % s["sliding_window_pattern"])
    return by_layer(cfg, [of_kind[kind] for kind in kinds])


GEMMA = LLAMA.replace(
    name="Gemma",
    defaults=LLAMA.defaults | {
        "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192, "tie_word_embeddings": True, "pad_token_id": 0,
    },
    config=_first,
    has_bias=has_attention_bias,
    norm_offset=1.0,
)  # fmt: skip
GEMMA2 = GEMMA.replace(
    name="Gemma2",
    defaults=GEMMA.defaults | {
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256.0,
        "sliding_window": 4096, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0, "layer_types": None,
    },
    config=_second,
    names={
        **LLAMA.names, "attention_post": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm",
        "ffn_post": "post_feedforward_layernorm",
    },
)  # fmt: skip
GEMMA3 = GEMMA2.replace(
    name="Gemma3",
    base_class="TextModel",
    defaults=GEMMA2.defaults | {
        "vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None,
        "attn_logit_softcapping": None, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6,
    },
    config=_third,
    names={**GEMMA2.names, "query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
    heads={
        "ForCausalLM": LLAMA.heads["ForCausalLM"],
        "TextForSequenceClassification": LLAMA.heads["ForSequenceClassification"],
    },
    has_rope_by_kind=True,
    overflows_float16=True,
)  # fmt: skip
