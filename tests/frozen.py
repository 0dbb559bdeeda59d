"""The table of what is frozen at each release. freeze.py writes its files, and test_release.py opens them.

A row describes files that are already stored, so it never changes. Add a row to cover more.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx

RELEASES = ["2afab19", "6f4ef66", "655f21d"]
TOKENS = np.array([[3, 1, 4, 1, 5, 6], [2, 6, 5, 3, 5, 0]], np.int32)
MASK = jf.Mask(valid=np.arange(6) < np.array([[6], [4]]))
SOURCE = np.array([[1, 2, 3, 4, 5], [6, 5, 4, 0, 0]], np.int32)
SOURCE_MASK = jf.Mask(valid=SOURCE != 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One folder of a release. Its first tree is the model, which also has a cache and a training checkpoint."""

    name: str
    folder: str
    since: str  # The first release that has it
    version: str  # Of the model's file
    trees: dict[str, tuple[Callable, jf.Config]]  # Each model file's name, with its `init(key, cfg)` and config
    optimizer: Any
    results: Callable[[], dict] = dict  # What keys give, besides the trees' weights
    logits: str = "logits"  # The name of the model's logits in expected.npz
    msgpacks: dict[str, str] = dataclasses.field(default_factory=lambda: {"params": "model"})  # Each file's tree
    pickled: tuple[str, ...] = ("model", "cfg", "cache")
    modules: tuple[str, ...] = ()  # The Flax modules whose weights are stored
    exported: bool = False
    rolling: bool = False
    trainable: Any = None
    settings: dict | None = None
    training_mask: Any = MASK

    @property
    def model(self):
        return next(iter(self.trees))

    @property
    def cfg(self):
        return self.trees[self.model][1]

    def build(self, name):
        init, cfg = self.trees[name]
        return init(jax.random.key(0), cfg)

    def loss_fn(self, params, tokens, key):
        return training.next_token_loss(logits_of(params, self.cfg, key, self.training_mask), tokens)

    def init_state(self, params, seed):
        return training.init_state(params, self.optimizer, jax.random.key(seed), trainable=self.trainable)

    def cache_after_four_tokens(self, params):
        cache = jf.init_cache(self.cfg, 2, 6, rolling=self.rolling, params=params)
        if self.cfg.encoder is not None:
            context = jf.encode_source(params, SOURCE, self.cfg, mask=SOURCE_MASK)
            cache = jf.cache_context(params, context, self.cfg, cache, mask=SOURCE_MASK)
        return jf.decode(params, TOKENS[:, :4], self.cfg, cache)[1]

    def objects(self, trees, cache):
        """What the pickle holds."""
        counters = training.TrainState(None, None, None, np.int32(3), np.int32(1))
        by_name = trees | {"cfg": self.cfg, "mask": MASK, "cache": cache, "counters": counters}
        return tuple(by_name[name] for name in self.pickled)


def logits_of(params, cfg, key=None, mask=MASK):
    if cfg.encoder is None:
        return jf.transformer(params, TOKENS, cfg, mask=mask, key=key)
    context = jf.encode_source(params, SOURCE, cfg, mask=SOURCE_MASK, key=key)
    return jf.transformer(params, TOKENS, cfg, mask=mask, key=key, context=context, context_mask=SOURCE_MASK)


def by_path(prefix, tree):
    return {prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def flat(state):
    return np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves((state.params, state.opt_state))])


def dropout_and_samples(init, cfg, prefix=""):
    params = init(jax.random.key(0), cfg)
    return {
        f"{prefix}dropout": logits_of(params, cfg, jax.random.key(1)),
        f"{prefix}sampled": jf.generate(params, TOKENS[:, :3], cfg, max_new_tokens=6, key=jax.random.key(2)),
    }


# The plain block

LOOPED = jf.Config(
    d_model=8, num_heads=2, num_kv_heads=1, num_layers=2, d_ff=12, vocab_size=7, causal=True, positions="rope",
    rope_scaling=jf.RopeScaling(factor=2, original_len=8), norm_placement="pre", gated=True, qk_norm=True,
    dropout=0.1, attention_dropout=0.2, ffn_dropout=0.3,
)  # fmt: skip
SCANNED = LOOPED.replace(scan_layers=True, positions="learned", max_len=9, tie_embeddings=True)


def results_of_blocks():
    found = dropout_and_samples(jf.init_transformer, LOOPED, "looped ")
    scanned = SCANNED.replace(rope_scaling=None)  # Its files hold a setting that nothing reads, which a call refuses.
    found |= dropout_and_samples(jf.init_transformer, scanned, "scanned ")
    found["scanned logits"] = logits_of(jf.init_transformer(jax.random.key(0), scanned), scanned)
    params, x = jf.init_block(jax.random.key(3), LOOPED), jax.random.normal(jax.random.key(4), (2, 140, 8))
    found["block dropout"] = jf.block(params, x, LOOPED, key=jax.random.key(5))[:, -4:]
    found["nnx dropout"] = jf_nnx.Transformer(LOOPED, rngs=nnx.Rngs(6))(TOKENS)
    module, rngs = jf_linen.Transformer(LOOPED, deterministic=False), {"dropout": jax.random.key(7)}
    found["linen dropout"] = module.apply(module.init(rngs | {"params": jax.random.key(8)}, TOKENS), TOKENS, rngs=rngs)
    return found


