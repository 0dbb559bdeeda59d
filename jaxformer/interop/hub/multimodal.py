"""The text model inside a checkpoint that also has towers for images or audio."""

from jaxformer.interop.hub.family import Settings

TEXT_FAMILIES = {
    "gemma3": "gemma3_text", "gemma4": "gemma4_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text",
}  # fmt: skip
_OF_THE_WHOLE = ("quantization_config", "auto_map", "eos_token_id", "bos_token_id", "pad_token_id")


def is_multimodal(published: Settings) -> bool:
    kind = published.get("model_type")
    return isinstance(kind, str) and kind in TEXT_FAMILIES


def text_settings(published: Settings) -> Settings:
    """A config.json for the text model alone. Any other model's is returned as it is."""
    if not is_multimodal(published):
        return published
    text = published.get("text_config") or {}
    if not isinstance(text, dict):
        raise ValueError(f"in config.json, text_config must be an object, got {text!r}")
    text = text | {name: published[name] for name in _OF_THE_WHOLE if published.get(name) is not None}
    if published.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    if published["model_type"] == "gemma3":  # In Transformers, only the class without images caps its logits.
        text["final_logit_softcapping"] = None
    classes = [str(name).replace("ConditionalGeneration", "CausalLM") for name in published.get("architectures") or []]
    return text | {"model_type": TEXT_FAMILIES[published["model_type"]], "architectures": classes}
