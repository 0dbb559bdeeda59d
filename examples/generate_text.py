"""Answer several prompts in one batch, with SmolLM2. Needs the `hub` extra."""

import argparse

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

import jaxformer as jf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
CHAT += "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", default=["What is the capital of France?", "Why is the sky blue? Be brief."])
parser.add_argument("--max-new-tokens", type=int, default=64)
parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

params, cfg = jf.from_pretrained(MODEL)
tokenizer = Tokenizer.from_pretrained(MODEL)
tokenizer.enable_padding()  # On the right. Either side gives the same answers.
encoded = tokenizer.encode_batch([CHAT.format(prompt) for prompt in args.prompts])

answers = jf.generate(
    params,
    jnp.array([e.ids for e in encoded]),
    cfg,
    mask=jf.Mask(valid=jnp.array([e.attention_mask for e in encoded])),
    max_new_tokens=args.max_new_tokens,
    key=jax.random.key(args.seed),
    temperature=args.temperature,
    top_k=50,
    eos_id=tokenizer.token_to_id("<|im_end|>"),
)
for prompt, answer in zip(args.prompts, answers.tolist(), strict=True):
    print(f"> {prompt}\n{tokenizer.decode(answer)}\n")
