"""Samplers, streaming, beams, and caches that cost what they hold."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, pieces, strict, token_ids
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer.decoding.sampler import Sampler

CFG = SMALL.replace(positions="rope", num_layers=1)
PARAMS, PROMPTS = make(jf.init_transformer, CFG), token_ids(2, 5)
MASK = jf.Mask(np.arange(5) >= np.array([[0], [2]]))


def bigram(shares):
    """A model whose next token has the probabilities in the last token's row."""
    size = len(shares)
    cfg = jf.Config(d_model=size, num_heads=1, vocab_size=size, causal=True, positions="none", norm_placement="pre")
    block = make(jf.init_block, cfg).replace(ffn=None)
    block = jf.modify(block, "attention.out.*", np.zeros_like)
    head = jf.HeadParams(kernel=np.log(np.maximum(shares, 1e-30), dtype=np.float32))
    embedding = jf.EmbeddingParams(np.eye(size, dtype=np.float32))
    return jax.device_put(jf.TransformerParams(embedding, jf.StackParams((block,)), head)), cfg


def test_stream_gives_generates_tokens_and_ends_with_the_last_row():
    options = {"max_new_tokens": 30, "mask": MASK, "key": jax.random.key(0), "top_p": 0.9, "repetition_penalty": 3.0}
    expected = np.asarray(jf.generate(PARAMS, PROMPTS, CFG, eos_id=[3, 5, 7], **options))
    found = np.stack(list(jf.stream(PARAMS, PROMPTS, CFG, eos_id=[3, 5, 7], **options)), axis=1)
    assert found.shape[1] == np.isin(expected, [3, 5, 7]).argmax(axis=1).max() + 1 > 1
    np.testing.assert_array_equal(found, expected[:, : found.shape[1]])
    with pytest.raises(ValueError, match="min_p without key="):
        jf.stream(PARAMS, PROMPTS, CFG, max_new_tokens=3, min_p=0.1)


@pytest.mark.slow
def test_the_penalty_counts_real_tokens_and_then_process_acts():
    def not_the_last_plus_one(logits, tokens, step):
        return jnp.where((step > 0) & (jnp.arange(13) == tokens[..., step - 1, None] + 1), -jnp.inf, logits)

    new = jf.generate(
        PARAMS, PROMPTS, CFG, max_new_tokens=8, mask=MASK, repetition_penalty=2.5, process=not_the_last_plus_one
    )
    row = np.concatenate([PROMPTS[1, 2:], np.asarray(new)[1]])
    for step, logits in enumerate(reference.transformer(PARAMS, row, CFG)[2:-1]):
        seen = np.unique(row[: 3 + step])
        logits[seen] *= np.where(logits[seen] < 0, 2.5, 1 / 2.5)
        logits[np.arange(13) == (row[2 + step] + 1 if step else -1)] = -np.inf
        assert logits.argmax() == row[3 + step]
    with pytest.raises(ValueError, match=r"logits of shape \(2, 13\), got float32\[2\]"):
        jf.generate(PARAMS, PROMPTS, CFG, max_new_tokens=1, process=lambda logits, *_: logits[:, 0])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_p": 0.55}, [1, 3]),
        ({"top_p": 0.75}, [0, 1, 3, 4]),
        ({"top_p": 0.65}, [0, 1, 3]),
        ({"min_p": 0.3}, [1, 3]),
        ({"min_p": 0.2, "top_k": 5}, [0, 1, 3, 4, 5]),
    ],
    ids=str,
)
def test_what_is_kept_and_its_distribution(settings, kept):
    shares = np.array([0.1, 0.4, 0.05, 0.2, 0.1, 0.1, 0.05], np.float32)
    drawn = jax.jit(Sampler.choose)(Sampler(**settings), np.tile(np.log(shares), (20000, 1)), jax.random.key(0))
    assert np.unique(drawn).tolist() == kept
    close(np.bincount(drawn)[kept] / 20000, shares[kept] / shares[kept].sum(), 0.03)


