"""Time published models beside Transformers and ONNX Runtime, on the CPU in float32. Ratios are their time ÷ ours."""

import argparse
import os
import statistics
import sys
import time
import warnings

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from timing import describe, print_header, race, ratio, timer

import jaxformer as jf

PROMPT, NEW = 32, 64
MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


def compiled(fn, *args):
    """A call that waits for its result, and the seconds spent tracing and compiling it."""
    start = time.perf_counter()
    program = jax.jit(fn).lower(*args).compile()
    return lambda: np.asarray(program(*args)), time.perf_counter() - start


def decoding(name: str, rounds: int) -> str:
    params, cfg = jf.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    prompt = np.random.default_rng(0).integers(100, 20_000, (1, PROMPT))
    ours, compile_time = compiled(lambda p, x: jf.generate(p, x, cfg, max_new_tokens=NEW), params, jnp.asarray(prompt))

    @torch.inference_mode()
    def theirs():
        return model.generate(torch.from_numpy(prompt), max_new_tokens=NEW, do_sample=False)[:, PROMPT:].numpy()

    if not np.array_equal(ours(), theirs()):
        sys.exit(f"{name}: the greedy tokens differ")

    # The ceiling is the quicker of two plain passes over 1 GB. Each token reads every weight once.
    block = torch.ones(2**14, 2**14)
    readers = {"sum": timer(block.sum), "matvec": timer(lambda: block @ block[0])}
    times = race({"jaxformer": timer(ours), "transformers": timer(theirs), **readers}, rounds)
    seconds, read = statistics.median(times["jaxformer"]), NEW * sum(x.nbytes for x in jax.tree.leaves(params))
    share = ratio(times, list(readers)) * read / block.nbytes
    speed = f"{NEW / seconds:.0f} tokens/s, {read / seconds / 1e9:.1f} GB/s ({share:.0%} of memory bandwidth)"
    return f"{speed} | {ratio(times, ['transformers']):.2f} | | {compile_time:.1f}"


def encoding(name: str, rounds: int) -> str:
    params, cfg = jf.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, add_pooling_layer=False).eval()
    tokens = np.random.default_rng(0).integers(100, 20_000, (32, 128))
    ours, compile_time = compiled(lambda p, x: jf.encode(p, x, cfg), params, jnp.asarray(tokens))

    @torch.inference_mode()
    def theirs():
        return model(torch.from_numpy(tokens)).last_hidden_state.numpy()

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    peers = {"transformers": theirs, "onnx": lambda: session.run(None, inputs)[0]}
    for peer in peers.values():
        np.testing.assert_allclose(ours(), peer(), atol=1e-4)
    times = race({who: timer(fn) for who, fn in {"jaxformer": ours, **peers}.items()}, 3 * rounds)
    speed = f"{tokens.size / statistics.median(times['jaxformer']):.0f} tokens/s"
    return f"{speed} | {ratio(times, ['transformers']):.2f} | {ratio(times, ['onnx']):.2f} | {compile_time:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe("torch", "transformers", "onnxruntime"), end="\n\n")
    print_header("model", "our speed", "Transformers", "ONNX Runtime", "compile s")
    for key in args.models:
        print(f"| {key} | {(encoding if key == 'minilm' else decoding)(MODELS[key], args.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
