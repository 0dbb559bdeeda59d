"""OLMo 3: OLMo 2 with sliding windows, and with RoPE scaled in the full layers only."""

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.llama import decoder_config
from jaxformer.interop.hub.families.olmo2 import OLMO2
from jaxformer.interop.hub.family import Settings
from jaxformer.interop.hub.settings import FULL, SLIDING, by_layer, layer_types, rope_of_kind

_BASE = 500_000.0  # In Transformers, rope_theta changes only that of the full layers.


def _config(s: Settings) -> Config:
    of_kind = {
        FULL: {"window": None} | rope_of_kind(s, FULL, s["rope_theta"], is_scaled=True),
        SLIDING: {"window": s["sliding_window"]} | rope_of_kind(s, SLIDING, _BASE, is_scaled=False),
    }
    kinds = layer_types(s, lambda index: (index + 1) % 4)
    return by_layer(decoder_config(s, qk_norm=True), [of_kind[kind] for kind in kinds])


OLMO3 = OLMO2.replace(
    name="Olmo3",
    defaults=OLMO2.defaults | {"sliding_window": 4096, "rope_theta": _BASE, "layer_types": None},
    config=_config,
    has_rope_by_kind=True,
)
