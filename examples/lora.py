"""Teach distilgpt2 a few facts with LoRA (Hu et al., 2021), and save the adapters alone. Needs the `hub` extra."""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import struct

import jaxformer as jf
from jaxformer import training

MODEL = "distilbert/distilgpt2"
FACTS = {
    "A post-norm block normalizes": " after it adds the residual.",
    "A pre-norm block normalizes": " the input of each sublayer.",
    "A causal mask hides": " every later token.",
}


class LoRA(struct.PyTreeNode):
    base: jf.Linear
    down: jax.Array
    up: jax.Array

    def __call__(self, x):
        return jf.linear(self.base, x) + x @ self.down @ self.up


def init_adapters(key, cfg, rank=4):
    """A (down, up) pair for the value projection of each layer."""
    downs = jax.random.normal(key, (cfg.num_layers, cfg.d_model, rank)) / cfg.d_model**0.5
    return [(down, jnp.zeros((rank, cfg.kv_heads * cfg.head_size))) for down in downs]


def adapted(params, adapters):
    pairs = iter(adapters)
    return jf.modify(params, "stack.blocks.*.attention.value", lambda base: LoRA(base, *next(pairs)))


if __name__ == "__main__":
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", default="runs/lora.safetensors")
    args = parser.parse_args()
    (params, cfg), tokenizer = jf.from_pretrained(MODEL), Tokenizer.from_pretrained(MODEL)
    tokenizer.enable_padding()

    def tokenize(texts):
        encoded = tokenizer.encode_batch(texts)
        return jnp.array([e.ids for e in encoded]), jf.Mask(valid=jnp.array([e.attention_mask for e in encoded]))

    def loss_fn(adapters, batch, key):
        frozen, tokens, mask = batch  # An argument, since weights that are closed over are compiled in as constants.
        logits = jf.transformer(adapted(frozen, adapters), tokens, cfg, mask=mask, key=key)
        return training.next_token_loss(logits, tokens, mask=mask)

    optimizer = optax.adam(2e-2)
    state = training.init_state(init_adapters(jax.random.key(0), cfg), optimizer, jax.random.key(1))
    step, batch = training.make_step(loss_fn, optimizer), (params, *tokenize([a + b for a, b in FACTS.items()]))
    for index in range(args.steps):
        state, metrics = step(state, batch)
        if index % 10 == 0 or index == args.steps - 1:
            print(f"step {index}: loss {metrics['loss']:.3f}")
    jf.save(args.out, state.params, cfg)

    (adapters, _), (prompts, mask) = jf.load(args.out), tokenize(list(FACTS))
    stop = tokenizer.token_to_id(".")
    for title, model in (("Before:", params), ("After:", adapted(params, adapters))):
        new = jf.generate(model, prompts, cfg, mask=mask, max_new_tokens=10, eos_id=stop)
        print(title)
        for prompt, ids in zip(FACTS, new.tolist(), strict=True):
            print(f"  {prompt} | {tokenizer.decode(ids).rstrip('.')!r}")
