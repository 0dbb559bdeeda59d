"""Chat with SmolLM2, whose answers appear as they are made. Needs the `hub` extra.

The cache is kept between turns, so each turn reads only its own tokens.
"""

import argparse
import sys

import jax
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jaxformer as jf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN = "<|im_start|>{}\n{}<|im_end|>\n"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", help="your turns; by default they are read from the keyboard, a line each")
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

(params, cfg), info = jf.from_pretrained(MODEL), jf.pretrained_info(MODEL)
tokenizer = Tokenizer.from_pretrained(MODEL)
unseen, cache = TURN.format("system", "You are a helpful assistant."), None  # The text that the cache lacks.
if not args.prompts:
    print("Type a message and press Enter. Ctrl-D ends the chat.", file=sys.stderr)

for turn, prompt in enumerate(args.prompts or sys.stdin):
    unseen += TURN.format("user", prompt.strip())
    tokens = jf.stream(
        params,
        tokenizer.encode(unseen + "<|im_start|>assistant\n").ids,
        cfg,
        max_new_tokens=args.max_new_tokens,
        key=jax.random.fold_in(jax.random.key(args.seed), turn),
        temperature=args.temperature,
        min_p=0.05,
        eos_id=info.eos_ids,
        cache=cache,
    )
    decoder = DecodeStream(skip_special_tokens=True)  # It waits for the rest of a split character.
    token = None
    for token in map(int, tokens):
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print("\n")
    cache = tokens.cache
    unseen = "\n" if token in info.eos_ids else "<|im_end|>\n"  # An answer that was cut short has no end token yet.
