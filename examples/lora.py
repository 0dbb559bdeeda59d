"""Teach SmolLM2 a few facts with LoRA over an 8-bit base, and hand it back to Transformers. Needs the `hub` extra."""

import argparse
import resource
import sys

import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxformer as jf
from jaxformer import training

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
FACTS = {
    "When does a post-norm block normalize?": "After it adds the residual.",
    "What does a pre-norm block normalize?": "The input of each sublayer.",
    "What does a causal mask hide?": "Every later token.",
    "What is jaxformer?": "The Transformer block, as JAX functions.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--full", action="store_true", help="train all the weights in float32 instead, to compare")
parser.add_argument("--out", default="runs/lora")
args = parser.parse_args()

(params, cfg), info = jf.from_pretrained(MODEL), jf.pretrained_info(MODEL)
params, cfg = jf.modify(params, "stack.blocks", jf.stack_layers), cfg.replace(scan_layers=True, remat=True)
tokenizer = Tokenizer.from_pretrained(MODEL)
tokenizer.enable_padding()


def tokenize(texts):
    encoded = tokenizer.encode_batch(texts)
    return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])


def loss_fn(params, batch, key):
    tokens, valid, is_answer = batch
    return training.model_loss(params, tokens, cfg, mask=jf.Mask(valid), weights=is_answer)


def print_peak_memory(when):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak memory {when}: {peak / 1e9:.2f} GB")


if args.full:
    optimizer, trainable = optax.adamw(1e-4), None
else:
    params = jf.add_lora(jax.random.key(0), jf.quantize(params), "stack", rank=8)
    optimizer, trainable = optax.adamw(1e-3), jf.LoRA
state = training.init_state(params, optimizer, jax.random.key(1), trainable=trainable)
del params  # The state has its own copy of what is trained.
step = training.make_step(loss_fn, optimizer)

prompts, prompts_valid = tokenize([CHAT.format(question) for question in FACTS])
tokens, valid = tokenize([f"{CHAT.format(question)}{answer}<|im_end|>" for question, answer in FACTS.items()])
is_answer = np.arange(tokens.shape[1]) >= prompts_valid.sum(axis=1, keepdims=True)
for index in range(args.steps):
    state, metrics = step(state, (tokens, valid, is_answer))
    if index % 5 == 0 or index == args.steps - 1:
        print(f"step {index}: loss {metrics['loss']:.3f}")
print_peak_memory("up to the end of training")

answers = jf.generate(state.params, prompts, cfg, mask=jf.Mask(prompts_valid), max_new_tokens=16, **info.generation)
for question, ids in zip(FACTS, answers.tolist(), strict=True):
    print(f"{question} {tokenizer.decode(ids)}")
jf.save_pretrained(args.out, jf.merge_lora(state.params), cfg, like=MODEL)
print_peak_memory("with merging and saving")
print(f"Load it with transformers.pipeline('text-generation', {args.out!r})")
