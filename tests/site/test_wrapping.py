"""Parts that wrap ours, and parts that pass values on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import nnx, struct
from helpers import SMALL, close, make, no_warnings, normal, token_ids
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import nnx as jf_nnx

X, TOKENS = normal(4, 16), token_ids(2, 6)
PACKED = jf.Mask(np.arange(6) > 0, np.arange(6) // 4)


class Wrapper(struct.PyTreeNode):
    inner: object

    def __call__(self, h, *, site):
        return site.apply(self.inner, h)


def wrapped(params, *paths):
    for path in paths:
        params = jf.modify(params, path, Wrapper)
    return params


@pytest.mark.slow
@no_warnings
@pytest.mark.parametrize("scan", [False, True])
def test_a_wrapper_in_every_slot_of_an_encoder_decoder_changes_nothing(scan):
    settings = {"positions": "learned", "qk_norm": True, "tie_embeddings": True, "scan_layers": scan, "logit_cap": 3.0}
    cfg = SMALL.replace(**settings, encoder=SMALL.replace(causal=False), embedding_scale=2.0)
    plain = make(jf.init_transformer, cfg)
    slots = ["attention.key", "attention.query_norm", "attention", "cross_attention.value", "ffn.up", "ffn", "ffn_norm"]
    inner = wrapped(plain, *(f"stack.blocks.*.{slot}" for slot in slots), "stack.blocks.0.cross_attention")
    params = wrapped(inner, "stack.blocks.1", "embedding", "encoder.embedding", "head")

    def results(params):
        context, real = jf.encode_source(params, TOKENS, cfg), jf.Mask(np.arange(6) < 5)
        given = {"context": context, "context_mask": real}
        traced = jf.trace(jf.transformer, params, TOKENS, cfg, **given, capture=["pattern", "cross_z", "mlp_post"])
        cache = jf.cache_context(params, context, cfg, jf.init_cache(cfg, 2, 6), mask=real)
        decoded = jf.decode(params, TOKENS[:, 2:], cfg, jf.decode(params, TOKENS[:, :2], cfg, cache)[1])[0]
        packed = jf.transformer(params, TOKENS, cfg, mask=PACKED, context=context, context_mask=PACKED)
        return traced, decoded, packed, jf.beam_search(params, TOKENS, cfg, beams=2, max_new_tokens=3, **given)

    close(results(params), results(plain))


@pytest.mark.slow
def test_a_wrapper_round_images_audio_and_token_types():
    cfg, key = SMALL.replace(causal=False), jax.random.key(0)
    tables = make(jf.init_embedding, cfg).replace(token_types=normal(2, 16))
    for embedding, inputs, options in [
        (jf.init_patches(key, cfg, image_size=4, patch_size=2), normal(2, 4, 4, 3), {}),
        (jf.init_frames(key, cfg, mels=3), normal(2, 8, 3), {"mask": jf.Mask(np.arange(8) < 5)}),
        (tables, TOKENS, {"token_types": TOKENS % 2}),
    ]:
        close(jf.embed(Wrapper(embedding), inputs, cfg, **options), jf.embed(embedding, inputs, cfg, **options))


@pytest.mark.slow
def test_the_balance_loss_follows_the_routers_that_are_there():
    cfg = SMALL.replace(num_experts=4, active_experts=2)
    params = make(jf.init_transformer, cfg)

    def loss(params, layers=2):
        seen = jf.trace(jf.encode, params, TOKENS, cfg, capture=("router_logits", "chosen_experts"))[1]
        logits, chosen = seen["router_logits"][:layers], seen["chosen_experts"][:layers]
        return training.balance_loss(logits, cfg.replace(num_layers=layers), chosen=chosen)

    balance = jax.value_and_grad(loss)
    close(balance(wrapped(params, "stack.blocks.1.ffn")), balance(params))
    dense = jf.modify(params, "stack.blocks.1.ffn", lambda _: make(jf.init_feed_forward, SMALL))
    close(balance(dense)[0], loss(params, layers=1))


def twice(part, h, *, site):
    return site.apply(part, h) - site.apply(part, h)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "rate"), [("attention", "attention_dropout"), ("ffn", "ffn_dropout"), ("", "dropout")]
)
def test_each_call_has_its_own_dropout(path, rate):
    cfg = SMALL.replace(**{rate: 0.5})
    part = jf.modify(make(jf.init_stack, cfg), "blocks.0", lambda block: getattr(block, path, block)).blocks[0]
    assert not np.any(jf.block(Partial(twice, part), X, cfg))
    assert np.abs(jf.block(Partial(twice, part), X, cfg, key=jax.random.key(0))).max() > 0.1


@pytest.mark.slow
def test_a_name_that_is_tapped_twice_is_captured_and_edited_by_number():
    block = make(jf.init_block, SMALL)
    looped = Partial(lambda block, x, site: site.apply(block, site.apply(block, x)), block)
    once, mute = reference.block(block, X, SMALL), {"mlp_out#2": lambda h, layer: 0 * h}
    y, seen = jf.trace(jf.block, looped, X, SMALL, capture=["resid_mid#1", "resid_mid#2", "resid_post"], edit=mute)
    middles = [reference.block(block.replace(ffn=None), x, SMALL) for x in (X, once)]
    close([seen["resid_mid#1"][0], seen["resid_mid#2"][0]], middles)
    close([y, seen["resid_post"][0]], [reference.norm(block.ffn_norm, middles[1])] * 2)
    with pytest.raises(ValueError, match="'q#1' for the first time"):
        jf.trace(jf.block, looped, X, SMALL, capture="q")
    with pytest.raises(ValueError, match="no activation is named 'q#3'"):
        jf.trace(jf.block, looped, X, SMALL, capture="q#3")


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_values_and_state_reach_from_the_embedding_to_the_head(scan):
    """The layers send a tuple that grows, so that no turn of a scan is like the one before."""

    def embedding(table, tokens, *, site):
        site.send("inputs", (table[site.previous(tokens, 1)[..., 0]],))
        return table[tokens]

    def layer(gain, x, *, site):
        site.send("inputs", (*site.receive("inputs", None), x))
        return gain * x

    def head(h, *, site):
        return (h + site.previous(sum(site.receive("inputs", None)), 1)[..., 0, :])[..., :13]

    cfg, table = SMALL.replace(scan_layers=scan, num_layers=3), normal(13, 16)
    layers = tuple(Partial(layer, jnp.float32(gain)) for gain in (2, 3, -1))
    stack = jf.StackParams(jf.stack_layers(layers) if scan else layers)
    params = jf.TransformerParams(Partial(embedding, table), stack, Partial(head))

    def twin(tokens):
        sent = table[np.pad(tokens, (1, 0))[:-1]] + (1 + 2 + 6) * table[tokens]
        return (-6 * table[tokens] + np.pad(sent, ((1, 0), (0, 0)))[:-1])[:, :13]

    close(jf.transformer(params, TOKENS[0], cfg), twin(TOKENS[0]))
    new, scores = jf.beam_search(params, TOKENS[0], cfg, beams=2, max_new_tokens=4)
    for tokens, score in zip(np.asarray(new), scores, strict=True):
        shares = jax.nn.log_softmax(twin(np.concatenate([TOKENS[0], tokens])))
        close(score, shares[np.arange(5, 9), tokens].mean(), 1e-4)


@pytest.mark.slow
def test_starts_ignores_the_positions_that_are_given():
    def report(h, *, site):
        site.tap("starts", site.starts)
        return h

    params, x, positions = jf.StackParams((Partial(report),) * 2), normal(6, 16), np.arange(6) % 2
    _, seen = jf.trace(jf.stack, params, x, SMALL, mask=PACKED, positions=positions, capture="starts")
    assert seen["starts"][0].tolist() == [0, 1, 0, 0, 1, 0]
    cache, options = jf.init_cache(SMALL, (), 12), {"mask": jf.Mask(PACKED.valid), "positions": positions}
    for expected in ([0, 1, 0, 0, 0, 0], [0] * 6):
        (_, cache), seen = jf.trace(jf.decode_stack, params, x, SMALL, cache, **options, capture="starts")
        assert seen["starts"][0].tolist() == expected


def in_heads(h):
    return h.reshape(4, 4, 4)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda h, site: site.apply(h, h), "site.apply takes a part"),
        (lambda h, site: site.apply(make(jf.init_block, SMALL), h[:2]), "runs on this call"),
        (lambda h, site: site.get_state("a", site.set_state("a", h)), "after it has set it"),
        (lambda h, site: site.project(h, h), "takes an AttentionParams"),
        (lambda h, site: site.attend(in_heads(h), None, None), "give share="),
        (lambda h, site: site.attend(in_heads(h), None, None, share="a"), "no earlier site.attend"),
        (lambda h, site: site.attend(*[in_heads(h)] * 3, data=h[:, :4]), "nothing reads data="),
        (lambda h, site: site.attend(*[in_heads(h)] * 3, data=h[:, :2]), "heads or 1"),
        (lambda h, site: site.previous(h[0], 1), r"shapes start with \[\*batch, length\]"),
        (lambda h, site: site.previous(h, 10**6), "at most 4,096"),
        (lambda h, site: site.scan(lambda s, x: (x, x), 0.0, h), "a state like init"),
        (lambda h, site: site.scan(lambda s, x: (x[0], x), 0, h), "its init has int32"),
        (
            lambda h, site: site.scan(lambda s, x: (s, site.tap("x", x)), 0.0, h),
            "inside the function that it gave to site.scan",
        ),
    ],
)
def test_a_wrong_call_says_why(fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: jf.block(Partial(fn), X, SMALL))


def in_own_checkpoint(block, x, *, site):
    return jax.checkpoint(lambda x: site.apply(block, x))(x)


def with_whole_number_as_init(h, *, site):
    site.set_state("total", site.get_state("total", 0) + h.sum())
    return h


def projecting_cross_attention(block, x, *, site):
    return site.attend(*site.project(block.cross_attention, x)).reshape(x.shape)


def with_cross_attention_made_on_the_spot(block, x, *, site):
    return site.apply(block.cross_attention.replace(score=None), x)


@pytest.mark.slow
def test_what_would_be_silently_wrong_is_refused():
    cfg = SMALL.replace(num_layers=1)
    model, block = make(jf.init_transformer, cfg), make(jf.init_block, cfg)
    crossing = make(jf.init_block, cfg.replace(cross_attention=True))
    receiving, shifting = (
        Partial(lambda h, site: site.receive("a", h)),
        Partial(lambda h, site: site.previous(h, 1)[:, 0]),
    )
    pooling = model.replace(head=jf.TaskHead(block.ffn.up, norm=shifting, pooling="mean"))

    def cache_for(layer):
        return jf.init_cache(cfg, (), 8, params=jf.StackParams((layer,)))

    for call, message in [
        (lambda: cache_for(Partial(in_own_checkpoint, block)), "from inside a vmap, scan, cond, checkpoint"),
        (lambda: cache_for(Partial(with_whole_number_as_init)), "its init has int32"),
        (lambda: jf.block(Partial(projecting_cross_attention, crossing), X, cfg, context=X), "outside that slot"),
        (
            lambda: jf.block(Partial(with_cross_attention_made_on_the_spot, crossing), X, cfg, context=X),
            "reads context",
        ),
        (
            lambda: jf.block(jf.modify(crossing, "cross_attention.value", lambda _: receiving), X, cfg, context=X),
            "once",
        ),
        (lambda: jf.unembed(jf.modify(model, "stack.final_norm", lambda _: receiving), X, cfg), "runs no layer"),
        (lambda: jf.transformer(pooling, TOKENS, cfg), "has pooled"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(call)


@pytest.mark.slow
def test_a_context_as_long_as_the_tokens_is_not_taken_for_them():
    def mean_of_context(linear, h, *, site):
        return 0 * h + site.apply(Wrapper(linear), site.context).mean(axis=-2)

    linear, context, mask = make(jf.init_block, SMALL).attention.out, normal(4, 16, seed=1), jf.Mask([1, 1, 0, 0])
    y = jf.block(Partial(mean_of_context, linear), X, SMALL, mask=mask, context=context)
    close(y[0], reference.linear(linear, reference.f64(context)).mean(axis=0))


@pytest.mark.slow
def test_classes_with_the_same_fields_are_told_apart():
    """Without a guard, JAX 0.10 runs about one in ten of these with the program of another."""

    def adding(n):
        members = {"__annotations__": {"unused": jax.Array}, "__call__": lambda self, x: x + n}
        return type(f"Add{n}", (struct.PyTreeNode,), members)(np.zeros((), np.float32))

    layers, zeros, cfg = tuple(map(adding, range(60))), np.zeros((1, 16), np.float32), SMALL.replace(num_layers=60)
    assert [jf.block(layer, zeros, SMALL)[0, 0] for layer in layers] == list(range(60))
    assert jf.stack(jf.StackParams(layers), zeros, cfg)[0, 0] == sum(range(60))
    assert jf.stack_layers(layers[:2]).order == (0, 1)


@pytest.mark.slow
def test_one_static_part_in_two_slots_gets_the_key_of_each():
    def noise(h, site):
        return h + jax.random.normal(site.key, h.shape)

    @jax.tree_util.register_static
    class Noise:
        __call__ = staticmethod(noise)

    block, key, one = make(jf.init_block, SMALL), jax.random.key(0), Noise()
    two = Partial(noise)
    close(*(jf.block(block.replace(ffn_norm=part, attention_post=part), X, SMALL, key=key) for part in (one, two)))


@pytest.mark.slow
def test_an_nnx_module_wraps_our_attention():
    class Wrapping(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, h, *, site):
            return site.apply(self.inner, h)

    module = jf_nnx.Block(SMALL, params=(params := make(jf.init_block, SMALL)))
    module.attention, module.ffn_norm = Wrapping(module.attention), Wrapping(module.ffn_norm)
    close(module(X), reference.block(params, X, SMALL))
