"""Rank sentences by their similarity to the first, with MiniLM. Needs the `hub` extra."""

import argparse

import jax.numpy as jnp
from tokenizers import Tokenizer

import jaxformer as jf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A dog is chasing a ball.",
    "The bank raised its rates.",
    "A puppy runs after a toy.",
    "It may rain today.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", nargs="*", default=SENTENCES, help="each is cut off after 256 tokens")
sentences = parser.parse_args().sentences
if len(sentences) < 2:
    parser.error("give at least two sentences")

params, cfg = jf.from_pretrained(MODEL)
tokenizer = Tokenizer.from_pretrained(MODEL)
tokenizer.enable_padding()
tokenizer.enable_truncation(256)  # The longest that the model was trained to embed.
encoded = tokenizer.encode_batch(sentences)

mask = jf.Mask(valid=jnp.array([e.attention_mask for e in encoded]))
hidden = jf.encode(params, jnp.array([e.ids for e in encoded]), cfg, mask=mask)
vectors = jf.pool(hidden, jf.pretrained_info(MODEL).pooling, mask=mask)
vectors /= jnp.linalg.norm(vectors, axis=-1, keepdims=True)

print(sentences[0])
for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), sentences[1:], strict=True), reverse=True):
    print(f"{score:6.2f}  {sentence}")
