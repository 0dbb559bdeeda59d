"""SmolLM3, in which some layers have no positions."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import LLAMA
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.settings import SLIDING, by_layer, layer_types


def _config(s: Settings) -> Config:
    cfg = LLAMA.config(s)
    has_rope = s["no_rope_layers"] or [(index + 1) % s["no_rope_layer_interval"] for index in range(cfg.num_layers)]
    if len(has_rope) < cfg.num_layers:
        raise ValueError(f"no_rope_layers must have an entry for each of {cfg.num_layers} layers")
    kinds = layer_types(s, lambda index: s["use_sliding_window"] and not has_rope[index])
    layers = [
        {"positions": "rope" if has_rope[index] else "none", "window": s["sliding_window"] if kind == SLIDING else None}
        for index, kind in enumerate(kinds)
    ]
    return by_layer(cfg, layers)


SMOLLM3 = LLAMA.replace(
    name="SmolLM3",
    defaults=LLAMA.defaults | {
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True,
        "use_sliding_window": False, "sliding_window": None, "no_rope_layers": None, "no_rope_layer_interval": 4,
        "pad_token_id": 128004, "layer_types": None,
    },
    config=_config,
)  # fmt: skip
