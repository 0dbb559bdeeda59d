"""GPT-NeoX, which includes Pythia."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import TAGGERS, Family, Head, Renaming, Settings
from jaxformer.interop.hub.settings import partial_rope, require, sizes


def _config(s: Settings) -> Config:
    require(s, head_dim=s["hidden_size"] // s["num_attention_heads"])
    return Config(
        **sizes(s),
        **partial_rope(s | {"rope_theta": s["rotary_emb_base"], "partial_rotary_factor": s["rotary_pct"]}),
        positions="rope",
        causal=True,
        norm_placement="parallel" if s["use_parallel_residual"] else "pre",
        norm_eps=s["layer_norm_eps"],
        dropout=s["hidden_dropout"],
        attention_dropout=s["attention_dropout"],
    )


_FUSED = "attention.query_key_value"
GPT_NEOX = Family(
    name="GPTNeoX",
    prefix="gpt_neox.",
    defaults={
        "vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44, "num_attention_heads": 64,
        "intermediate_size": 24576, "hidden_act": "gelu", "attention_dropout": 0.0, "hidden_dropout": 0.0,
        "max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "tie_word_embeddings": False,
        "use_parallel_residual": True, "attention_bias": True, "rotary_emb_base": 10_000.0, "rotary_pct": 0.25,
    },
    config=_config,
    names={
        "tokens": "embed_in", "final_norm": "final_layer_norm",
        "layer": "layers.{}.",
        "query": _FUSED, "key": _FUSED, "value": _FUSED, "out": "attention.dense", "attention_norm": "input_layernorm",
        "up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h", "ffn_norm": "post_attention_layernorm",
    },
    heads={
        "ForCausalLM": Head(kernel="embed_out"),
        "ForSequenceClassification": Head(classifier="score", pooling="last"),
        **TAGGERS,
    },
    has_bias=lambda s, part: s["attention_bias"] or part not in ("query", "key", "value", "out"),
    fused_by_head=True,
    renaming=Renaming("lm_head.", {}, head_kernel="lm_head"),
)  # fmt: skip