# Experts, layer patterns, encoders, images, audio, users' parts and every sampling option

ENCODER = jf.Config(
    d_model=8, num_heads=2, d_ff=12, positions="rope", rope_scaling=jf.LinearScaling(factor=2), dropout=0.2
)
WHOLE = jf.Config(
    d_model=8, num_heads=2, num_layers=2, d_ff=12, vocab_size=7, causal=True, positions="rope", norm_placement="pre",
    rope_scaling=jf.YarnScaling(factor=2, original_len=8), gated=True, dropout=0.1, attention_dropout=0.2,
    logit_cap=5.0, encoder=ENCODER,
    layer_pattern=({"window": 3, "num_experts": 4, "active_experts": 2}, {"positions": "alibi"}),
)  # fmt: skip
SAMPLED = jf.Config(d_model=8, num_heads=2, d_ff=12, vocab_size=50, causal=True, logit_scale=8.0)
PROMPTS = np.arange(24, dtype=np.int32).reshape(8, 3)
SAMPLING_OPTIONS = {
    "temperature": 0.7,
    "top_k": 6,
    "top_p": 0.8,
    "min_p": 0.1,
    "repetition_penalty": 1.8,
    "process": lambda logits, tokens, step: logits.at[..., ::3].add(-4.0),
}
SAMPLINGS = {name: {name: value} for name, value in SAMPLING_OPTIONS.items()}
SAMPLINGS |= {"no option": {}, "every option": SAMPLING_OPTIONS | {"eos_id": [7, 8]}}


class Noise(struct.PyTreeNode):
    """A user's part that draws from `site.key`."""

    size: jax.Array

    def __call__(self, h, *, site):
        return h + self.size * jax.random.normal(site.key, h.shape)


def init_other_parts(_key, cfg):
    """One of each part that the model lacks, with settings that are not the defaults."""
    table = np.arange(16, dtype=np.float32).reshape(8, 2)
    return {
        "patches": jf.init_patches(jax.random.key(10), cfg, image_size=4, patch_size=2),
        "frames": jf.init_frames(jax.random.key(11), cfg.replace(max_len=5), mels=3),
        "head": jf.TaskHead(jf.Linear(table, table[0]), pooling="mean", activation="gelu"),
        "score": jf.RelativeBias(table, max_distance=16, bidirectional=False),
        "scale": jf.Scale(table[:, 0]),
    }


def results_of_whole_models():
    noisy = jf.BlockParams(None, None, Noise(np.float32(1)), Noise(np.float32(2)))
    found = {
        "dropout": logits_of(jf.init_transformer(jax.random.key(0), WHOLE), WHOLE, jax.random.key(1)),
        "site.key": jf.block(noisy, np.ones((3, 8), np.float32), SAMPLED, key=jax.random.key(2)),
    }
    params, key = jf.init_transformer(jax.random.key(3), SAMPLED), jax.random.key(4)
    for name, options in SAMPLINGS.items():
        found[f"sampled with {name}"] = jf.generate(params, PROMPTS, SAMPLED, max_new_tokens=10, key=key, **options)
    return found


# The mixers, adapters, quantized weights, unlike layers and Gemma 4's parts

BASE = jf.Config(
    d_model=8, num_heads=2, d_ff=12, vocab_size=7, causal=True, positions="rope", norm_placement="pre", dropout=0.1,
    attention_dropout=0.2,
)  # fmt: skip
HYBRID = BASE.replace(
    num_layers=4, activation="relu2", residual_scale=0.7, ffn_dropout=0.3,
    layer_pattern=({"mixer": "gated_delta"}, {"mixer": "mamba2"}, {"mixer": "conv"}, {}),
)  # fmt: skip
UNLIKE = BASE.replace(
    num_layers=3, scan_layers=True, gated=True,
    layer_pattern=({"mixer": "gated_delta"}, {"mixer": "latent", "num_experts": 4, "active_experts": 2}),
)  # fmt: skip
GEMMA4 = BASE.replace(
    num_layers=2, norm="rms", rope_scaling=jf.ProportionalScaling(fraction=0.5), param_dtype="bfloat16", dtype="float32"
)


