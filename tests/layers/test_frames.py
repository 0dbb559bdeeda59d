"""Audio with a mask by frames, and on a mesh."""

import jax
import numpy as np
import pytest
from helpers import SMALL, close, make, mesh_of, normal, token_ids
from jax.sharding import PartitionSpec as P

import jaxformer as jf

ENCODER = jf.Config(d_model=16, num_heads=4, max_len=100)
CFG = SMALL.replace(num_layers=1, encoder=ENCODER)
CLIP = normal(101, 5)
STARTS = [0, 3, 40, 99]  # Where the clip lies in each row of 200 frames.
PADDED = np.stack([np.pad(CLIP, [(start, 99 - start), (0, 0)], constant_values=np.nan) for start in STARTS])
REAL_FRAMES = ~np.isnan(PADDED[..., 0])


@pytest.fixture(scope="module")
def frames():
    return make(lambda key, cfg: jf.init_frames(key, cfg, mels=5), ENCODER)


def test_an_odd_number_of_frames_padded_on_either_side_equals_the_clip_alone(frames):
    alone = np.asarray(jf.embed(frames, CLIP, ENCODER))
    expected = np.stack([np.pad(alone, [(start // 2, 49 - start // 2), (0, 0)]) for start in STARTS])
    close(jf.embed(frames, PADDED, ENCODER, mask=jf.Mask(REAL_FRAMES)), expected)


@pytest.mark.slow
def test_the_same_mask_serves_the_decoder(frames):
    params, tokens = jf.modify(make(jf.init_transformer, CFG), "encoder.embedding", lambda _: frames), token_ids(3)

    @jax.jit
    def whole_and_decoded(features, mask):
        context = jf.encode_source(params, features, CFG, mask=mask)
        cache = jf.cache_context(params, context, CFG, jf.init_cache(CFG, (), 3), mask=mask)
        whole = jf.transformer(params, tokens, CFG, context=context, context_mask=mask)
        return whole, jf.decode(params, tokens, CFG, cache)[0]

    alone = jax.jit(lambda: jf.transformer(params, tokens, CFG, context=jf.encode_source(params, CLIP, CFG)))()
    for row in (0, 1):
        close(whole_and_decoded(PADDED[row], jf.Mask(REAL_FRAMES[row])), (alone, alone))


def test_frames_and_their_mask_split_by_length(frames):
    expected = jf.embed(frames, PADDED, ENCODER, mask=jf.Mask(REAL_FRAMES))
    with jax.set_mesh(mesh_of((2, 2), ("data", "length"))):
        features, valid = jax.device_put((PADDED, REAL_FRAMES), P("data", "length"))
        x = jf.embed(jax.device_put(frames, P()), features, ENCODER, mask=jf.Mask(valid))
    assert x.sharding.shard_shape(x.shape) == (2, 50, 16)
    close(x, expected)