@pytest.mark.slow
def test_twenty_prompt_lengths_share_three_programs():
    traces = []

    def process(logits, tokens, step):
        traces.append(step)
        return logits

    counts = []
    for length in range(14, 34):
        new = jf.generate(PARAMS, jax.device_put(token_ids(1, length)), CFG, max_new_tokens=2, process=process)
        counts.append(len(traces))
    assert counts[0] > 0 and len(set(counts)) == 3
    assert new.tolist()[0][0] == reference.transformer(PARAMS, token_ids(1, 33)[0], CFG)[-1].argmax()


def sparse(at):
    return at.key % 3 != 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"scan_layers": True, "layer_pattern": ({}, {"window": 2}), "positions": "sinusoidal"},
        {"layer_pattern": ({}, {"window": None}), "backend": "tiled"},
        {"backend": functools.partial(jf.attention, backend="dense")},
        {"positions": "alibi"},
    ],
    ids=["looped", "scanned", "mixed", "own", "alibi"],
)
def test_a_rolling_cache_of_window_4_fed_7_5_and_1_tokens(changes):
    cfg, tokens = CFG.replace(window=4, num_layers=2, **changes), token_ids(2, 13)
    valid = np.array([[1] * 13, [1, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 1]], bool)
    params, cache, outputs = make(jf.init_transformer, cfg), jf.init_cache(cfg, 2, 13, rolling=True), []
    assert jax.tree.leaves(cache)[0].shape[-2] == 4
    for part in np.split(np.arange(13), [7, 12]):
        logits, cache = jf.decode(params, tokens[:, part], cfg, cache, mask=jf.Mask(valid[:, part], rule=sparse))
        outputs.append(logits)
    order = np.argsort(~valid, axis=1, kind="stable")
    expected = jf.transformer(params, np.take_along_axis(tokens, order, 1), cfg, mask=jf.Mask(rule=sparse))
    close(np.concatenate(outputs, axis=1)[valid], np.asarray(expected)[np.take_along_axis(valid, order, 1)])


@pytest.mark.slow
def test_generate_rolls_by_itself():
    cfg = CFG.replace(window=4)
    _, new = jf.generate(PARAMS, PROMPTS, cfg, max_new_tokens=12, mask=MASK).tolist()
    assert new == reference.transformer(PARAMS, [*PROMPTS[1, 2:], *new], cfg)[2:-1].argmax(-1).tolist()

    def scratch(cfg):
        lowered = jax.jit(functools.partial(jf.generate, max_new_tokens=10000)).lower(PARAMS, PROMPTS, cfg)
        return compile_fully(lowered).memory_analysis().temp_size_in_bytes

    assert scratch(cfg) < 2 * 10000 * 16 * 4 / 4 < scratch(CFG)


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
def test_a_large_cache_is_read_only_as_far_as_it_is_filled(scanned):
    params, tokens = make(jf.init_transformer, cfg := CFG.replace(scan_layers=scanned)), token_ids(1, 258)
    _, cache = jf.decode(params, tokens[:, :255], cfg, jf.init_cache(cfg, 1, 2100))
    is_far = np.arange(2100)[:, None] >= 1024
    cache = cache.replace(layers=jax.tree.map(lambda x: np.where(is_far, np.nan, x), cache.layers))
    expected = np.asarray(jf.transformer(params, tokens, cfg))
    for index in range(255, 258):
        logits, cache = jf.decode(params, tokens[:, index, None], cfg, cache)
        close(logits, expected[:, index, None], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 40])
