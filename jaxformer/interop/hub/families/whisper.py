"""Whisper."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.bart import BART, side_config, side_names
from jaxformer.interop.hub.family import Head, Settings
from jaxformer.interop.hub.settings import require


def _config(s: Settings) -> Config:
    require(s, is_encoder_decoder=True)
    if any(name in str(s.get("architectures")) for name in ("AudioClassification", "CausalLM")):
        raise ValueError(f"architectures={s['architectures']} is not implemented")
    return side_config(
        s,
        "decoder",
        norm_placement="pre",
        max_len=s["max_target_positions"],
        vocab_size=s["vocab_size"],
        tie_embeddings=s["tie_word_embeddings"],
        encoder=side_config(s, "encoder", norm_placement="pre", max_len=s["max_source_positions"]),
    )


WHISPER = BART.replace(
    name="Whisper",
    defaults=BART.defaults | {
        "vocab_size": 51865, "num_mel_bins": 80, "d_model": 384, "dropout": 0.0,
        "encoder_layers": 4, "encoder_ffn_dim": 1536, "encoder_attention_heads": 6, "max_source_positions": 1500,
        "decoder_layers": 4, "decoder_ffn_dim": 1536, "decoder_attention_heads": 6, "max_target_positions": 448,
    },
    aliases={**BART.aliases, "num_key_value_heads": "encoder_attention_heads"},
    config=_config,
    names=side_names("decoder") | {"tokens": "decoder.embed_tokens", "final_norm": "decoder.layer_norm"},
    encoder_names=side_names("encoder")
    | {"tokens": None, "frames": "encoder.conv1", "second_frames": "encoder.conv2", "final_norm": "encoder.layer_norm"},
    heads={"ForConditionalGeneration": Head(kernel="proj_out")},
    has_bias=lambda s, part: part not in ("key", "cross_key"),
    variant=lambda s: {},
    unused_positions=0,
)  # fmt: skip
