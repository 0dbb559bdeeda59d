"""Our parts have no privileges, and other libraries' layers are parts too."""

import inspect
import re
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from flax import nnx
from helpers import ROOT, SMALL, close, make, mesh_of, normal, token_ids
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import nnx as jf_nnx

X, KEY = normal(2, 4, 16), jax.random.key(0)
BLOCK = make(jf.init_block, SMALL)
PADDED = jf.Mask(valid=np.arange(4) < np.array([[4], [2]]))


def copy_of(kind):
    """The class as a user gets it, by pasting its source into a file of their own."""
    module = types.ModuleType("my_file")
    vars(module).update(vars(sys.modules[kind.__module__]), __name__="my_file")
    exec(re.sub(r"^@.*\n", "", inspect.getsource(kind)), vars(module))
    return getattr(module, kind.__name__)


COPIES = {kind: copy_of(kind) for kind in (jf.BlockParams, jf.AttentionParams, jf.FeedForwardParams)}


def copied(node):
    if type(node) in COPIES:
        return COPIES[type(node)](**{name: copied(child) for name, child in vars(node).items()})
    return node


def test_no_built_in_part_touches_the_private_side_of_its_site():
    sources = [path for folder in ("layers", "models") for path in (ROOT / "jaxformer" / folder).glob("*.py")]
    assert len(sources) > 20
    assert [path.name for path in sources if re.search(r"\bsite\._", path.read_text())] == []


def test_a_linear_is_called_directly():
    close(BLOCK.ffn.up(X), reference.linear(BLOCK.ffn.up, reference.f64(X)))


def test_copies_give_the_same_dropout():
    cfg = SMALL.replace(dropout=0.3, attention_dropout=0.3, ffn_dropout=0.3, cross_attention=True)
    ours, given = make(jf.init_block, cfg), {"key": KEY, "mask": PADDED, "context": normal(2, 3, 16)}
    np.testing.assert_array_equal(jf.block(copied(ours), X, cfg, **given), jf.block(ours, X, cfg, **given))


@pytest.mark.slow
def test_copies_keep_the_cache_and_the_layouts():
    cfg = SMALL.replace(cross_attention=True)
    ours, context = make(jf.init_stack, cfg), normal(2, 3, 16)
    theirs, expected = jf.modify(ours, "blocks.*", copied), jf.stack(ours, X, cfg, context=context)
    cache = jf.cache_context(theirs, context, cfg, jf.init_cache(cfg, 2, 4))
    first, cache = jf.decode_stack(theirs, X[:, :2], cfg, cache)
    close(np.concatenate([first, jf.decode_stack(theirs, X[:, 2:], cfg, cache)[0]], axis=1), expected)

    def on_the_mesh(params):
        specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model")
        params, (x, states) = jax.device_put(params, specs), jax.device_put((X, context), jax.P("data"))
        program = jax.jit(lambda params, x, states: jf.stack(params, x, cfg, context=states))
        program = program.lower(params, x, states).compile()
        close(program(params, x, states), expected)
        return jax.tree.leaves(specs), sorted(re.findall(r" (all-\w+|reduce-scatter)\(", program.as_text()))

    with jax.set_mesh(mesh := mesh_of((2, 2))):
        assert on_the_mesh(theirs) == on_the_mesh(ours)


class Declared(jf.Part):
    up: jax.Array = jf.field("embed", "ffn")
    square: jf.Linear = jf.field("ffn", "ffn")
    down: jax.Array = jf.field("ffn", None)
    gain: jax.Array = jf.field(None)
    power: int = jf.field(static=True, default=2)

    def __call__(self, h):
        return h


def test_declared_axes_are_split_and_none_never_is():
    part = Declared(normal(16, 64), jf.Linear(normal(64, 64)), normal(64, 16), normal(16))
    specs = jf.partition_specs(BLOCK.replace(ffn=part), SMALL, mesh_of((2, 2)), fsdp="data", tensor="model").ffn
    expected = [("data", "model"), ("model", None), ("model", None), (None,)]
    assert [tuple(spec) for spec in jax.tree.leaves(specs)] == expected
    assert repr(part).endswith("gain=float32[16], power=2)")
    with pytest.raises(TypeError, match="Write default="):
        jf.field(3)


