"""Decoding through 8-bit and 4-bit weights beside float32, and what the rounding costs distilgpt2 in loss.

It needs the `hub` extra. Ratios are float32's time ÷ the quantized model's.
"""

import argparse
import statistics

import jax
import numpy as np
from timing import describe, print_header, race, ratio, timer
from tokenizers import Tokenizer

import jaxformer as jf
from jaxformer import training

NEW = 32
DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = jf.Config(d_model=1024, num_heads=16, num_layers=8, vocab_size=1000, causal=True, positions="rope")
TEXT = (
    "A Transformer block has two parts. In the first, each token looks at the others and takes a weighted average of "
    "what they hold. In the second, each token goes through a small network by itself. The result of each part is "
    "added to its input, so that a deep model can start out close to doing nothing at all.\n\n"
    "When the model writes text, it makes one token at a time. It would be wasteful to read the whole text again for "
    "each new word, so the model keeps what it has worked out about the earlier ones. Most of the time then goes into "
    "reading the weights from memory, and very little into arithmetic. That is why smaller weights can be faster.\n\n"
    "To make them smaller, we round each weight to one of a few values, and keep a scale that says how far apart those "
    "values are. With two hundred and fifty values the model hardly notices. With fifteen it does, and so we give "
    "each small group of weights a scale of its own. The only way to know how much was lost is to measure it on a "
    "text that the model has never seen, such as this one."
)


def decoding(params, cfg, batch: int, rounds: int) -> list[str]:
    prompt = np.random.default_rng(0).integers(100, 1000, (batch, 1))
    generate = jax.jit(lambda params: jf.generate(params, prompt, cfg, max_new_tokens=NEW))
    models = {"float32": params, "8": jf.quantize(params), "4": jf.quantize(params, bits=4)}
    for model in models.values():
        generate(model).block_until_ready()
    times = race({name: timer(lambda p=p: generate(p).block_until_ready()) for name, p in models.items()}, rounds)
    per_step = statistics.median(times["float32"]) / NEW
    return [f"{per_step * 1e3:.1f}", *(f"{ratio(times, ['float32'], bits):.2f}" for bits in "84")]


def losses() -> dict[int, tuple[float, float]]:
    """For each number of bits: the loss on the text, and the layers' bytes over float32's."""
    (params, cfg), tokens = jf.from_pretrained(DISTILGPT2), Tokenizer.from_pretrained(DISTILGPT2).encode(TEXT).ids

    def size(params) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(params.stack))

    models = {32: params, 8: jf.quantize(params), 4: jf.quantize(params, bits=4)}
    return {bits: (float(training.model_loss(p, tokens, cfg)[0]), size(p) / size(params)) for bits, p in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(describe())
    print_header("Bits", "Loss", "Bytes of the layers ÷ float32's")
    for bits, (loss, share) in losses().items():
        print(f"| {bits} | {loss:.3f} | {share:.3f} |")
    print()
    print_header("Model", "Batch", "float32, ms a step", "8 bits", "4 bits")
    for name in ("1,024 wide, 8 layers", DISTILGPT2, SMOLLM2):
        params, cfg = jf.from_pretrained(name) if "/" in name else (jf.init_transformer(jax.random.key(0), WIDE), WIDE)
        for batch in (1, 4):
            print("|", " | ".join([name, str(batch), *decoding(params, cfg, batch, args.rounds)]), "|", flush=True)
