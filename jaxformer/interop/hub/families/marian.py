"""Marian, the family of the OPUS-MT translators."""

import numpy as np

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.bart import BART, own_tables, side_names, text_config
from jaxformer.interop.hub.family import Settings
from jaxformer.models.transformer import TransformerParams


def _sinusoids(rows: int, width: int) -> np.ndarray:
    """All the sines, and then all the cosines."""
    angles = np.arange(rows)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles)[:, : width // 2]], axis=1).astype(np.float32)


def _is_shared(s: Settings) -> bool:
    return s["share_encoder_decoder_embeddings"] and s["tie_word_embeddings"]


def _config(s: Settings) -> Config:
    cfg = text_config(s, unused_positions=0)
    return (
        cfg
        if s["share_encoder_decoder_embeddings"]
        else cfg.replace(vocab_size=s["decoder_vocab_size"] or s["vocab_size"])
    )


def _amend(s: Settings, params: TransformerParams, cfg: Config) -> Settings:
    """With a vocabulary for each side, vocab_size is the encoder's."""
    if s["share_encoder_decoder_embeddings"] or cfg.encoder is None:
        return {}
    return {"vocab_size": cfg.encoder.vocab_size, "decoder_vocab_size": cfg.vocab_size}


MARIAN = BART.replace(
    name="Marian",
    defaults=BART.defaults
    | {"vocab_size": 58101, "decoder_vocab_size": None, "share_encoder_decoder_embeddings": True},
    config=_config,
    names=side_names("decoder"),
    encoder_names=side_names("encoder"),
    heads={"MTModel": BART.heads["ForConditionalGeneration"]},
    variant=lambda s: {} if _is_shared(s) else own_tables(side_names("decoder"), side_names("encoder")),
    amend=_amend,
    unused_positions=0,
    fixed_positions=_sinusoids,
)
