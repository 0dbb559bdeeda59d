"""Bad input gets an error that names the cause. Under a trace, a bad value turns its own row NaN."""

import jax
import numpy as np
import pytest
from helpers import SMALL, close, make, normal, python, token_ids

import jaxformer as jf

CFG = SMALL.replace(positions="learned", vocab_size=16, max_len=16)
X, Q, TOKENS, ONES = normal(4, 4, 16), normal(4, 4, 4, 8), token_ids(4, 4), np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    "changes",
    [
        {"d_model": 0}, {"d_model": 16.0}, {"num_heads": 6}, {"num_kv_heads": 3}, {"num_layers": True}, {"window": 0},
        {"dropout": -0.1}, {"attention_dropout": float("nan")}, {"ffn_dropout": 1}, {"norm": "batch"}, {"causal": "no"},
        {"activation": "swish"}, {"backend": "flash"}, {"dtype": "int32"}, {"param_dtype": None}, {"norm_eps": -1},
        {"head_dim": 5, "positions": "rope"}, {"rope_scaling": {}}, {"head_activation": "swish"},
    ],
    ids=str,
)  # fmt: skip
def test_config_names_the_bad_field(changes):
    with pytest.raises((ValueError, TypeError), match=next(iter(changes))):
        SMALL.replace(**changes)


@pytest.mark.parametrize("name", ["d_model", "num_layers", "num_heads", "head_dim", "d_ff", "vocab_size", "max_len"])
def test_a_size_past_its_limit(name):
    with pytest.raises(ValueError, match=rf"{name} must be at most [\d,]+, which is jaxformer's limit"):
        CFG.replace(**{name: 10**9})


def test_equal_settings_hash_alike():
    assert len({SMALL.replace(dtype=x, d_ff=n) for x, n in [("float16", 8), (np.float16, np.int64(8))]}) == 1


