"""Ten turns of a chat with SmolLM2, from a kept cache and by reading the whole history again. Needs the `hub` extra.

The chat is run once to compile, and then timed.
"""

import time

import numpy as np
from timing import describe, print_header

import jaxformer as jf

TURNS, PROMPT, NEW = 10, 60, 20
params, cfg = jf.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = np.random.default_rng(0).integers(100, 20_000, (TURNS, PROMPT)).tolist()


def chat(keeps_cache: bool) -> tuple[list[int], list[float]]:
    history, cache, seconds = [], None, []
    for prompt in prompts:
        history, start = history + prompt, time.perf_counter()
        if keeps_cache:
            tokens, _, _, cache = jf.generate(params, prompt, cfg, max_new_tokens=NEW, cache=cache, return_details=True)
        else:
            tokens = jf.generate(params, history, cfg, max_new_tokens=NEW)
        history += tokens.tolist()
        seconds.append(time.perf_counter() - start)
    return history, seconds


if chat(True)[0] != chat(False)[0]:
    raise SystemExit("the two ways gave different tokens")
kept, again = (np.median([chat(keeps_cache)[1] for _ in range(3)], axis=0) for keeps_cache in (True, False))
print(describe())
print_header("Turn", "Kept cache, s", "Whole history, s", "Ratio")
for turn in range(TURNS):
    print(f"| {turn + 1} | {kept[turn]:.2f} | {again[turn]:.2f} | {again[turn] / kept[turn]:.2f} |")
