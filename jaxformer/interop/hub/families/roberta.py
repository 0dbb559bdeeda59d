"""RoBERTa, with XLM-RoBERTa and CamemBERT."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.bert import BERT
from jaxformer.interop.hub.family import TAGGERS, Head, Settings


def _config(s: Settings) -> Config:
    cfg = BERT.config(s)
    return cfg if cfg.activation == "gelu" else cfg.replace(head_activation="gelu")  # Its head always uses GELU.


_MASKED = Head(
    kernel="lm_head.decoder",
    bias=("lm_head.decoder.bias", "lm_head.bias"),
    transform="lm_head.dense",
    norm="lm_head.layer_norm",
)
ROBERTA = BERT.replace(
    name="Roberta",
    prefix="roberta.",
    defaults=BERT.defaults | {"vocab_size": 50265, "pad_token_id": 1},
    config=_config,
    heads={
        "ForMaskedLM": _MASKED,
        "ForCausalLM": _MASKED,
        "ForSequenceClassification": Head(
            classifier="classifier.out_proj", transform="classifier.dense", pooling="first"
        ),
        **TAGGERS,
    },
    variant=lambda s: {"unused_positions": s["pad_token_id"] + 1},  # Real tokens count from just after this id.
)
XLM_ROBERTA = ROBERTA.replace(name="XLMRoberta", defaults=ROBERTA.defaults | {"vocab_size": 30522})
CAMEMBERT = XLM_ROBERTA.replace(name="Camembert")
