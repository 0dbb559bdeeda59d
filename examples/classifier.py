"""Fine-tune MiniLM to tell questions about food from those about travel, and hand it back to Transformers.

Needs the `hub` extra. The sentences are made from templates.
"""

import argparse

import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxformer as jf
from jaxformer import training

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FOOD = [f"How do I cook {x}?" for x in ("rice", "lentils", "an omelette", "fish")] + ["Is this soup too salty?"]
TRAVEL = [f"When is the next {x}?" for x in ("train", "flight", "ferry", "bus home")] + ["Which hotel is nearest?"]
UNSEEN = ["What goes well with pasta?", "Where can I rent a car?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--out", default="runs/classifier")
args = parser.parse_args()

params, cfg = jf.from_pretrained(MODEL)
tokenizer = Tokenizer.from_pretrained(MODEL)
tokenizer.enable_padding()
# BERT's form of head, so that Transformers has a class for it.
classifier, transform = (jf.init_linear(jax.random.key(width), cfg.d_model, width) for width in (2, cfg.d_model))
params = params.replace(head=jf.TaskHead(classifier, transform, pooling="first"))


def tokenize(texts):
    encoded = tokenizer.encode_batch(texts)
    return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])


def loss_fn(params, batch, key):
    tokens, valid, labels = batch
    logits = jf.transformer(params, tokens, cfg, mask=jf.Mask(valid), key=key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


optimizer = optax.adamw(1e-4)
state, step = training.init_state(params, optimizer, jax.random.key(0)), training.make_step(loss_fn, optimizer)
for _ in range(args.steps):
    state, _ = step(state, (*tokenize(FOOD + TRAVEL), np.repeat([0, 1], 5)))

tokens, valid = tokenize(UNSEEN)
for text, logits in zip(UNSEEN, jf.transformer(state.params, tokens, cfg, mask=jf.Mask(valid)), strict=True):
    print(f"{text} {['food', 'travel'][logits.argmax()]}, by {abs(logits[0] - logits[1]):.3f}")
jf.save_pretrained(args.out, state.params, cfg, like=MODEL)
print(f"Load it with transformers.AutoModelForSequenceClassification.from_pretrained({args.out!r})")
