"""Speculative decoding (Leviathan et al., 2023): distilgpt2 drafts, and GPT-2 checks. Needs the `hub` extra.

The tokens are exactly GPT-2's greedy ones, from fewer of its passes.
"""

import argparse

import numpy as np

import jaxformer as jf

LARGE, SMALL = "openai-community/gpt2", "distilbert/distilgpt2"


def speculate(large, small, prompt, count, lookahead=4):
    """`count` greedy tokens of `large`, and how many passes of it they took. Each model is (params, cfg)."""
    (params, cfg), (small_params, small_cfg) = large, small
    room = len(prompt) + count + lookahead
    cache, small_cache = jf.init_cache(cfg, (), room), jf.init_cache(small_cfg, (), room)
    unseen, new, passes = list(prompt), [], 0
    while len(new) < count:
        draft = jf.generate(
            small_params, unseen, small_cfg, max_new_tokens=lookahead, cache=small_cache, return_details=True
        )
        guesses = draft.tokens.tolist()
        logits, cache = jf.decode(params, unseen + guesses, cfg, cache)  # One pass checks all the guesses.
        choices = np.asarray(logits)[-lookahead - 1 :].argmax(axis=-1).tolist()

        right = 0
        while right < lookahead and guesses[right] == choices[right]:
            right += 1
        cache, small_cache = cache.rewind(lookahead - right), draft.cache.rewind(lookahead - right)
        unseen = [choices[right]]  # The large model's own token follows the right guesses.
        new += guesses[:right] + unseen
        passes += 1
    return new[:count], passes


if __name__ == "__main__":
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first thing to know about sailing is")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    (params, cfg), tokenizer = jf.from_pretrained(LARGE), Tokenizer.from_pretrained(SMALL)
    prompt = tokenizer.encode(args.prompt).ids

    tokens, passes = speculate((params, cfg), jf.from_pretrained(SMALL), prompt, args.max_new_tokens)
    print(args.prompt + tokenizer.decode(tokens))
    print(f"\n{len(tokens)} tokens from {passes} passes of the large model.")
    greedy = jf.generate(params, prompt, cfg, max_new_tokens=args.max_new_tokens).tolist()
    print(f"The same as its greedy tokens: {tokens == greedy}")
