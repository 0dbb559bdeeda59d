"""GPT-2."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import TAGGERS, Family, Head, Settings
from jaxformer.interop.hub.settings import activation, require


def _config(s: Settings) -> Config:
    require(s, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return Config(
        d_model=s["n_embd"],
        num_heads=s["n_head"],
        num_layers=s["n_layer"],
        max_len=s["n_positions"],
        d_ff=s["n_inner"],
        vocab_size=s["vocab_size"],
        activation=activation(s, "activation_function"),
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
    name="GPT2",
    prefix="transformer.",
    defaults={
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None,
        "activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True,
    },
    aliases={
        "hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer",
        "max_position_embeddings": "n_positions",
    },
    config=_config,
    names={
        "tokens": "wte", "positions": "wpe", "final_norm": "ln_f",
        "layer": "h.{}.",
        "query": "attn.c_attn", "key": "attn.c_attn", "value": "attn.c_attn", "out": "attn.c_proj",
        "attention_norm": "ln_1", "up": "mlp.c_fc", "down": "mlp.c_proj", "ffn_norm": "ln_2",
    },
    heads={
        "LMHeadModel": Head(kernel="lm_head"),
        "ForSequenceClassification": Head(classifier="score", pooling="last"),
        **TAGGERS,
    },
    kernels_are_in_out=True,
)  # fmt: skip
