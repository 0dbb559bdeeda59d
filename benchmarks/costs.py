"""What a feature costs, as its time ÷ that of the plain case beside it: in generation, the loss and experts."""

import argparse
import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from timing import describe, print_header, race, ratio, timer

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(
    d_model=512, num_heads=8, num_layers=4, vocab_size=8000, causal=True, positions="rope", norm_placement="pre"
)
KEY, PROMPT = jax.random.key(0), np.arange(16)[None]


def generating(cfg, count, **options):
    params = jf.init_transformer(KEY, cfg)
    return lambda: jf.generate(params, PROMPT, cfg, max_new_tokens=count, **options).block_until_ready()


def end_at_120(logits, tokens, step):
    return logits.at[..., 0].set(jnp.where(step == 119, 1e9, -1e9))


def room():
    """120 tokens with room for 8,000, against room for 120"""
    return [generating(CFG, count, eos_id=0, process=end_at_120) for count in (8000, 120)]


def window():
    """With a window of 64: 1,600 tokens, against 8 runs of 200"""
    long, short = (generating(CFG.replace(window=64, num_layers=2), count) for count in (1600, 200))
    return long, lambda: [short() for _ in range(8)]


def scanned():
    """64 tokens from a scanned stack, against a looped one"""
    return [generating(CFG.replace(scan_layers=scan), 64) for scan in (True, False)]


def top_p():
    """`top_p` at a vocabulary of 150,000, against sampling without it"""
    cfg = CFG.replace(d_model=128, num_layers=2, vocab_size=150_000)
    return [generating(cfg, 32, key=KEY, top_p=mass) for mass in (0.9, None)]


def bfloat16():
    """64 tokens from bfloat16 weights, against float32"""
    return [generating(CFG.replace(param_dtype=dtype), 64) for dtype in ("bfloat16", "float32")]


def gradient(fn, *args, has_aux=False):
    program = jax.jit(jax.grad(fn, has_aux=has_aux)).lower(*args).compile()

    def run():
        return jax.block_until_ready(program(*args))

    run.scratch = program.memory_analysis().temp_size_in_bytes
    return run


def loss():
    """The gradient of `model_loss` at 4,096 tokens, 128,000 classes and d_model 128, against `next_token_loss`"""
    cfg = CFG.replace(d_model=128, num_layers=1, vocab_size=128_000)
    params, tokens = jf.init_transformer(KEY, cfg), jax.random.randint(KEY, (4, 1024), 0, 128_000)
    return (
        gradient(lambda params, x: training.model_loss(params, x, cfg)[0], params, tokens),
        gradient(lambda params, x: training.next_token_loss(jf.transformer(params, x, cfg), x)[0], params, tokens),
    )


def experts():
    """The gradient of 2 of 8 experts at 2,048 tokens and d_model 512, against a dense FFN of the active size"""

    def energy(cfg, inputs):
        return (jf.feed_forward(*inputs, cfg) ** 2).sum()

    x, both = (
        jax.random.normal(KEY, (2048, 512)),
        (CFG.replace(num_experts=8, active_experts=2), CFG.replace(d_ff=4096)),
    )
    return [gradient(functools.partial(energy, cfg), (jf.init_feed_forward(KEY, cfg), x)) for cfg in both]


def with_and_without_resets(cfg, length, room):
    """An agent's segment, from a cache that is half full. An episode ends every 16 tokens or so."""
    cfg = cfg.replace(d_model=128, num_heads=4, num_layers=2, vocab_size=None)
    params, x = jf.init_stack(KEY, cfg), jax.random.normal(KEY, (16, length, 128))
    cache = jf.init_cache(cfg, 16, room, rolling=True)
    cache = jf.decode_stack(params, jax.random.normal(KEY, (16, room // 2, 128)), cfg, cache)[1]

    def energy(params, x, cache, reset):
        y, cache = jf.decode_stack(params, x, cfg, cache, reset=reset)
        return (y**2).sum(), cache

    reset = jax.random.bernoulli(KEY, 1 / 16, (16, length))
    return [gradient(energy, params, x, cache, each, has_aux=True) for each in (reset, None)]


def resets():
    """The gradient of 16 segments of 128 tokens with `reset=`, from a cache of 256, against none"""
    return with_and_without_resets(CFG, 128, 256)


def short_resets():
    """The same for segments of 16 tokens, from a cache of 32"""
    return with_and_without_resets(CFG, 16, 32)


def hybrid_resets():
    """The same for 128 tokens in Gated DeltaNet and a window of 64"""
    return with_and_without_resets(CFG.replace(layer_pattern=({"mixer": "gated_delta"}, {"window": 64})), 128, 256)


FEATURES = room, window, scanned, top_p, bfloat16, loss, experts, resets, short_resets, hybrid_resets
CASES = {case.__name__: case for case in FEATURES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(describe(), end="\n\n")
    print_header("case", "ms", "÷ the plain case", "scratch, MB")
    for case in map(CASES.get, args.cases):
        feature, plain = case()
        times = race({"feature": timer(feature), "plain": timer(plain)}, args.rounds)
        scratch = " against ".join(f"{run.scratch / 1e6:,.0f}" for run in (feature, plain) if hasattr(run, "scratch"))
        cells = f"{statistics.median(times['feature']) * 1e3:.0f}", f"{ratio(times, ['feature'], 'plain'):.2f}", scratch
        print("|", " | ".join([case.__doc__, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