def init_tuned_hybrid(key, cfg):
    gated = jf.init_attention(key, cfg.for_layer(3), gate=True, sinks=True)
    params = jf.modify(jf.init_transformer(key, cfg), "stack.blocks.3.attention", lambda _: gated)
    params = jf.modify(params, "stack.blocks.1.attention", lambda mixer: mixer.replace(step_limits=(0.01, 0.05)))
    params = jf.quantize(jf.quantize(params, "stack.blocks.0.ffn"), "stack.blocks.1.ffn", bits=4)
    params = jf.add_lora(key, params, "stack.blocks.*.ffn.up", rank=2, scale=0.5)
    return jf.modify(params, "stack.blocks.*.ffn.up", lambda lora: lora.replace(up=jax.random.normal(key, (2, 12))))


def init_unlike_layers(key, cfg):
    """The experts have every field."""
    looped, norm, ramp = cfg.replace(scan_layers=False), jf.init_norm(cfg), jnp.linspace(-0.2, 0.2, 48).reshape(4, 12)
    fields = {
        "routing": jf.Routing(ramp[:, 0], 1 + ramp[:, 1], "sigmoid", 2, 1, scale=1.5, logit_scale=0.6),
        "shared": jf.init_feed_forward(key, looped.for_layer(0)),
        "shared_gate": jf.init_linear(key, 8, 1),
        "up_bias": ramp, "gate_bias": -ramp, "down_bias": ramp[:, :8],
        "renormalize": False, "clamp": 1.1, "up_offset": 0.5, "swish_beta": 1.7,
        "router_norm": norm, "routed_norm": norm, "routed_post": norm, "shared_norm": norm, "shared_post": norm,
    }  # fmt: skip
    latent = jf.init_latent_attention(key, looped.for_layer(1), query_latent_dim=6).replace(rms_eps=1e-3)
    params = jf.init_transformer(key, looped)
    params = jf.modify(params, "stack.blocks.1", lambda x: x.replace(attention=latent, ffn=x.ffn.replace(**fields)))
    return jf.modify(params, "stack.blocks", jf.stack_layers)


def init_gemma4(key, cfg):
    """Its weights are in bfloat16."""
    params, keys, width = jf.init_transformer(key, cfg), iter(jax.random.split(key, 6)), 4

    def linear(d_in, d_out):
        return jf.init_linear(next(keys), d_in, d_out, dtype=cfg.param_dtype)

    def with_its_own_input(block, attention):
        scale = jnp.full(1, 0.75, cfg.param_dtype)
        return jf.PerLayerBlock(block.replace(attention=attention), scale, linear(8, width), linear(width, 8), norm)

    (first, second), norm = params.stack.blocks, jf.init_norm(cfg)
    head_norm = jf.Norm(jnp.full(width, 1.5, cfg.param_dtype), None)
    offers = jf.SharingAttention(
        first.attention.query, first.attention.out, first.attention.key, value_norm=head_norm, share="global"
    )
    reads = jf.SharingAttention(second.attention.query, second.attention.out, query_norm=head_norm, share="global")
    table = jax.random.normal(next(keys), (7, 2 * width)).astype(cfg.param_dtype)
    return params.replace(
        embedding=jf.PerLayerEmbedding(params.embedding, table, linear(8, 2 * width), head_norm),
        stack=params.stack.replace(blocks=(with_its_own_input(first, offers), with_its_own_input(second, reads))),
    )


def row_of_format_3(name, init, cfg, optimizer, **fields):
    results = functools.partial(dropout_and_samples, init, cfg)
    return Row(name, name, "655f21d", "3", {"model": (init, cfg)}, optimizer, results, **fields)


ROWS = [
    Row(
        "blocks",
        folder=".",
        since="2afab19",
        version="1",
        trees={"looped": (jf.init_transformer, LOOPED), "scanned": (jf.init_transformer, SCANNED)},
        optimizer=optax.adamw(1e-2, mask=training.weight_decay_mask),
        results=results_of_blocks,
        logits="looped logits",
        msgpacks={"params": "looped"},
        pickled=("looped", "cfg", "mask", "cache", "counters"),
        modules=("linen", "nnx"),
        exported=True,
        settings={"seed": 9},
        training_mask=None,
    ),
    Row(
        "whole_models",
        folder="whole_models",
        since="6f4ef66",
        version="2",
        trees={"model": (jf.init_transformer, WHOLE), "parts": (init_other_parts, ENCODER)},
        optimizer=optax.adam(1e-2),
        results=results_of_whole_models,
        msgpacks={"params": "model", "parts": "parts"},
        pickled=("model", "cfg", "cache", "parts"),
        modules=("linen", "nnx"),
        rolling=True,
    ),
    row_of_format_3("tuned_hybrid", init_tuned_hybrid, HYBRID, optax.adam(1e-2), trainable=jf.LoRA, modules=("nnx",)),
    row_of_format_3(
        "unlike_layers",
        init_unlike_layers,
        UNLIKE,
        training.muon(1e-2, weight_decay=0.1, adam_weight_decay=0.1, weight_decay_mask=training.weight_decay_mask),
        trainable=["stack.blocks.1", "stack.blocks.2", "head"],
    ),
    row_of_format_3("gemma4", init_gemma4, GEMMA4, optax.adamw(1e-2)),
]
