"""Teach distilgpt2 a few facts with LoRA (Hu et al., 2021), through the callable slot. Needs the `hub` extra."""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import struct
from tokenizers import Tokenizer

import jaxformer as jf
from jaxformer import training

MODEL, RANK = "distilbert/distilgpt2", 4
FACTS = {
    "A post-norm block normalizes": " after it adds the residual.",
    "A pre-norm block normalizes": " the input of each sublayer.",
    "A causal mask hides": " every later token.",
}


class LoRA(struct.PyTreeNode):
    """A callable pytree may stand wherever a `Linear` does."""

    base: jf.Linear
    down: jax.Array
    up: jax.Array

    def __call__(self, x):
        return jf.linear(self.base, x) + x @ self.down @ self.up


def adapted(params, adapters):
    """The model with each layer's adapters round its attention projections."""
    blocks = []
    for block, own in zip(params.stack.blocks, adapters, strict=True):
        wrapped = {name: LoRA(getattr(block.attention, name), *factors) for name, factors in own.items()}
        blocks.append(block.replace(attention=block.attention.replace(**wrapped)))
    return params.replace(stack=params.stack.replace(blocks=tuple(blocks)))


def tokenize(texts):
    encoded = tokenizer.encode_batch(texts)
    return jnp.array([e.ids for e in encoded]), jf.Mask(valid=jnp.array([e.attention_mask for e in encoded]))


def show(title, params):
    prompts, mask = tokenize(list(FACTS))
    new = jf.generate(params, prompts, cfg, mask=mask, max_new_tokens=10, eos_id=tokenizer.token_to_id("."))
    print(title)
    for prompt, ids in zip(FACTS, new.tolist(), strict=True):
        print(f"  {prompt} | {tokenizer.decode(ids).rstrip('.')!r}")


def loss_fn(adapters, batch, key):
    frozen, tokens, mask = batch  # An argument, since weights that are closed over are compiled in as constants.
    logits = jf.transformer(adapted(frozen, adapters), tokens, cfg, mask=mask, key=key)
    return training.next_token_loss(logits, tokens, mask=mask)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

params, cfg = jf.from_pretrained(MODEL)
tokenizer = Tokenizer.from_pretrained(MODEL)
tokenizer.enable_padding()
show("Before:", params)

downs = jax.random.normal(jax.random.key(0), (cfg.num_layers, 2, cfg.d_model, RANK)) / cfg.d_model**0.5
adapters = [
    {name: (down, jnp.zeros((RANK, cfg.d_model))) for name, down in zip(("query", "value"), pair, strict=True)}
    for pair in downs
]
optimizer = optax.adam(1e-2)
state, step = training.init_state(adapters, optimizer, jax.random.key(1)), training.make_step(loss_fn, optimizer)
batch = (params, *tokenize([start + end for start, end in FACTS.items()]))
for index in range(args.steps):
    state, metrics = step(state, batch)
    if index % 10 == 0 or index == args.steps - 1:
        print(f"step {index}: loss {metrics['loss']:.3f}")
show("After:", adapted(params, state.params))
