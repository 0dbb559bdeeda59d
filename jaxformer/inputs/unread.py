"""Refusing a setting or a keyword that nothing in the model reads, since it would silently have no effect.

Whatever reads one says so while the call is traced. What is left over at the end is refused.
"""

from collections.abc import Iterable
from typing import Any

import jax

from jaxformer.inputs.config import Config

# What reads each one, for the error. Other settings are not refused: a model may lack an FFN and keep `activation`.
OF_LAYERS = {
    "qk_norm": "attention with heads of keys, and not latent attention",
    "num_kv_heads": "attention with heads of keys, and not latent attention",
    "rope_fraction": "attention with positions='rope', and not latent attention",
    "rope_scaling": "attention with positions='rope'",
    "rope_axes": "attention with positions='rope'",
    "window": "self-attention",
    "causal": "attention. Recurrent mixers are always causal, so write causal=True",
    "score_cap": "attention",
    "attention_scale": "attention",
    "attention_dropout": "attention",
}
_OF_THE_ENDS = {
    "embedding_scale": "an EmbeddingParams, or an embedding of your own that applies site.cfg.embedding_scale",
    "logit_scale": "a HeadParams, or a head of your own that applies site.cfg.logit_scale",
    "logit_cap": "a HeadParams, or a head of your own that applies site.cfg.logit_cap",
}
KEYWORDS = {
    "cond": "a part whose __call__ takes `site`, as site.cond",
    "positions": "RoPE, ALiBi, a score function, a rule, or an embedding that adds positions",
    "token_types": "an EmbeddingParams with a table for them, and these params have no table of token types",
    "context": "cross-attention: make the params with cfg.cross_attention=True or cfg.encoder",
    "bias": "self-attention",
    "mask.pairs": "self-attention. For cross-attention, use context_mask",
    "mask.rule": "self-attention. For cross-attention, use context_mask",
    "mask.bidirectional": "self-attention",
}
_SETTINGS = OF_LAYERS | _OF_THE_ENDS


def _is_set(cfg: Config, name: str) -> bool:
    if name == "causal":
        return cfg.causal is False
    if name == "num_kv_heads":
        return cfg.kv_heads != cfg.num_heads
    return getattr(cfg, name) != getattr(Config, name)


class Reads:
    """The names of what has been read in one call, in any layer."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def note(self, cfg: Config, *settings: str) -> None:
        """A layer in which a setting has its default does not count as reading it."""
        if "num_kv_heads" in settings:  # Only `init_attention` reads qk_norm, for the parts that read this.
            settings += ("qk_norm",)
        self.names.update(name for name in settings if _is_set(cfg, name))

    def watching(self, cfg: Config) -> Config:
        """`cfg`, as a part gets it."""
        return _Watched(cfg, self)

    def refuse_settings(self, configs: Iterable[Config], names: Iterable[str]) -> None:
        for cfg in configs:
            for name in names:
                if name not in self.names and _is_set(cfg, name):
                    raise ValueError(
                        f"nothing here reads cfg.{name}={getattr(cfg, name)!r}, so it would have no effect. "
                        f"It is read by {_SETTINGS[name]}"
                    )

    def refuse_keywords(self, given: Iterable[str]) -> None:
        for name in given:
            if name in KEYWORDS and name not in self.names:
                raise ValueError(
                    f"nothing here reads {name}=, so it would have no effect. It is read by {KEYWORDS[name]}"
                )


@jax.tree_util.register_static
class _Watched(Config):
    """A config that notes which of its settings are read. Any copy of it is a plain one."""

    __slots__ = ("_plain", "_reads")

    def __new__(cls, *watched: Any, **fields: Any) -> Any:
        return Config(**fields) if fields else super().__new__(cls)

    def __init__(self, cfg: Config, reads: Reads) -> None:
        vars(self).update(vars(cfg))
        object.__setattr__(self, "_plain", cfg)
        object.__setattr__(self, "_reads", reads)

    def __getattribute__(self, name: str) -> Any:
        if name in ("replace", "_compared"):  # These pass over every field, and apply none.
            return getattr(self._plain, name)
        if name in _SETTINGS:
            self._reads.note(self._plain, name)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return repr(self._plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Config.replace, (self._plain,)
