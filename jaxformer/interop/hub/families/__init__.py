"""The families, and recognising one from a config.json."""

import re
import textwrap
from collections.abc import Callable
from typing import TypeVar

from jaxformer.inputs.config import Config
from jaxformer.interop.hub import quantized
from jaxformer.interop.hub.families import (
    bart,
    bert,
    deepseek,
    dinov2,
    distilbert,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    marian,
    mistral,
    modernbert,
    mpnet,
    olmo2,
    olmo3,
    opt,
    phi3,
    qwen,
    qwen_hybrids,
    roberta,
    smollm3,
    t5,
    vit,
    whisper,
)
from jaxformer.interop.hub.family import Family, Settings
from jaxformer.interop.hub.multimodal import TEXT_FAMILIES
from jaxformer.interop.hub.settings import require, typed

T = TypeVar("T")

FAMILIES = {
    "bert": bert.BERT, "roberta": roberta.ROBERTA, "xlm-roberta": roberta.XLM_ROBERTA, "camembert": roberta.CAMEMBERT,
    "distilbert": distilbert.DISTILBERT, "mpnet": mpnet.MPNET, "modernbert": modernbert.MODERNBERT,
    "gpt2": gpt2.GPT2, "gpt_neox": gpt_neox.GPT_NEOX, "opt": opt.OPT, "llama": llama.LLAMA, "phi3": phi3.PHI3,
    "mistral": mistral.MISTRAL, "mixtral": mistral.MIXTRAL, "olmo2": olmo2.OLMO2, "smollm3": smollm3.SMOLLM3,
    "qwen2": qwen.QWEN2, "qwen3": qwen.QWEN3, "qwen3_moe": qwen.QWEN3_MOE,
    "gemma": gemma.GEMMA, "gemma2": gemma.GEMMA2, "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4, "olmo3": olmo3.OLMO3, "gpt_oss": gpt_oss.GPT_OSS,
    "deepseek_v3": deepseek.DEEPSEEK_V3, "glm4_moe": deepseek.GLM4_MOE,
    "qwen3_next": qwen_hybrids.QWEN3_NEXT, "qwen3_5_text": qwen_hybrids.QWEN3_5,
    "qwen3_5_moe_text": qwen_hybrids.QWEN3_5_MOE, "lfm2": lfm2.LFM2, "granitemoehybrid": granite.GRANITE_MOE_HYBRID,
    "t5": t5.T5, "bart": bart.BART, "marian": marian.MARIAN, "whisper": whisper.WHISPER,
    "vit": vit.VIT, "dinov2": dinov2.DINOV2,
}  # fmt: skip
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError)


def recognise(published: Settings) -> tuple[Family, Settings, Config]:
    """The family of a config.json, its settings with the defaults filled in, and their Config."""
    kind = published.get("model_type")
    if kind is None:  # The oldest configs name only their class.
        name = "".join(published.get("architectures") or [])
        fitting = [known for known, family in FAMILIES.items() if name.startswith(family.name)]
        kind = max(fitting, key=lambda known: len(FAMILIES[known].name), default=None)
    kind = _OTHER_NAMES.get(kind, kind)
    if kind not in FAMILIES:
        known = ", ".join([*FAMILIES, *_OTHER_NAMES, *TEXT_FAMILIES])
        raise ValueError(f"model_type={kind!r} is not a family that can be loaded. The supported ones are {known}")
    family = FAMILIES[kind]
    aliased = {alias: family.defaults.get(name) for alias, name in family.aliases.items()}
    published = typed(published, aliased | family.defaults)
    quantized.check_method(published)
    require(published, pruned_heads={})
    if not family.reads_per_layer_config:
        require(published, per_layer_config={})
    settings = family.defaults | published | {"model_type": kind}
    settings |= {name: published[alias] for alias, name in family.aliases.items() if alias in published}
    settings |= {name: 0.0 for name, rate in settings.items() if rate is None and re.search("dropout|pdrop", name)}
    cfg, family = family.config(settings), family.replace(**family.variant(settings))
    require(published, is_causal=cfg.causal)

    def without_unused_positions(side: Config) -> Config:
        return side.replace(max_len=side.max_len and side.max_len - family.unused_positions)

    return (
        family,
        settings,
        without_unused_positions(cfg).replace(encoder=cfg.encoder and without_unused_positions(cfg.encoder)),
    )


def recognise_or_refuse(published: Settings, name: str) -> tuple[Family, Settings, Config]:
    return read_or_refuse(recognise, published, name)


def read_or_refuse(read: Callable[[Settings], T], published: Settings, name: str) -> T:
    """`read(published)`, or a short error that names the fields at fault as the file spells them."""
    try:
        return read(published)
    except _MALFORMED as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else textwrap.shorten(str(error), 700)
        if not any(re.search(rf"\b{re.escape(field)}\b", reason) for field in published):
            reason = "; ".join([*_suspects(read, published, str(error)), reason])
        raise ValueError(f"cannot load {name}: in config.json, {reason}") from error


def _suspects(read: Callable[[Settings], T], published: Settings, message: str) -> list[str]:
    """The fields without any one of which the error with this message does not occur."""
    found = []
    for field in (field for field in published if field != "model_type"):
        try:
            read({other: value for other, value in published.items() if other != field})
        except _MALFORMED as error:
            if str(error) == message:
                continue
        found.append(f"{field} is {published[field]!r:.200}")
    return found
