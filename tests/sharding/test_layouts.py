"""Layouts on 8 CPU devices, with Explicit and with Auto mesh axes."""

import functools
import math
import re

import jax
import numpy as np
import optax
import pytest
from cudnn_stand_in import cudnn_or_stand_in
from helpers import SMALL, close, compile_fully, make, normal, pieces, slow, token_ids, uncached
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs 8 CPU devices as the default")
CFG = SMALL.replace(
    d_model=32, max_len=20, positions="rope", norm_placement="pre", gated=True, qk_norm=True, backend="tiled"
)
LAYOUTS = {
    "data": ((8, 1), {}),
    "fsdp": ((8, 1), {"fsdp": "data"}),
    "tensor": ((4, 2), {"tensor": "model"}),
    "both": ((4, 2), {"fsdp": "data", "tensor": "model"}),
}
BATCH, LENGTH = 24, 11  # Sizes that no weight has, so that activations can be told in the compiled program.
either_kind = pytest.mark.parametrize("kind", [AxisType.Explicit, slow(AxisType.Auto)], ids=["explicit", "auto"])


def mesh_of(shape, kind=AxisType.Explicit):
    return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=jax.devices()[: math.prod(shape)])


def loss(params, tokens, mask, cfg):
    return training.next_token_loss(jf.transformer(params, tokens, cfg, mask=mask), tokens, mask=mask)[0]


def batch():
    rng = np.random.default_rng(0)
    return token_ids(BATCH, LENGTH), jf.Mask(
        rng.random((BATCH, LENGTH)) > 0.2, np.sort(rng.integers(0, 2, (BATCH, LENGTH)))
    )


@functools.cache
def on_one_device(cfg):
    """The loss with its gradients, and the text of the program."""
    args = make(jf.init_transformer, cfg), *batch(), cfg
    compiled = compile_fully(jax.jit(jax.value_and_grad(loss)).lower(*args))
    return compiled(*args), compiled.as_text()


def collectives(text, name):
    return re.findall(rf"= (.*?) {name}(?:-start)?\(", text)


@either_kind
@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("both", {"num_layers": 1}),
        *(slow(name, {}) for name in LAYOUTS),
        slow("both", {"scan_layers": True, "remat": True, "positions": "alibi", "backend": "dense"}),
        slow("fsdp", {"scan_layers": True, "positions": "learned", "tie_embeddings": True, "norm_placement": "post"}),
        slow("both", {"num_kv_heads": 1, "num_layers": 1}),
        slow("both", {"backend": "splash", "num_layers": 1}),
    ],
    ids=str,
)
def test_loss_and_gradients_equal_one_device_with_no_gather_of_the_batch(kind, layout, changes):
    cfg, (shape, axes) = CFG.replace(**changes), LAYOUTS[layout]
    mesh, params = mesh_of(shape, kind), make(jf.init_transformer, cfg)
    expected, unsplit_program = on_one_device(cfg)
    with jax.set_mesh(mesh):
        args = (
            jax.device_put(params, jf.partition_specs(params, cfg, mesh, **axes)),
            *jax.device_put(batch(), P("data")),
            cfg,
        )
        compiled = compile_fully(jax.jit(jax.value_and_grad(loss)).lower(*args))
        value, grads = compiled(*args)
    close(value, expected[0])
    close(grads, expected[1])
    whole_batch = rf"\[{BATCH},|\[{BATCH * LENGTH},"
    assert re.search(rf"f32(?:{whole_batch})", unsplit_program)
    assert "fsdp" not in axes or collectives(compiled.as_text(), "all-gather")  # Of the weights.
    assert not [shape for shape in collectives(compiled.as_text(), "all-gather") if re.search(whole_batch, shape)]
    assert not re.search(rf"f32(?:{whole_batch})", compiled.as_text())


@pytest.fixture
def warns_of_rematerialising(capfd):
    """Whether the compiler says that it has to make an array whole in order to split it another way."""

    def compile_and_listen(fn, *args):
        capfd.readouterr()
        with uncached():
            compile_fully(jax.jit(fn).lower(*args))
        return "rematerialization" in capfd.readouterr().err

    return compile_and_listen


def test_the_compiler_is_heard_when_it_rematerialises(warns_of_rematerialising):
    def split_another_way(x):
        return jax.lax.with_sharding_constraint(2 * x, P(None, ("model", "data")))

    with jax.set_mesh(mesh_of((3, 2), AxisType.Auto)):
        x = jax.device_put(normal(6, 6, 6), P("data", None, "model"))
        for _ in range(2):  # The second lambda is new to jit, but the cache on disk could answer for it.
            assert warns_of_rematerialising(lambda x: split_another_way(x), x)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["plain", "with a transform"])