def test_each_dropout_draws_anew_and_needs_a_key():
    def two_draws(h, *, site):
        return jnp.stack([site.dropout(jnp.ones(4000), 0.25) for _ in range(2)]).reshape(h.shape)

    cfg, x = jf.Config(d_model=8, num_heads=1), np.zeros((1000, 8), np.float32)
    assert (jf.block(two_draws, x, cfg) == 1).all()
    first, second = np.reshape(jf.block(two_draws, x, cfg, key=KEY), (2, -1))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    np.testing.assert_allclose([np.mean(first == 0), np.mean(first + second == 0)], [0.25, 0.25**2], atol=0.02)


def in_heads(h):
    return h.reshape(*h.shape[:-1], 4, 4)


JITTED = jax.jit(jf.feed_forward)
NESTED = {
    "multi_head_attention": lambda h: jf.multi_head_attention(BLOCK.attention, h, SMALL),
    "feed_forward": lambda h: JITTED(BLOCK.ffn, h, SMALL),
    "attention": lambda h: jf.attention(*[in_heads(h)] * 3).reshape(h.shape),
    "linear_attention": lambda h: jf.linear_attention(*[in_heads(h)] * 3)[0].reshape(h.shape),
    "block": jax.vmap(lambda row: jf.block(BLOCK, row, SMALL)),
    "residual": lambda h: jf.residual(None, h, jnp.tanh, SMALL),
}


@pytest.mark.parametrize("name", NESTED)
def test_a_part_cannot_open_a_call_unless_it_is_apart(name):
    def apart(h, *, site):
        with site.apart():
            return NESTED[name](h)

    assert jax.eval_shape(lambda: jf.block(apart, X, SMALL)).shape == X.shape
    with pytest.raises(TypeError, match=rf"calls {name}, .*site\.apply.*site\.apart"):
        jax.eval_shape(lambda: jf.block(NESTED[name], X, SMALL))
    assert jax.eval_shape(NESTED[name], X).shape == X.shape


def test_latents_as_many_as_the_tokens_are_not_taken_for_them():
    def through_latents(block, latents, h, *, site):
        with site.apart():
            return 0 * h + jf.block(block, latents, site.cfg).mean(axis=-2, keepdims=True)

    latents = normal(2, 4, 16, seed=1)
    y = jf.block(Partial(through_latents, BLOCK, latents), X, SMALL, mask=PADDED)
    close(y[1, 0], reference.block(BLOCK, latents[1], SMALL).mean(axis=0))


def test_functions_that_are_handed_to_the_site_run_apart():
    def recurrent(h, *, site):
        return site.scan(lambda state, x: (state, jf.feed_forward(BLOCK.ffn, x, SMALL)), 0.0, h)

    cfg = SMALL.replace(backend=lambda *args, **options: jf.attention(*args, **options))
    assert jax.eval_shape(lambda: jf.block(BLOCK.replace(ffn=recurrent), X, cfg)).shape == X.shape


@pytest.mark.slow
def test_a_declared_slot_may_take_a_context_as_long_as_the_tokens():
    class MeanOfContext(jf.Part):
        inner: jf.FeedForwardParams = jf.field("embed")

        def __call__(self, h, *, site):
            return 0 * h + site.apply(self.inner, site.context).mean(axis=-2, keepdims=True)

    context = normal(2, 4, 16, seed=1)
    y = jf.block(MeanOfContext(BLOCK.ffn), X, SMALL, mask=PADDED, context=context)
    close(y[1, 0], jf.feed_forward(BLOCK.ffn, context[1], SMALL).mean(axis=0))


@pytest.mark.slow
def test_nan_that_a_part_gives_at_padding_reaches_no_gradient_of_ours():
    def up(h, *, site):
        return jnp.tile(jnp.where(site.valid[..., None], h, jnp.nan), 4)

    def gradient(x, mask):
        return jax.grad(
            lambda down: jf.block(BLOCK.replace(ffn=jf.FeedForwardParams(up, down)), x, SMALL, mask=mask).sum()
        )

    close(gradient(X[1], jf.Mask(PADDED.valid[1]))(BLOCK.ffn.down), gradient(X[1, :2], None)(BLOCK.ffn.down))


