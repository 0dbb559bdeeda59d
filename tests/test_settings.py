"""A Config cannot be changed, and a setting that does not act says so."""

import copy
import operator
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal, token_ids
from jax.tree_util import Partial

import jaxformer as jf


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry.update(window=-5),
        lambda entry: entry.setdefault("causal", False),
        lambda entry: entry.pop("window"),
        lambda entry: entry.popitem(),
        lambda entry: entry.clear(),
        lambda entry: operator.setitem(entry, "window", -5),
        lambda entry: operator.delitem(entry, "window"),
        lambda entry: operator.ior(entry, {"window": -5}),
    ],
)
def test_a_layer_pattern_cannot_be_changed(change):
    cfg = SMALL.replace(layer_pattern=({"window": 3},))
    for cfg in (cfg, copy.deepcopy(cfg), pickle.loads(pickle.dumps(cfg))):  # noqa: B020
        with pytest.raises(TypeError, match="cannot be changed"):
            change(cfg.layer_pattern[0])
        assert cfg.layer_pattern == ({"window": 3},)


@pytest.mark.parametrize("name", ["dtype", "param_dtype"])
def test_a_dtype_that_leaves_the_encoder_behind(name):
    cfg, change = SMALL.replace(encoder=SMALL), {name: jnp.bfloat16}
    with pytest.warns(UserWarning, match=f"decoder's {name} is now bfloat16, but the encoder's is still"):
        cfg.replace(**change)
    with warnings.catch_warnings(action="error"):
        cfg.replace(**change, encoder=cfg.encoder)
        cfg.replace(**{name: jnp.float32})
        cfg.replace(encoder=cfg.encoder.replace(**change)).replace(**change)


@pytest.mark.parametrize(
    ("slot", "part", "name"),
    [
        ("head", Partial(jnp.tanh), "logit_cap"),
        ("head", Partial(jnp.tanh), "logit_scale"),
        ("embedding", Partial(lambda ids: jax.nn.one_hot(ids, 16)), "embedding_scale"),
    ],
)
def test_a_setting_that_does_not_reach_a_users_part(slot, part, name):
    params = make(jf.init_transformer, SMALL).replace(**{slot: part})
    with pytest.raises(ValueError, match=f"nothing here reads cfg.{name}"):
        jax.eval_shape(jf.transformer, params, token_ids(3), SMALL.replace(**{name: 2.0}))


def test_audio_and_images_with_no_table_of_positions():
    cfg = jf.Config(d_model=16, num_heads=4)
    frames = make(lambda key, cfg: jf.init_frames(key, cfg, mels=5), cfg)
    for part, x in ((frames, normal(6, 5)), (jf.Patches(normal(2, 2, 3, 16)), normal(4, 4, 3))):
        with pytest.raises(ValueError, match=r"'sinusoidal', but .* adds only its own table"):
            jax.eval_shape(jf.embed, part, x, cfg)
        assert jax.eval_shape(jf.embed, part, x, cfg.replace(positions="rope"))


@pytest.mark.parametrize("mask", [jf.Mask(pairs=np.eye(3, dtype=bool)), jf.Mask(rule=lambda at: at.key < 1)])
def test_pooling_with_pairs_or_a_rule(mask):
    with pytest.raises(ValueError, match=r"pool reads only mask.valid"):
        jax.eval_shape(lambda h: jf.pool(h, "mean", mask=mask), normal(3, 4))


def test_unembed_after_encode_as_its_docstring_advises():
    params, tokens = make(jf.init_transformer, cfg := SMALL.replace(norm_placement="pre")), token_ids(5)
    logits = jf.unembed(jf.modify(params, "stack.final_norm", lambda _: None), jf.encode(params, tokens, cfg), cfg)
    close(logits, reference.transformer(params, tokens, cfg))