def test_a_three_by_two_auto_mesh_rematerialises_nothing(warns_of_rematerialising, head):
    cfg = jf.Config(d_model=192, num_heads=4, vocab_size=13, causal=True)
    params = make(jf.init_transformer, cfg)
    if head != "plain":
        params = params.replace(head=params.head.replace(transform=params.stack.blocks[0].attention.out))
    with jax.set_mesh(mesh := mesh_of((3, 2), AxisType.Auto)):
        params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        tokens = jax.device_put(token_ids(3, 16), P("data"))
        assert not warns_of_rematerialising(jax.grad(loss), params, tokens, None, cfg)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("layout", ["tensor", slow("both")])
def test_tensor_parallelism_takes_two_all_reduces_per_block(kind, layout):
    (shape, axes), params = LAYOUTS[layout], make(jf.init_stack, CFG)
    with jax.set_mesh(mesh := mesh_of(shape, kind)):
        params = jax.device_put(params, jf.partition_specs(params, CFG, mesh, **axes))
        x = jax.device_put(normal(BATCH, LENGTH, 32), P("data"))
        text = compile_fully(jax.jit(jf.stack).lower(params, x, CFG)).as_text()
    assert len(collectives(text, "all-reduce")) == 2 * CFG.num_layers
    assert bool(collectives(text, "all-gather")) == (layout == "both")


@pytest.mark.slow
@either_kind
@pytest.mark.parametrize(("scan", "rows", "positions"), [(False, 4, "alibi"), (True, 4, "rope"), (False, 1, "learned")])
def test_generation_on_a_mesh(kind, scan, rows, positions):
    cfg = CFG.replace(scan_layers=scan, positions=positions, backend="auto")
    params, prompt, valid = make(jf.init_transformer, cfg), token_ids(rows, 5), np.arange(5) >= np.arange(rows)[:, None]

    def run(params, prompt, valid):
        options = {"key": jax.random.key(0), "top_k": 5, "top_p": 0.9, "eos_id": 3, "mask": jf.Mask(valid)}
        logits, _ = jf.decode(params, prompt, cfg, jf.init_cache(cfg, rows, 6), mask=jf.Mask(valid))
        return logits, jf.generate(params, prompt, cfg, max_new_tokens=4, **options)

    expected = run(params, prompt, valid)
    with jax.set_mesh(mesh := mesh_of((4, 2), kind)):
        params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        found = run(params, *jax.device_put((prompt, valid), P("data") if rows > 1 else P()))
    close(found, expected)
    assert pieces(params.embedding.tokens) == 8 and pieces(found[0]) >= rows


@pytest.mark.slow
@either_kind
def test_dropout_tracing_and_cudnn_on_a_mesh_that_is_not_set(kind):
    cfg = CFG.replace(dropout=0.2, attention_dropout=0.2, ffn_dropout=0.2, num_layers=1)
    params, tokens, mesh = make(jf.init_transformer, cfg), token_ids(8, 6), mesh_of((4, 2), kind)

    def run(params, tokens):
        with cudnn_or_stand_in():
            fused = jf.transformer(params, tokens, cfg.replace(backend="cudnn", dtype="float16"))
        return fused, jf.trace(jf.transformer, params, tokens, cfg, key=jax.random.key(0), capture=["pattern"])

    specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"), P("data")
    sharded = run(*jax.device_put((params, tokens), jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)))
    for ours, expected, tolerance in zip(sharded, run(params, tokens), (1e-2, 1e-5), strict=True):
        close(ours, expected, tolerance)
    assert all(pieces(x) >= 4 for x in jax.tree.leaves(sharded))


def test_params_are_made_sharded():
    key, mesh = jax.random.key(0), mesh_of((4, 2), AxisType.Explicit)
    params = jf.init_sharded(jf.init_feed_forward, key, CFG, mesh, fsdp="data", tensor="model")
    close(params, jf.init_feed_forward(key, CFG), 1e-7)
    assert {pieces(x) for x in jax.tree.leaves(params) if x.ndim == 2} == {8}