def test_the_longer_beam_wins_whatever_the_prompts_length(length):
    shares = np.zeros((66, 66))  # 0 starts, 1 and 2 to 4 are the two ways, 5 ends, and 60 more share the rest.
    shares[0, [1, 2]], shares[1, 5], shares[2, 3], shares[3, 4], shares[4, 5] = np.exp(-1), np.exp(-1), 1, 1, np.exp(-2)
    shares[:, 6:] = (1 - shares.sum(axis=1, keepdims=True)) / 60
    params, cfg = bigram(shares)
    tokens, scores = jf.beam_search(params, np.zeros(length, int), cfg, beams=2, max_new_tokens=6, eos_id=5)
    assert tokens.tolist() == [[2, 3, 4, 5, 5, 5], [1, 5, 5, 5, 5, 5]]
    close(scores, np.array([-3 / 4, -2 / 2]))


@pytest.mark.slow
def test_wide_beams_find_what_trying_everything_finds():
    weights = np.exp(normal(3, 3))
    params, cfg = bigram(shares := weights / weights.sum(axis=1, keepdims=True))
    ways = {way: np.log(shares[(0, *way[:-1]), way]).sum() / 3 for way in itertools.product(range(3), repeat=3)}
    tokens, scores = jax.device_get(jf.beam_search(params, [0], cfg, beams=30, max_new_tokens=3))
    close(scores[:27], np.sort(list(ways.values()))[::-1])
    close(scores[:27], np.array([ways[tuple(way)] for way in tokens[:27].tolist()]))
    assert (tokens[27:] == -1).all() and (scores[27:] == -np.inf).all()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"scan_layers": True, "window": 3}, {"positions": "alibi"}], ids=str)
def test_each_row_of_beams_is_as_alone_and_scores_equal_a_rescoring(changes):
    params = make(jf.init_transformer, cfg := CFG.replace(**changes))
    blocks = jf.unstack_layers(params.stack.blocks) if cfg.scan_layers else params.stack.blocks
    looped = params.replace(stack=params.stack.replace(blocks=blocks))  # The reference takes a tuple of blocks.
    end = int(reference.transformer(looped, PROMPTS[0], cfg)[-1].argmax())  # So row 0's best beam ends at once.
    search = functools.partial(
        jf.beam_search, params, cfg=cfg, beams=3, max_new_tokens=6, eos_id=end, length_penalty=0.5
    )
    tokens, scores = jax.device_get(search(PROMPTS, mask=MASK))
    assert (tokens[0, :, 0] == end).any()
    for row, prompt in enumerate([PROMPTS[0], PROMPTS[1, 2:]]):
        close((tokens[row], scores[row]), search(prompt))
        whole = np.concatenate([np.tile(prompt, (3, 1)), tokens[row]], axis=1)
        logits = np.stack([reference.transformer(looped, beam, cfg) for beam in whole])[:, len(prompt) - 1 : -1]
        shares = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
        for beam, new in enumerate(tokens[row].tolist()):
            count = [*new[:-1], end].index(end) + 1
            close(scores[row, beam], shares[beam, range(count), new[:count]].sum() / count**0.5)


def all_three(params, prompts, valid):
    options = {"max_new_tokens": 6, "mask": jf.Mask(valid), "eos_id": 3}
    sampling = {"key": jax.random.key(0), "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5}
    cfg = CFG.replace(window=4)
    return jf.generate(params, prompts, cfg, **options, **sampling), jf.beam_search(
        params, prompts, cfg, beams=2, **options
    )


@pytest.mark.slow
def test_on_a_mesh_under_vmap_and_with_strict_settings():
    expected = all_three(PARAMS, PROMPTS, MASK.valid)
    close(jax.vmap(all_three, (None, 0, 0))(PARAMS, PROMPTS, MASK.valid)[1], expected[1])
    with strict():
        close(all_three(PARAMS, PROMPTS, MASK.valid)[1], expected[1])
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        params = jax.device_put(PARAMS, jf.partition_specs(PARAMS, CFG, mesh, fsdp="data", tensor="model"))
        found = all_three(params, *jax.device_put((PROMPTS, MASK.valid), P("data")))
    close(found, expected)
    assert pieces(params.stack.blocks[0].ffn.up.kernel) == 4 and list(map(pieces, jax.tree.leaves(found))) == [2] * 3
