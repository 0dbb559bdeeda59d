"""Blocks, stacks and whole models against float64 NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from flax import serialization, struct
from helpers import SCHEMES, SMALL, LoRA, close, make, normal, python, run_jitted, token_ids

import jaxformer as jf

KEY = jax.random.key(0)
VARIANTS = [
    {},
    {"norm_placement": "pre", "causal": True, "window": 3, "positions": "alibi"},
    {"norm": "rms", "gated": True, "activation": "silu", "use_bias": False, "positions": "rope", "num_kv_heads": 1},
    {"qk_norm": True, "head_dim": 6, "d_ff": 10, "norm_eps": 0.1, "remat": True, "backend": "tiled"},
]


class Block(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_equals_the_formulas_with_any_batch_axes(self):
        for changes in VARIANTS:
            cfg = jf.Config(d_model=16, num_heads=4, **changes)
            params, x = make(jf.init_block, cfg), normal(2, 3, 7, 16)
            expected = reference.block(params, x[1, 2], cfg)
            close(self.variant(jf.block)(params, x, cfg)[1, 2], expected)
            close(self.variant(jf.block)(params, x[1, 2], cfg), expected)


@pytest.mark.slow
def test_float64_agrees_to_twelve_digits():
    with jax.enable_x64():
        for positions in ("sinusoidal", "rope", "alibi"):
            cfg = SMALL.replace(param_dtype=np.float64, positions=positions, activation="gelu")
            params, tokens = make(jf.init_transformer, cfg), token_ids(9)
            close(jf.transformer(params, tokens, cfg), reference.transformer(params, tokens, cfg), 1e-12)


@pytest.mark.parametrize("positions", SCHEMES)
def test_transformer_alone_and_left_padded(positions):
    cfg = SMALL.replace(positions=positions, norm_placement="pre", tie_embeddings=positions == "learned")
    params, tokens, valid = make(jf.init_transformer, cfg), token_ids(2, 7), np.arange(7) >= np.array([[4], [0]])
    logits = jf.transformer(params, np.where(valid, tokens, -99), cfg, mask=jf.Mask(valid.astype(int)))
    close(logits[0], np.pad(reference.transformer(params, tokens[0, 4:], cfg), ((4, 0), (0, 0))))
    close(logits[1], reference.transformer(params, tokens[1], cfg))


def test_causality_seen_through_gradients():
    cfg = SMALL.replace(window=3)
    params = make(jf.init_block, cfg)
    reach = np.abs(run_jitted(jax.jacrev(lambda x: jf.block(params, x, cfg)[:, 0]), normal(6, 16))).sum(-1) > 0
    np.testing.assert_array_equal(reach, np.tri(6) - np.tri(6, k=-3))


def test_a_pre_norm_block_with_silent_sublayers_is_the_identity():
    cfg = SMALL.replace(norm_placement="pre")
    p, x = make(jf.init_block, cfg), normal(5, 16) + 5
    zero = jax.tree.map(np.zeros_like, p)
    p = p.replace(attention=p.attention.replace(out=zero.attention.out), ffn=p.ffn.replace(down=zero.ffn.down))
    np.testing.assert_array_equal(jf.block(p, x, cfg), x)


@pytest.mark.parametrize("placement", ["post", "pre"])
def test_the_public_parts_make_the_same_block(placement):
    cfg = SMALL.replace(norm_placement=placement)
    p, x, mask = make(jf.init_block, cfg), normal(5, 16), jf.Mask(np.arange(5) > 0)
    x[0] = np.nan
    h = jf.residual(
        p.attention_norm, x, lambda h: jf.multi_head_attention(p.attention, h, cfg, mask=mask), cfg, mask=mask
    )
    y = jf.residual(p.ffn_norm, h, lambda h: jf.feed_forward(p.ffn, h, cfg), cfg, mask=mask)
    close(y, np.pad(reference.block(p, x[1:], cfg), ((1, 0), (0, 0))))


@pytest.mark.slow
def test_looped_scanned_and_rematerialised_stacks_agree():
    cfg = SMALL.replace(dropout=0.2, attention_dropout=0.2, ffn_dropout=0.2, norm_placement="pre")
    looped, scanned = jf.init_stack(KEY, cfg), jf.init_stack(KEY, cfg.replace(scan_layers=True))
    chex.assert_trees_all_equal(jf.stack_layers(looped.blocks), scanned.blocks)
    chex.assert_trees_all_equal(jf.unstack_layers(scanned.blocks), looped.blocks)

    def run(params, cfg):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(jf.stack(params, x, cfg, key=KEY)).sum()))(normal(2, 5, 16))

    expected = run(looped, cfg)
    for scan, remat in [(True, False), (True, True), (False, True)]:
        close(run(scanned if scan else looped, cfg.replace(scan_layers=scan, remat=remat)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("given", "set_to"), [(jnp.bfloat16, None), (np.float32, jnp.bfloat16)])
def test_mixed_precision_through_rope_and_scan(given, set_to):
    cfg = SMALL.replace(positions="rope", dtype=set_to)
    params, x = make(jf.init_stack, cfg), normal(5, 16, dtype=given)
    stacked, scanning = params.replace(blocks=jf.stack_layers(params.blocks)), cfg.replace(scan_layers=True)

    def both_ways(params):
        y, pullback = jax.vjp(lambda p: jf.stack(p, x, scanning), params)
        return y, pullback(y)[0]

    y, grads = run_jitted(both_ways, stacked)
    assert y.dtype == jnp.bfloat16
    close(y, reference.stack(params, x, cfg), 4e-2)
    chex.assert_trees_all_equal_dtypes(grads, stacked)


def test_dropout_is_independent_per_example_layer_and_site():
    cfg = SMALL.replace(d_model=64, dropout=0.5, norm_placement="pre")
    params, x = make(jf.init_stack, cfg), np.tile(normal(32, 64), (4, 1, 1))
    _, seen = jf.trace(jf.stack, params, x, cfg, key=KEY, capture=["resid_pre", "resid_mid", "resid_post"])
    dropped = np.stack([seen["resid_pre"] == seen["resid_mid"], seen["resid_mid"] == seen["resid_post"]]).reshape(
        16, -1
    )
    assert np.abs(dropped.mean(-1) - 0.5).max() < 0.05
    assert np.abs(np.corrcoef(dropped) - np.eye(16)).max() < 0.1
    close(jf.stack(params, x, cfg)[0], reference.stack(params, x[0], cfg))


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["dropout", "attention_dropout", "ffn_dropout", "embedding_dropout"])
def test_each_rate_acts_only_with_a_key(rate):
    cfg = SMALL.replace(num_layers=1, **{rate: 0.5})
    params, tokens = make(jf.init_transformer, cfg), np.tile(token_ids(6), (2, 1))
    close(jf.transformer(params, tokens, cfg)[1], reference.transformer(params, tokens[0], cfg))
    assert not np.allclose(*jf.transformer(params, tokens, cfg, key=jax.random.PRNGKey(0)), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 8])
def test_initial_layers_differ_and_ignore_the_head_count(heads):
    blocks = jf.init_stack(KEY, jf.Config(d_model=64, num_heads=heads, num_layers=4)).blocks
    kernels = np.stack([part.kernel.ravel() for b in blocks for part in vars(b.attention).values() if part])
    np.testing.assert_allclose(kernels.var(-1), 1 / 64, rtol=0.1)
    assert np.abs(np.corrcoef(kernels) - np.eye(16)).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"tie_embeddings": True, "positions": "rope"}, {"tie_embeddings": True, "norm_placement": "pre"}]
)
def test_the_first_loss_is_near_chance(changes):
    cfg, tokens = (
        jf.Config(d_model=256, num_heads=4, vocab_size=50, causal=False, **changes),
        np.random.default_rng(0).integers(0, 50, (2, 8, 64)),
    )
    logits = jf.transformer(jf.init_transformer(KEY, cfg), tokens[0], cfg)
    assert abs(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1]).mean() - np.log(50)) < 0.15


def test_your_own_layers_and_absent_parts():
    class Doubling(struct.PyTreeNode):
        def __call__(self, x):
            return 2 * x

    p, x = make(jf.init_block, SMALL), normal(5, 16)
    lora = LoRA(p.attention.query, normal(16, 2) / 4, normal(2, 16) / 4)
    custom = p.replace(
        attention=p.attention.replace(query=lora), attention_norm=None, ffn=Doubling(), ffn_norm=jf.Norm(None, None)
    )
    h = x + reference.multi_head(p.attention.replace(query=lora.merged()), x, SMALL)
    close(jf.block(custom, x, SMALL), reference.norm(custom.ffn_norm, 3 * h))


def test_new_values_do_not_retrace():
    chex.clear_trace_counter()
    f, params = jax.jit(chex.assert_max_traces(jf.block, n=1)), make(jf.init_block, SMALL)
    for seed in range(3):
        cfg, mask = SMALL.replace(), jf.Mask(np.arange(5) > seed)
        y = np.asarray(f(params, normal(5, 16, seed=seed), cfg, mask=mask, key=jax.random.key(seed)))
        assert not y[seed].any() and y[seed + 1].any()


def test_params_serialise_with_flax():
    params = make(jf.init_transformer, SMALL)
    blank = jax.tree.map(np.zeros_like, params)
    chex.assert_trees_all_equal(serialization.from_bytes(blank, serialization.to_bytes(params)), params)


@pytest.mark.slow
def test_importing_changes_no_setting_and_touches_no_device():
    code = """
import sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import jaxformer
assert {name: jax.config.values[name] for name in before} == before and not xla_bridge.backends_are_initialized()
print(sorted({"torch", "transformers", "orbax", "matplotlib", "huggingface_hub"} & set(sys.modules)))
"""
    assert python("-c", code).stdout.strip() == "[]"