@pytest.mark.slow
@either_kind
@pytest.mark.parametrize(("devices", "scan"), [(2, False), (8, True)])
def test_state_is_made_sharded_and_falls_as_one_over_devices(kind, devices, scan):
    cfg, optimizer = CFG.replace(vocab_size=16, scan_layers=scan, num_layers=1), optax.adam(1e-3)
    params = jf.init_sharded(
        jf.init_transformer, jax.random.key(0), cfg, mesh := mesh_of((devices, 1), kind), fsdp="data"
    )
    close(params, jf.init_transformer(jax.random.key(0), cfg), 1e-7)
    with jax.set_mesh(mesh):
        state = training.init_state(params, optimizer, jax.random.key(1))
        step = training.make_step(lambda p, b, _: loss(p, b, None, cfg), optimizer, microbatches=3)
        state, metrics = step(state, jax.device_put(token_ids(BATCH, LENGTH), P("data")))
    arrays = [x for x in jax.tree.leaves((state.params, state.opt_state)) if x.ndim]
    assert metrics["finite"] and all(x.addressable_shards[0].data.nbytes * devices == x.nbytes for x in arrays)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "backend"), [((4, 1), "dense"), ((4, 2), "tiled"), ((4,), "tiled")])
def test_vmap_over_a_sharded_axis_and_a_sharded_length(shape, backend):
    cfg = CFG.replace(backend=backend)
    params, x, mask = make(jf.init_block, cfg), normal(4, 8, 32), jax.tree.map(lambda x: x[:4, :8], batch()[1])
    each = jax.jit(jax.vmap(jax.grad(lambda x, mask: (jf.block(params, x, cfg, mask=mask) ** 2).sum())))
    expected = each(x, mask), jf.block(params, x, cfg, mask=mask)
    with jax.set_mesh(jax.make_mesh(shape, ("data", "model")[: len(shape)])):
        by_example = each(*jax.device_put((x, mask), P("data")))
        x, mask = jax.device_put((x, mask), P(None, "data"))
        by_token = jf.block(jax.device_get(params), x, cfg, mask=mask)
    close((by_example, by_token), expected)
    assert pieces(by_example) == pieces(by_token) == 4


@pytest.mark.parametrize("how", [lambda fn: fn, jax.vmap], ids=["batched", "vmapped"])
def test_two_sharded_batch_axes_inside_a_partial_shard_map(how):
    q = normal(4, 2, 16, 4, 8)
    with jax.set_mesh(mesh_of((2, 2))):
        attend = how(lambda q: jf.attention(q, q, q, causal=True, backend="tiled"))
        sharded = jax.shard_map(attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
        out = jax.jit(sharded)(jax.device_put(q, P("data", "model")))
    close(out, jf.attention(q, q, q, causal=True, backend="dense"))
    assert pieces(out) == 4


@pytest.mark.slow
def test_vmap_over_the_fsdp_axis_with_one_key_head():
    cfg = CFG.replace(num_layers=1, num_kv_heads=1)
    params, tokens = make(jf.init_transformer, cfg), token_ids(4, 6)

    def run(params, tokens):
        total = jax.value_and_grad(lambda p: jax.vmap(lambda row: loss(p, row, None, cfg))(tokens).sum())
        return total(params), jf.generate(params, tokens, cfg, max_new_tokens=2)

    expected = jax.jit(run)(params, tokens)
    with jax.set_mesh(mesh := mesh_of((4, 2))):
        specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model")
        found = jax.jit(run)(jax.device_put(params, specs), jax.device_put(tokens, P("data")))
    close(found, expected)
    assert pieces(found[1]) == 4
    assert specs.stack.blocks[0].attention.key.kernel == P("data", None)


def test_stacked_blocks_on_their_own():
    cfg = CFG.replace(scan_layers=True)
    specs = jf.partition_specs(make(jf.init_stack, cfg).blocks, cfg, mesh_of((4, 2)), fsdp="data", tensor="model")
    assert (specs.ffn.up.kernel, specs.ffn_norm.scale) == (P(None, "data", "model"), P(None, "data"))


@pytest.mark.parametrize(
    ("changes", "axes", "message"),
    [
        ({"num_heads": 2}, {"tensor": "data"}, "num_heads=2 is not a multiple of the 4 devices"),
        ({"d_model": 18, "head_dim": 8}, {"fsdp": "data"}, r"tokens has shape \(13, 18\).*4 devices"),
        ({}, {"fsdp": "batch"}, "must name axes of the mesh"),
        ({}, {"fsdp": "model", "tensor": "model"}, "different mesh axes"),
    ],
)
def test_layouts_that_cannot_be(changes, axes, message):
    cfg = CFG.replace(**changes)
    with pytest.raises(ValueError, match=message):
        jf.partition_specs(make(jf.init_transformer, cfg), cfg, mesh_of((4, 2)), **axes)