def repeated(times, activation, h):
    for _ in range(times):
        h = activation(h)
    return h


def test_bare_functions_and_leaves_that_are_not_arrays():
    ours = jf.BlockParams(jnp.sin, jnp.sin, Partial(repeated, 2, jnp.tanh), jf.per_token(lambda x: x - x.mean()))
    h = np.sin(X + np.sin(X))
    y = h + np.tanh(np.tanh(h))
    close(jf.block(ours, X, SMALL.replace(remat=True)), y - y.mean(axis=-1, keepdims=True))


@pytest.mark.torch
@pytest.mark.parametrize("scan", [False, True])
def test_equinox_layers_train_decode_and_are_saved(scan, tmp_path):
    import equinox as eqx

    class Wrapper(jf.Part):
        mlp: eqx.nn.MLP
        dropout: eqx.nn.Dropout

        def __call__(self, h, *, site):
            return self.dropout(site.apply(self.mlp, h), key=site.key, inference=site.key is None)

    cfg, tokens = SMALL.replace(scan_layers=scan), token_ids(2, 16)  # As many tokens as features.
    mlp, out = eqx.nn.MLP(16, 16, 64, 1, key=KEY), eqx.nn.Linear(16, 16, key=KEY)
    plain = make(jf.init_transformer, cfg)
    params = jf.modify(plain, "stack.blocks.*.ffn", lambda _: Wrapper(mlp, eqx.nn.Dropout(0.5)))
    params = jf.modify(params, "stack.blocks.*.attention.out", lambda _: out)
    up, down, last = (jf.Linear(layer.weight.T, layer.bias) for layer in (*mlp.layers, out))
    plain = jf.modify(plain, "stack.blocks.*.ffn", lambda _: jf.FeedForwardParams(up, down))
    plain = jf.modify(plain, "stack.blocks.*.attention.out", lambda _: last)

    expected = jf.transformer(plain, tokens, cfg)
    close(jf.transformer(params, tokens, cfg), expected)
    np.testing.assert_array_equal(jf.generate(params, tokens, cfg, max_new_tokens=1)[:, 0], expected[:, -1].argmax(-1))
    jf.save(tmp_path / "model", params, cfg)
    close(jf.transformer(jf.load(tmp_path / "model", like=params)[0], tokens, cfg), expected)
    assert "MLP" in str(jf.summary(params)) or "mlp" in str(jf.summary(params))

    optimizer = optax.sgd(0.1)
    step = training.make_step(lambda params, tokens, key: training.model_loss(params, tokens, cfg, key=key), optimizer)
    blocks = step(training.init_state(params, optimizer, KEY), tokens)[0].params.stack.blocks
    ffn = (blocks if scan else blocks[0]).ffn
    assert not jax.tree.leaves(ffn.dropout) and np.any(ffn.mlp.layers[0].weight != mlp.layers[0].weight)
    if not scan:
        assert jf.check(params.stack.blocks[0], X, cfg)


def test_a_linen_module_names_its_wrapper():
    dense, variables = nn.Dense(16), {"params": {"kernel": np.eye(16, dtype="f"), "bias": np.ones(16, "f")}}
    with pytest.raises(TypeError, match=r"Partial\(module.apply, variables\)"):
        jf.block(BLOCK.replace(ffn=dense), X, SMALL)
    close(jf.block(Partial(dense.apply, variables), X, SMALL), X + 1)


@pytest.mark.parametrize(
    "make_module", [lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), lambda: nnx.BatchNorm(16, rngs=nnx.Rngs(0))]
)
def test_an_nnx_module_may_not_change_itself(make_module):
    module = make_module()
    with pytest.raises(ValueError, match=r"changed its ffn_post\..*would be lost"):
        jax.eval_shape(lambda params: jf.block(params, X, SMALL), BLOCK.replace(ffn_post=module))
    module.eval()
    assert jax.eval_shape(lambda params: jf.block(params, X, SMALL), BLOCK.replace(ffn_post=module)).shape == X.shape


