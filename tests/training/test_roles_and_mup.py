"""`roles`, what reads them, and muP's rules against a worked example."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import close, make

import jaxformer as jf
from jaxformer import training
from jaxformer.interop.nnx import Transformer

BASE = jf.Config(d_model=16, num_heads=2, head_dim=8, num_layers=2, vocab_size=11, causal=True, norm_placement="pre")
WIDE = BASE.replace(d_model=64, num_heads=8)


def by_path(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


class Own(jf.Part):
    inner: jf.FeedForwardParams
    plain: jax.Array
    by_head: jax.Array
    gains: jax.Array = jf.field(None, "embed", role="vector")
    matrices: jax.Array = jf.field(role="matrix")
    memory: jf.Linear = jf.field(role="embedding")

    def __call__(self, h, *, site):
        return site.apply(self.inner, h)


def with_own(cfg):
    def own(ffn):
        square = np.eye(4, dtype=np.float32) + 1
        return Own(ffn, square, np.stack([square] * 2), np.ones((3, 16), np.float32), np.stack([square] * 2), ffn.up)

    return jf.modify(make(jf.init_transformer, cfg), "stack.blocks.*.ffn", own)


@pytest.mark.parametrize("scan", [False, True])
def test_roles_and_what_reads_them(scan):
    params = with_own(BASE.replace(scan_layers=scan, mixer="mamba2"))
    layer = "stack.blocks." if scan else "stack.blocks.1."
    expected = {  # The role, and whether it gets Muon.
        "embedding.tokens": ("embedding", False),
        "head.kernel": ("head", False),
        "head.bias": ("vector", False),
        layer + "attention.query.kernel": ("matrix", True),
        layer + "attention.query.bias": ("vector", False),
        layer + "attention.query_conv.filters": ("embedding", False),
        layer + "attention.log_rate": ("vector", False),
        layer + "ffn.plain": ("matrix", True),
        layer + "ffn.by_head": ("matrix", False),
        layer + "ffn.gains": ("vector", False),
        layer + "ffn.matrices": ("matrix", True),
        layer + "ffn.memory.kernel": ("embedding", False),
        layer + "ffn.memory.bias": ("vector", False),
    }
    roles, decayed = by_path(jf.roles(params)), by_path(training.weight_decay_mask(params))
    of_muon = by_path(jax.eval_shape(training.muon(0.1).init, params).inner_states["muon"])
    for path, (role, gets_muon) in expected.items():
        assert (roles[path], decayed[path]) == (role, role != "vector"), path
        assert any(name.endswith(path) for name in of_muon) == gets_muon, path


def test_roles_as_labels_for_optax():
    params = make(jf.init_block, BASE.replace(num_experts=2, active_experts=1))
    optimizer = optax.partition({"matrix": optax.scale(2), "vector": optax.scale(3)}, jf.roles)
    steps, _ = optimizer.update(params, optimizer.init(params))
    close((steps.ffn.up, steps.ffn_norm.scale), (2 * params.ffn.up, 3 * params.ffn_norm.scale))


def test_a_declared_role_lasts_in_an_nnx_state():
    ffn = jf.roles(nnx.state(Transformer(BASE, params=with_own(BASE)))).stack.blocks[0].ffn
    found = jax.tree.leaves([ffn.own_gains, ffn.own_plain, ffn.own_memory_kernel, ffn.own_memory_bias])
    assert found == ["vector", "matrix", "embedding", "vector"]


def test_an_unknown_role():
    with pytest.raises(ValueError, match="role must be one of"):
        jf.field(role="bias")


def factors(cfg, small=BASE, **options):
    """The new config, and for each array the factors on its start and on its rate."""
    ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), make(jf.init_transformer, cfg))
    params, cfg, scale = training.mup(
        ones, cfg, jax.eval_shape(jf.init_transformer, jax.random.key(0), small), **options
    )
    rates = by_path(scale.update(ones, scale.init(ones))[0])
    return cfg, {path: (float(x.mean()), float(rates[path].mean())) for path, x in by_path(params).items()}


@pytest.mark.parametrize("settings", [{}, {"head_dim": None, "layer_pattern": ({"mixer": "latent"}, {"window": 3})}])
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_nothing_changes_at_the_size_of_the_base(settings, optimizer):
    cfg = BASE.replace(tie_embeddings=True, **settings)
    new, found = factors(cfg, cfg, optimizer=optimizer)
    assert new == cfg and set(found.values()) == {(1, 1)}


@pytest.mark.parametrize(("optimizer", "hidden_rate"), [("adam", 1 / 4), ("muon", 1)])
@pytest.mark.parametrize("scan", [False, True])
def test_four_times_as_wide_and_three_times_as_deep(optimizer, hidden_rate, scan):
    cfg = WIDE.replace(num_layers=6, scan_layers=scan)
    new, found = factors(cfg, BASE.replace(scan_layers=scan), optimizer=optimizer)
    assert new == cfg.replace(logit_scale=1 / 4, residual_scale=1 / 3)
    assert found.pop("head.kernel") == (2, 1)  # Its deviation was in proportion to 1 / √d_model.
    assert found == {path: (1, hidden_rate if path.endswith("kernel") else 1) for path in found}


def test_a_router_is_an_output_layer_and_a_tied_table_keeps_its_deviation():
    settings = {"num_experts": 4, "active_experts": 2, "tie_embeddings": True, "head_dim": 100, "d_ff": 8}
    small = BASE.replace(**settings, d_model=100, num_heads=1)
    _, found = factors(small.replace(d_model=400, num_heads=4, d_ff=32), small)
    assert found["stack.blocks.0.ffn.router.kernel"] == (1 / 2, 1 / 4)
    assert found["stack.blocks.0.ffn.down"] == (1, 1 / 4)
    assert found["embedding.tokens"] == (pytest.approx(0.02 / 0.005), 1)


def test_scores_shrink_with_a_growing_head_in_each_kind_of_layer_and_in_an_encoder():
    def of_width(width):
        plain = BASE.replace(d_model=width, head_dim=None)
        pattern = ({"residual_scale": 0.5}, {"mixer": "mamba2"}, {"mixer": "latent"})
        return plain.replace(num_layers=3 * width // 16, layer_pattern=pattern, encoder=plain.replace(causal=False))

    new, _ = factors(of_width(64), of_width(16))
    scales = [new.for_layer(index).attention_scale for index in (0, 2)]
    assert scales == pytest.approx([8**0.5 / 32, 12**0.5 / 48]) and new.encoder.attention_scale == scales[0]
    assert [new.for_layer(index).residual_scale for index in range(3)] == [1 / 8, 1 / 4, 1 / 4]


@pytest.mark.parametrize(("heads", "scale"), [(4, None), (2, 8**0.5 / 16)])
def test_where_heads_may_be_more_or_wider_the_bases_config_decides(heads, scale):
    cfg = BASE.replace(d_model=32, num_heads=heads, head_dim=None)
    with pytest.raises(ValueError, match="Give base_cfg="):
        factors(cfg)
    for each in (cfg, cfg.replace(head_dim=cfg.head_size)):
        assert factors(each, base_cfg=BASE)[0].attention_scale == pytest.approx(scale)


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (WIDE.replace(gated=True), r"base has no array like stack\.blocks\.0\.ffn\.gate"),
        (WIDE.replace(scan_layers=True), "the same scan_layers"),
        (BASE.replace(d_model=256, num_heads=32, head_dim=None), r"state cfg\.head_dim"),
        (WIDE.replace(num_heads=2, head_dim=32), r"set cfg\.head_dim=None"),
    ],
)
def test_a_base_that_does_not_fit(cfg, message):
    with pytest.raises(ValueError, match=message):
        factors(cfg)


class ByHead(jf.Part):
    into: jax.Array = jf.field("embed", "heads", None)
    back: jax.Array = jf.field("heads", None, "embed")
    undeclared: jax.Array | None = None


def rates_with(part):
    """Of the arrays of `part(width)`, in the head's slot, at four times the width."""
    base, params = (make(jf.init_transformer, cfg).replace(head=part(cfg.d_model)) for cfg in (BASE, WIDE))
    ones = jax.tree.map(np.ones_like, params)
    return [float(x.mean()) for x in jax.tree.leaves(training.mup(params, WIDE, base)[2].update(ones, None)[0].head)]


