"""Time greedy decoding of hybrids beside Transformers, and one recurrent layer's step against the tokens before it.

The weights are random, in float32, and it runs on the CPU. Ratios are Transformers' time ÷ ours.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from timing import describe, print_header, race, ratio, timer

import jaxformer as jf

PROMPT, NEW = 32, 64
BODY = {"vocab_size": 32_000, "num_hidden_layers": 12, "tie_word_embeddings": True}
KINDS = (["linear_attention"] * 3 + ["full_attention"]) * 3
# fmt: off
MODELS = {
    "qwen3_5_text": {
        "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2,
        "linear_num_value_heads": 16, "layer_types": KINDS,
    },
    "granitemoehybrid": {
        "hidden_size": 768, "shared_intermediate_size": 2048, "num_local_experts": 0, "num_attention_heads": 12,
        "num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_state": 128, "layer_types": KINDS,
    },
    "lfm2": {
        "hidden_size": 1024, "intermediate_size": 6656, "num_attention_heads": 16, "full_attn_idxs": [3, 7, 11],
    },
}
# fmt: on
LENGTHS = 100, 1000, 10_000


def decoding(kind: str, rounds: int) -> list[str]:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **BODY, **MODELS[kind])
    )
    with tempfile.TemporaryDirectory() as folder:
        model.eval().save_pretrained(folder)
        params, cfg = jf.from_pretrained(folder)
    model.generation_config.eos_token_id = None
    prompt, start = np.random.default_rng(0).integers(100, 20_000, (1, PROMPT)), time.perf_counter()
    program = jax.jit(lambda p, x: jf.generate(p, x, cfg, max_new_tokens=NEW)).lower(params, prompt).compile()
    compile_time = time.perf_counter() - start

    def ours():
        return np.asarray(program(params, prompt))

    @torch.inference_mode()
    def theirs():
        return model.generate(torch.from_numpy(prompt), max_new_tokens=NEW, do_sample=False)[:, PROMPT:].numpy()

    with torch.inference_mode():  # Random weights may repeat one token, so the logits are compared too.
        logits = model(torch.from_numpy(prompt)).logits.numpy()
    np.testing.assert_allclose(jf.transformer(params, prompt, cfg), logits, atol=1e-4 * abs(logits).max())
    if not np.array_equal(ours(), theirs()):
        sys.exit(f"{kind}: the greedy tokens differ")
    times = race({"jaxformer": timer(ours), "transformers": timer(theirs)}, rounds)
    seconds, size = statistics.median(times["jaxformer"]), sum(x.nbytes for x in jax.tree.leaves(params))
    speeds = f"{NEW / seconds:.0f}", f"{NEW * size / seconds / 1e9:.0f}", f"{ratio(times, ['transformers']):.2f}"
    return [f"{size / 4e6:.0f}", *speeds, f"{compile_time:.1f}"]


def one_step(mixer: str, rounds: int) -> list[str]:
    """Milliseconds for one token through one layer with no FFN, after each number of tokens."""
    cfg = jf.Config(d_model=1024, num_heads=16, causal=True, positions="rope", mixer=mixer)
    params = jf.modify(jf.init_stack(jax.random.key(0), cfg), "blocks.0.ffn", lambda _: None)
    step = jax.jit(lambda params, x, cache: jf.decode_stack(params, x, cfg, cache), donate_argnums=2)

    def steps_after(length):
        x = jax.random.normal(jax.random.key(1), (1, length, cfg.d_model))
        token, filled = x[:, :1], step(params, x, jf.init_cache(cfg, 1, length + 50, params=params))[1]

        def run(calls):
            cache = jax.block_until_ready(step(params, token, jax.tree.map(jnp.copy, filled))[1])
            start = time.perf_counter()
            for _ in range(40):
                cache = step(params, token, cache)[1]
            jax.block_until_ready(cache)
            return (time.perf_counter() - start) / 40

        return run

    times = race({length: steps_after(length) for length in LENGTHS}, 5 * rounds)
    return [f"{1e3 * statistics.median(seconds):.2f}" for seconds in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--mixers", nargs="*", default=["attention", "latent", "gated_delta", "mamba2", "conv"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe("torch", "transformers"), end="\n\n")
    print_header("family", "million weights", "tokens/s", "GB/s", "Transformers", "compile time, s")
    for kind in args.models:
        print("|", " | ".join([kind, *decoding(kind, args.rounds)]), "|", flush=True)
    print()
    print_header("mixer", *(f"ms after {length:,} tokens" for length in LENGTHS))
    for mixer in args.mixers:
        print("|", " | ".join([mixer, *one_step(mixer, args.rounds)]), "|", flush=True)


if __name__ == "__main__":
    main()