def block(p, x=X, **options):
    return jf.block(p.stack.blocks[0], x, CFG, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: block(p, mask=ONES > 0), r"mask=Mask\(valid="),
        (lambda p: block(p, mask=jf.Mask(ONES)), r"Mask\(valid=m == 1\)"),
        (lambda p: block(p, mask=jf.Mask(pairs=np.where(np.tri(4), 0, -np.inf))), r"Mask\(pairs=m == 0\)"),
        (lambda p: block(p, mask=jf.Mask(TOKENS)), "only 0 and 1"),
        (lambda p: block(p, mask=jf.Mask(np.ones((4, 5), bool))), r"mask.valid.*\(4, 4\), got \(4, 5\)"),
        (lambda p: block(p, mask=jf.Mask(segments=np.array([1, 1, 2, 2]) << 32)), "agree in 32 bits"),
        (lambda p: jf.rope(Q, np.arange(4) + 2**40), "positions must be.*got 1099511627776"),
        (lambda p: jf.sinusoidal_encoding(np.arange(4) + 1.7e9, 4), "positions must be.*recent origin"),
        (lambda p: block(p, positions=np.arange(4) + 2**40), "positions must be"),
        (lambda p: jf.init_cache(CFG, 1, 2**31), "max_len must be at most"),
        (lambda p: jf.init_linear(jax.random.key(0), 10**10, 10**10), "d_in must be at most"),
        (lambda p: jf.which_backend(jf.attention, Q, Q, Q, platform="TPU"), "platform must be one of"),
        (lambda p: block(p, mask=jf.Mask(segments=ONES)), "segments must be an integer"),
        (lambda p: block(p, mask=jf.Mask(pairs=np.ones((4, 4, 4), bool))), "pairs.*ambiguous"),
        (lambda p: block(p, bias=normal(4, 4, 4)), "bias.*ambiguous"),
        (lambda p: block(p, bias=ONES > 0), "bias must be a floating"),
        (lambda p: block(p, positions=np.arange(4)), "nothing here reads positions"),
        (lambda p: block(p, X[..., :8]), r"d_model = 16, got \(4, 4, 8\)"),
        (lambda p: block(p, TOKENS), "x must be a floating"),
        (lambda p: block(p, X[:, :0]), "length of at least 1"),
        (lambda p: jf.block(p.stack, X, CFG), "BlockParams, got StackParams"),
        (lambda p: jf.block(p.stack.blocks[0], X, CFG.replace(num_kv_heads=4)), "key projection"),
        (lambda p: jf.stack(p.stack, X, CFG.replace(num_layers=3)), "2 layers, but cfg.num_layers is 3"),
        (lambda p: jf.stack(p.stack, X, CFG.replace(scan_layers=True)), "stack_layers"),
        (lambda p: block(jf.modify(p, "stack.blocks.0.attention.out", lambda _: None)), "attention.out must be a"),
        (lambda p: jf.feed_forward(None, X, CFG), "ffn must be a FeedForwardParams"),
        (lambda p: jf.multi_head_attention(None, X, CFG), "attention must be a"),
        (
            lambda p: jf.to_torch_state(
                jf.modify(p.stack.blocks[0], "attention.score", lambda _: jf.RelativeBias(ONES)),
                CFG.replace(num_kv_heads=None),
            ),
            "no slot for a custom layer",
        ),
        (lambda p: jf.unstack_layers(p.stack.blocks[0]), "layer axis"),
        (lambda p: jf.residual(None, X, lambda h: h[0], CFG), "sublayer must return"),
        (
            lambda p: jf.multi_head_attention(p.stack.blocks[0].attention, X, CFG, context_mask=jf.Mask()),
            "without context",
        ),
        (lambda p: jf.attention(Q, Q[:, :, :3], Q[:, :, :3]), "dividing q's heads"),
        (lambda p: jf.attention(Q, Q, Q.astype(np.float16)), "one dtype"),
        (lambda p: jf.attention(Q, Q, Q, dropout=float("nan")), "dropout"),
        (lambda p: jf.attention(Q, Q, Q, backend="cudnn"), "bfloat16 or float16"),
        (lambda p: jf.encode(p, ONES, CFG), "tokens must be an integer"),
        (lambda p: jf.encode(p, TOKENS, CFG, token_types=TOKENS), "no table of token types"),
        (lambda p: jf.encode(p, token_ids(17), CFG), "positions.*16"),
        (lambda p: jf.encode(p, TOKENS, CFG, positions=ONES), "integer"),
        (lambda p: jf.transformer(p.replace(head=None), TOKENS, CFG), "use encode"),
        (lambda p: jf.init_transformer(jax.random.key(0), CFG.replace(max_len=None)), "max_len"),
    ],
)
def test_the_message_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(make(jf.init_transformer, CFG))


@pytest.mark.parametrize("name", ["tokens", "positions"])
@pytest.mark.parametrize("bad", [16, -1])
def test_an_index_outside_its_table(name, bad):
    params, good = make(jf.init_transformer, CFG), {"tokens": TOKENS, "positions": np.tile(np.arange(4), (4, 1))}
    args = good | {name: good[name].copy()}
    args[name][1, 3] = bad
    with pytest.raises(ValueError, match=rf"{name} must lie in \[0, 16\).*got {bad}"):
        jf.transformer(params, cfg=CFG, **args)
    logits = np.asarray(jax.jit(jf.transformer)(params, cfg=CFG, **args))
    assert np.isnan(logits[1]).all()
    close(logits[[0, 2, 3]], np.asarray(jf.transformer(params, cfg=CFG, **good))[[0, 2, 3]])


@pytest.mark.slow
def test_masks_are_checked_under_python_dash_o():
    code = (
        "import numpy as np, jaxformer as jf; q = np.ones((2, 1, 4)); jf.attention(q, q, q, mask=jf.Mask(np.ones(2)))"
    )
    assert "Mask(valid=m == 1)" in python("-O", "-c", code, check=False).stderr