def test_arrays_with_three_axes():
    assert rates_with(lambda d: ByHead(np.ones((d, 2, 8)), np.ones((d // 8, 8, d)))) == [1 / 4, 1 / 4]
    with pytest.raises(ValueError, match=r"which axes of head\.undeclared"):
        rates_with(lambda d: ByHead(None, None, np.ones((d, 2, 8))))


@pytest.mark.torch
def test_equinox_has_its_outputs_first():
    import equinox as eqx

    assert rates_with(lambda d: jf.per_token(eqx.nn.Linear(d, 11, key=jax.random.key(0)))) == [1 / 4, 1]


@pytest.mark.parametrize("scan", [False, True])
def test_any_number_of_names_in_a_path(scan):
    cfg = BASE.replace(scan_layers=scan, layer_pattern=({"mixer": "mamba2"}, {}), cross_attention=True)
    params, seen = make(jf.init_transformer, cfg), []

    def zeros(part):
        seen.append(jax.tree.leaves(part)[0].ndim)
        return jax.tree.map(np.zeros_like, part)

    def zeroed(path):
        seen.clear()
        return {name for name, x in by_path(jf.modify(params, path, zeros)).items() if not jnp.any(x)}

    names = by_path(params)
    assert zeroed("stack.**.out") == {name for name in names if ".out." in name} and seen == [2] * 4
    assert zeroed("**.attention.gate") == {name for name in names if ".attention.gate." in name} and seen == [2]
    assert zeroed("**.head.**.bias") == {"head.bias"}
    assert zeroed("stack.blocks.**") == {name for name in names if "blocks" in name}
    with pytest.raises(ValueError, match="nothing is at"):
        zeroed("**.sinks")
