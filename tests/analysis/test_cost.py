"""`cost` against formulas, and against PyTorch's counter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import example
from jax import lax

import jaxformer as jf

D, HEADS, WIDTH, FF, VOCAB, T = 48, 4, 12, 80, 50, 200
CFG = jf.Config(d_model=D, num_heads=HEADS, d_ff=FF, vocab_size=VOCAB, causal=True, use_bias=False, positions="none")
KEY, FFN, HEAD, PROJECTIONS = jax.random.key(0), 4 * D * FF, 2 * D * VOCAB, 8 * D * D


def shapes(cfg, change=lambda params: params, init=jf.init_transformer):
    return jax.eval_shape(lambda: change(init(KEY, cfg)))


def keys_seen(length=T, causal=True, window=None, every=1):
    """By each query, on average."""
    query, key = np.ogrid[:length, :length]
    return (
        ((key <= query) | (not causal)) & (abs(query - key) < (window or length)) & ((key + 1) % every == 0)
    ).sum() / length


def with_mixer(part, cfg=CFG, **options):
    params = shapes(cfg, lambda params: jf.modify(params, "stack.blocks.*.attention", part))
    found = jf.cost(params, cfg, length=T, **options)
    return found.flops - FFN - HEAD, found


# The mixer's FLOPs for each token, and the numbers that it keeps. A convolution keeps 3 tokens, or 2 in ShortConv.
MIXERS = {
    "attention": ({}, PROJECTIONS + 4 * D * keys_seen(), 2 * T * D),
    "grouped": ({"num_kv_heads": 1}, 4 * D * (D + WIDTH) + 4 * D * keys_seen(), 2 * T * WIDTH),
    "window": ({"window": 30}, PROJECTIONS + 4 * D * keys_seen(window=30), 2 * 30 * D),
    "wide window": ({"window": 999, "positions": "alibi"}, PROJECTIONS + 4 * D * keys_seen(), 2 * T * D),
    "latent": (  # A latent of 24, and 6 rotary channels.
        {"mixer": "latent", "positions": "rope"},
        2 * D * (D + HEADS * 6 + 24 + 6 + D) + 4 * 24 * D + 2 * HEADS * (2 * WIDTH + 6) * keys_seen(),
        T * (24 + 6),
    ),
    "gated delta": ({"mixer": "gated_delta"}, 10 * D * D + 4 * D * HEADS + 6 * D * WIDTH, D * WIDTH + 3 * 3 * D),
    "mamba2": (  # 8 heads, and a state of 24.
        {"mixer": "mamba2"}, 12 * D * D + 2 * D * (2 * 24 + 8) + 4 * 2 * D * 24, 2 * D * 24 + 3 * (2 * D + 2 * 24),
    ),
    "conv": ({"mixer": "conv"}, PROJECTIONS, 2 * D),
}  # fmt: skip


@pytest.mark.parametrize("name", MIXERS)
def test_each_mixer_against_its_formula(name):
    settings, flops, numbers = MIXERS[name]
    params = shapes(cfg := CFG.replace(num_layers=3, **settings))
    found = jf.cost(params, cfg, length=T)
    assert found.flops == pytest.approx(3 * (flops + FFN) + HEAD, rel=1e-12)
    assert found.state_bytes == 3 * 4 * numbers
    assert found.params == sum(x.size for x in jax.tree.leaves(params)) == sum(row.params for row in found.rows)
    mixer = next(row for row in found.rows if row.path == "stack.blocks.*.attention")
    assert (mixer.flops, mixer.state_bytes) == (pytest.approx(3 * flops), found.state_bytes)


def test_experts_count_those_chosen_and_quantized_weights_count_whole():
    params = shapes(cfg := CFG.replace(num_experts=16, active_experts=2, gated=True))
    found, small = (
        jf.cost(params, cfg, length=T),
        jf.cost(jax.eval_shape(lambda p: jf.quantize(p, bits=4), params), cfg, length=T),
    )
    assert found.flops == pytest.approx(MIXERS["attention"][1] + 2 * D * 16 + 2 * 6 * D * FF + HEAD)
    assert (small.params, small.flops) == (found.params, found.flops)


@pytest.mark.parametrize(
    "changes", [{"scan_layers": True, "remat": True}, {"backend": "cudnn"}, {"backend": lambda q, k, v, **_: q}]
)
def test_a_hybrid_costs_the_same_however_it_runs(changes):
    cfg = CFG.replace(num_layers=4, layer_pattern=({"window": 30}, {"mixer": "mamba2"}, {}))
    plain, other = (jf.cost(shapes(each), each, length=T) for each in (cfg, cfg.replace(**changes)))
    assert plain.state_bytes == 4 * (2 * MIXERS["window"][2] + MIXERS["mamba2"][2] + MIXERS["attention"][2])
    assert str(plain) == str(other) and "Mamba2" in str(plain)


def test_at_a_real_size_and_under_a_mesh():
    cfg = jf.Config(
        d_model=4096, num_heads=32, num_kv_heads=8, num_layers=32, d_ff=14336, gated=True, vocab_size=128256,
        causal=True, use_bias=False, norm="rms", norm_placement="pre", param_dtype=jnp.bfloat16, scan_layers=True,
    )  # fmt: skip
    params = shapes(cfg)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        found = jf.cost(params, cfg, length=2**17)
    assert found.params == 8_030_261_248 and found.state_bytes == 16 * 2**30  # Llama 3.1 8B's
    assert found.flops == 2 * (found.params - 128256 * 4096 - 65 * 4096) + 32 * 2 * 4096 * (2**17 + 1)


def test_an_encoder_has_flops_but_no_state():
    cfg = CFG.replace(causal=False, window=30)
    found = jf.cost(shapes(cfg, init=jf.init_block), cfg, length=T)
    assert found.flops == pytest.approx(PROJECTIONS + 4 * D * keys_seen(causal=False, window=30) + FFN)
    with pytest.raises(ValueError, match=r"state_bytes: it is not causal"):
        _ = found.state_bytes


def test_an_encoder_decoder_with_audio():
    cfg = CFG.replace(encoder=CFG.replace(causal=False))
    frames = jf.Frames(jnp.ones((3, 5, D)), None, jnp.ones((3, D, D)), None)
    params = shapes(cfg, lambda params: jf.modify(params, "encoder.embedding", lambda _: frames))
    found = jf.cost(params, cfg, length=T, inputs=jax.ShapeDtypeStruct((60, 5), jnp.float32))
    encoder = 60 * 6 * 5 * D + 30 * (6 * D * D + PROJECTIONS + 4 * D * 30 + FFN)
    cross = 30 * 4 * D * D + T * (4 * D * D + 4 * D * 30)
    assert found.flops == pytest.approx((encoder + cross) / T + MIXERS["attention"][1] + FFN + HEAD)
    assert found.state_bytes == 4 * 2 * D * (T + 30)
    assert jf.cost(params, cfg, length=T).state_bytes == 4 * 2 * D * 2 * T


def test_patches():
    cfg, patches = CFG.replace(causal=False), jf.Patches(jnp.ones((4, 4, 3, D)), class_token=jnp.ones(D))
    found = jf.cost(shapes(cfg, lambda params: params.replace(embedding=patches, head=None)), cfg, length=13)
    assert found.flops == pytest.approx(12 / 13 * 2 * 48 * D + PROJECTIONS + 4 * D * 13 + FFN)


class Own(jf.Part):
    w: jax.Array
    fn: object = jf.field(static=True)

    def __call__(self, h, *, site):
        return self.fn(self.w, h, site)


def own(fn):
    return lambda _: Own(jnp.ones((D, D)), fn)


def softmax_by_hand(every):
    def one(q, k, visible):
        return jnp.where(visible, k @ q, 0) @ k

    return lambda w, h, site: site.map_queries(lambda q, k, visible: one(q @ w, k, visible), h, h, every=every)


def attends_twice(w, h, site):
    with site.apart():
        return jax.vmap(lambda x: jf.attention(x, x, x, causal=True))(jnp.stack([h, h])[..., None, :]).sum((0, -2))


def two_writes(w, h, site):
    both = jnp.stack([h, h], axis=-2)[..., None, :]
    return site.linear_attention(h[..., None, :], both, both, beta=both[..., 0])[..., 0, :]


OWN = {
    "site.scan": (lambda w, h, site: site.scan(lambda s, x: (s @ w + x, s), jnp.zeros(D), h), 2 * D * D, D),
    "fori_loop": (lambda w, h, site: lax.fori_loop(0, 7, lambda _, h: h @ w, h), 14 * D * D, 0),
    "cond": (lambda w, h, site: lax.cond(w[0, 0] > 0, lambda: h @ w, lambda: -h @ w), 2 * D * D, 0),
    "grad": (lambda w, h, site: jax.grad(lambda h: jnp.tanh(h @ w).sum())(h), 4 * D * D, 0),
    "map_queries": (softmax_by_hand(1), 2 * D * D + 4 * D * keys_seen(), T * D),
    "every third": (softmax_by_hand(3), 2 * D * D + 4 * D * keys_seen(every=3), 67 * D),
    "vmap": (attends_twice, 8 * D * keys_seen(), 0),
    "two writes": (two_writes, 10 * D * D, D * D),
    "convolution": (lambda w, h, site: lax.conv(h.T[None], jnp.stack([w] * 3, -1), (1,), "SAME")[0].T, 6 * D * D, 0),
}


@pytest.mark.parametrize("name", OWN)
def test_users_parts(name):
    fn, flops, numbers = OWN[name]
    found, report = with_mixer(own(fn))
    assert found == pytest.approx(flops)
    if numbers:
        assert report.state_bytes == 4 * numbers
    else:
        with pytest.raises(ValueError, match="the Own keeps nothing through its site"):
            _ = report.state_bytes


def test_an_example_with_no_softmax_costs_what_attention_does():
    flops, report = with_mixer(example("stick_breaking").StickBreaking)
    assert (flops, report.state_bytes) == (pytest.approx(MIXERS["attention"][1]), 4 * MIXERS["attention"][2])


def test_a_function_of_the_best_few_keys():
    def best_eight(w, h, site):
        return site.map_queries(lambda q, k, visible: (k[: min(8, len(k))] @ w).sum(0), h, h)

    assert with_mixer(own(best_eight))[0] == pytest.approx(2 * D * D * keys_seen(window=8), rel=0.01)


def test_one_layer_that_mixes_tokens_by_itself_has_no_known_state():
    def change(params):
        return jf.modify(params, "stack.blocks.1.attention", own(lambda w, h, site: h.cumsum(-2)))

    with pytest.raises(ValueError, match="keeps nothing through its site"):
        _ = jf.cost(shapes(cfg := CFG.replace(num_layers=2), change), cfg, length=T).state_bytes


def test_inputs_must_be_one_sequence_of_that_length():
    with pytest.raises(ValueError, match=r"one sequence of length=200 tokens.*\(8, 200\)"):
        jf.cost(shapes(CFG), CFG, length=T, inputs=np.zeros((8, T), np.int32))


def with_pairs(w, h, site):
    with site.apart():
        return jf.attention(*[h[:, None]] * 3, mask=jf.Mask(pairs=h[:, :1] > h[:, 0]))[:, 0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, h, site: lax.while_loop(lambda h: h.sum() < 9, lambda h: h @ w, h), "Own in 'attention'.*while"),
        (lambda w, h, site: lax.cond(w[0, 0] > 0, lambda: h @ w, lambda: h), "its cond"),
        (lambda w, h, site: jnp.fft.fft(h).real, "fft"),
        (lambda w, h, site: jnp.linalg.solve(w, h.T).T, "lu|solve"),
        (lambda w, h, site: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(h.shape, h.dtype), h), "pure_callback"),
        (with_pairs, "attention with pairs"),
    ],
)
def test_what_cannot_be_counted_is_an_error(fn, message):
    with pytest.raises(ValueError, match=f"cost cannot count .*({message})"):
        with_mixer(own(fn))


def test_counting_leaves_no_stand_in_behind():
    cfg = CFG.replace(mixer="gated_delta")
    params, tokens = shapes(cfg), jnp.zeros(T, jnp.int32)
    jf.cost(params, cfg, length=T)
    assert "scan" in str(jax.make_jaxpr(jf.transformer)(params, tokens, cfg))


@pytest.mark.torch
@pytest.mark.download
def test_against_pytorchs_counter_on_a_published_model():
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        cache = model(torch.zeros((1, 64), dtype=int)).past_key_values
    params, cfg = jf.from_pretrained(name)
    # PyTorch multiplies the hidden pairs too.
    assert jf.cost(params, cfg.replace(causal=False), length=64).flops * 64 == counter.get_total_flops()
    found = jf.cost(params, cfg, length=64)
    assert found.params == model.num_parameters()
    assert found.state_bytes == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