@pytest.mark.slow
def test_an_nnx_block_inside_a_part_joins_the_call():
    def holding(block, x, *, site):
        return site.apply(block, x)

    y = jf.block(Partial(holding, jf_nnx.Block(SMALL, params=BLOCK)), X, SMALL, mask=jf.Mask(np.arange(4) > 0))
    close(y[0, 1:], reference.block(BLOCK, X[0, 1:], SMALL))
    with pytest.raises(ValueError, match="not its own"):
        jf.block(Partial(holding, jf_nnx.Block(SMALL.replace(window=2), params=BLOCK)), X, SMALL)


def test_a_profile_names_each_part():
    program = jax.make_jaxpr(lambda: jf.block(BLOCK, X, SMALL))().eqns[-1].params["jaxpr"]
    names = {str(step.source_info.name_stack) for step in program.eqns}
    assert {"block/attention/query", "block/ffn/down", "block/ffn_norm"} <= names


@pytest.mark.torch
def test_equinox_layers_in_linear_and_as_the_embedding():
    import equinox as eqx

    layer, x = eqx.nn.Linear(16, 16, use_bias=False, key=KEY), normal(2, 16, 16)
    close(jf.linear(layer, x), x @ np.asarray(layer.weight).T)
    cfg, table, tokens = SMALL.replace(positions="none"), eqx.nn.Embedding(13, 16, key=KEY), token_ids(2, 5)
    params = make(jf.init_transformer, cfg).replace(embedding=table)
    close(jf.embed(params.embedding, tokens, cfg), np.asarray(table.weight)[tokens])


def test_a_bare_function_in_a_training_state_on_a_mesh_and_in_which_backend():
    def init(key, cfg):
        return jf.init_block(key, cfg).replace(ffn=jnp.tanh)

    params, x = jf.init_sharded(init, KEY, SMALL, mesh_of((2, 2)), fsdp="data"), normal(3, 16)
    assert params.ffn is jnp.tanh
    block = make(jf.init_block, SMALL).replace(ffn=jnp.tanh)
    close(training.init_state(block, optax.sgd(0.1), KEY).params.ffn(x), np.tanh(x))
    assert len(jf.which_backend(jf.block, block, x, SMALL)) == 1


def test_a_subclass_with_its_own_call_is_not_taken_for_its_kernel():
    class Doubled(jf.Linear):
        def __call__(self, h):
            return 2 * super().__call__(h)

    class Sharper(jf.HeadParams):
        def __call__(self, h, *, site):
            return 3 * super().__call__(h, site=site)

    params, tokens = make(jf.init_transformer, SMALL), token_ids(2, 5)
    for head in (Doubled(params.head.kernel), Sharper(kernel=params.head.kernel)):
        with pytest.raises(TypeError, match="Use next_token_loss"):
            training.model_loss(params.replace(head=head), tokens, SMALL)
    block = jf.modify(params.stack.blocks[0], "attention.out", lambda out: Doubled(out.kernel, out.bias))
    for changed in (jf.quantize(block), jf.merge_lora(jf.add_lora(KEY, block, "attention", rank=2))):
        assert type(changed.attention.out) is Doubled
    with pytest.raises(ValueError, match="use 'z' instead"):
        jf.trace(jf.block, block, normal(3, 16), SMALL, capture="result")


def test_a_part_whose_flattening_makes_new_arrays_is_pure():
    @jax.tree_util.register_pytree_node_class
    class Transposed:
        def __init__(self, kernel):
            self.kernel = kernel

        def tree_flatten(self):
            return (self.kernel.T,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(leaves[0].T)

        def __call__(self, h):
            return h @ self.kernel

    kernel, x = normal(16, 16), normal(3, 16)
    close(jf.block(Transposed(kernel), x, SMALL), x @ kernel)


def test_a_mistyped_axis_is_refused():
    with pytest.raises(ValueError, match="unknown axis 'embd'"):

        class Mistyped(jf.Part):
            up: jf.Linear = jf.field("embd", "ffn")
