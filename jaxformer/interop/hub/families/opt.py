"""OPT."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import TAGGERS, Family, Head, Settings
from jaxformer.interop.hub.settings import require, sizes


def _config(s: Settings) -> Config:
    require(s, word_embed_proj_dim=s["hidden_size"], layer_norm_elementwise_affine=True)
    return Config(
        **sizes(s | {"intermediate_size": s["ffn_dim"]}, "activation_function")
        | {"max_len": s["max_position_embeddings"] + 2},
        positions="learned",
        causal=True,
        norm_placement="pre" if s["do_layer_norm_before"] else "post",
        dropout=s["dropout"],
        embedding_dropout=0.0,
        attention_dropout=s["attention_dropout"],
    )


_NAMES = {
    "tokens": "decoder.embed_tokens", "positions": "decoder.embed_positions",
    "layer": "decoder.layers.{}.",
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm", "up": "fc1", "down": "fc2", "ffn_norm": "final_layer_norm",
}  # fmt: skip
OPT = Family(
    name="OPT",
    prefix="model.",
    defaults={
        "vocab_size": 50272, "hidden_size": 768, "num_hidden_layers": 12, "ffn_dim": 3072, "num_attention_heads": 12,
        "max_position_embeddings": 2048, "do_layer_norm_before": True, "_remove_final_layer_norm": False,
        "dropout": 0.1, "attention_dropout": 0.0, "activation_function": "relu", "enable_bias": True,
        "tie_word_embeddings": True, "pad_token_id": 1,
    },
    config=_config,
    names=_NAMES | {"final_norm": "decoder.final_layer_norm"},
    heads={
        "ForCausalLM": Head(kernel="lm_head"),
        "ForSequenceClassification": Head(classifier="score", pooling="last"),
        "ForQuestionAnswering": TAGGERS["ForQuestionAnswering"],
    },
    has_bias=lambda s, part: s["enable_bias"] or part.endswith("norm"),
    variant=lambda s: {} if s["do_layer_norm_before"] and not s["_remove_final_layer_norm"] else {"names": _NAMES},
    unused_positions=2,
)  # fmt: skip
