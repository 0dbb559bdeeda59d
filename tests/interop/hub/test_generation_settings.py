"""`pretrained_info(…).generation` against Transformers' `generate`."""

import json
import pickle

import jax
import numpy as np
import pytest
from helpers import close, no_warnings, normal
from interop.hub.small_gpt2 import GPT2
from interop.hub.test_transformers import published, tokenized
from interop.hub.tiny_models import AUDIO, BART, LLAMA, SIDES, tiny

import jaxformer as jf
from jaxformer.interop.hub.info import LANGUAGE_CODES


def generate(params, prompt, cfg, **keywords):
    if "beams" in keywords:
        tokens, scores = jf.beam_search(params, prompt, cfg, **keywords)
        return np.asarray(tokens[:, 0]), scores[:, 0]
    return np.asarray(jf.generate(params, prompt, cfg, **keywords)), None


def agree(model, params, cfg, info, source, prompt=None):
    """Each row up to its end token, and the beams' scores."""
    import torch

    keywords = {"max_new_tokens": 20} | info.generation  # Transformers' default.
    if cfg.encoder:
        ids, mask = source
        keywords |= {"context": jf.encode_source(params, ids, cfg, mask=mask), "context_mask": mask}
        prompt, theirs = np.array([info.start_ids] * len(ids)), (ids, mask.valid)
    else:
        theirs = prompt, np.ones_like(prompt)
    tokens, scores = generate(params, prompt, cfg, **keywords)
    ids, valid = (torch.tensor(x).long() for x in theirs)
    expected = model.generate(ids, attention_mask=valid, return_dict_in_generate=True, output_scores=True)
    for found, row in zip(tokens.tolist(), expected.sequences[:, prompt.shape[1] :].tolist(), strict=True):
        end = next((at + 1 for at, token in enumerate(row) if token in info.eos_ids), None)
        assert found[:end] == row[:end]
    if scores is not None:
        close(scores, expected.sequences_scores.numpy(), 1e-4)
    return tokens


BEAMS = {"num_beams": 3, "max_length": 14}
ENDS = {"eos_token_id": list(range(2, 12))}  # So many that beams finish at different times.


@no_warnings
@pytest.mark.torch
@pytest.mark.parametrize(
    "settings",
    [
        BEAMS | {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2, "length_penalty": 2.0},
        BEAMS | ENDS | {"early_stopping": True, "length_penalty": 2.0, "min_length": 4, "repetition_penalty": 1.4},
        BEAMS | ENDS | {"early_stopping": "never", "length_penalty": 2.0, "renormalize_logits": True, "min_length": 3},
        {"max_new_tokens": 9, "min_new_tokens": 5, "forced_bos_token_id": 45, "eos_token_id": list(range(2, 40))},
    ],
    ids=["forced", "early", "never", "greedy"],
)
def test_an_encoder_decoder(settings, tmp_path):
    import transformers

    model = tiny("BartForConditionalGeneration", BART, tmp_path)
    settings = {"decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1} | settings
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model.generation_config = transformers.GenerationConfig(**settings)
    source = np.random.default_rng(0).integers(3, 50, (6, 7)), jf.Mask(np.ones((6, 7), bool))
    agree(model, *jf.from_pretrained(tmp_path), jf.pretrained_info(tmp_path), source)


@pytest.mark.torch
@pytest.mark.parametrize("beams", [1, 3])
def test_bans_that_look_into_the_prompt(beams, tmp_path):
    """Each ban is of what the model would say without it."""
    import transformers

    model, (params, cfg) = tiny("LlamaForCausalLM", LLAMA, tmp_path), jf.from_pretrained(tmp_path)
    prompt = np.random.default_rng(0).integers(3, 50, (4, 9))
    keywords, bans = {"max_new_tokens": 12, "eos_id": 2} | ({"beams": beams} if beams > 1 else {}), {}
    free, _ = generate(params, prompt, cfg, **keywords)
    prompt[0, :2] = prompt[0, -1], free[0, 0]
    bans["no_repeat_ngram_size"], bans["begin_suppress_tokens"] = 2, [int(free[1, 0])]
    bans["bad_words_ids"] = [[int(prompt[2, -1]), int(free[2, 0])], [int(free[2, 3])]]
    settings = {
        "num_beams": beams,
        "max_new_tokens": 12,
        "eos_token_id": 2,
        "suppress_tokens": [int(free[3, 0])],
    } | bans
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model.generation_config, info = transformers.GenerationConfig(**settings), jf.pretrained_info(tmp_path)
    tokens = agree(model, params, cfg, info, None, prompt)
    assert (tokens[:, 0] != free[:, 0]).all()
    mask = jf.Mask(np.insert(np.ones((4, 9), bool), [1, 8], False, axis=1))
    padded, _ = generate(params, np.insert(prompt, [1, 8], 5, axis=1), cfg, mask=mask, **info.generation)
    np.testing.assert_array_equal(padded, tokens)


@pytest.mark.torch
@pytest.mark.parametrize(("max_length", "language"), [(14, "en"), (30, "french")])
def test_whispers_length_language_and_suppressed_tokens(max_length, language, tmp_path):
    import torch
    import transformers

    model = tiny("WhisperForConditionalGeneration", SIDES | AUDIO, tmp_path)
    settings = {
        "max_length": max_length, "suppress_tokens": [2, *range(41, 50)], "begin_suppress_tokens": list(range(20)),
        "is_multilingual": True, "lang_to_id": {"<|en|>": 42, "<|fr|>": 44}, "task_to_id": {"transcribe": 43},
        "language": language,
        "no_timestamps_token_id": 49, "decoder_start_token_id": 41, "eos_token_id": 2, "pad_token_id": 2,
    }  # fmt: skip
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model.generation_config = transformers.GenerationConfig(**settings)
    (params, cfg), info, features = jf.from_pretrained(tmp_path), jf.pretrained_info(tmp_path), normal(1, 12, 5)
    context = jf.encode_source(params, features, cfg)
    expected = model.generate(torch.tensor(features).mT, task="transcribe")
    assert info.start_ids == (41, 42 if language == "en" else 44, 43, 49)
    assert jf.generate(params, [info.start_ids], cfg, context=context, **info.generation).tolist() == expected.tolist()


ARTICLE = (
    "The town council voted on Tuesday to rebuild the old stone bridge over the river, which has been closed since "
    "floods damaged two of its five arches last winter. The work will cost four million pounds and is expected to take "
    "eighteen months. Until then, drivers must make a detour of eleven miles, and a ferry will carry people on foot. "
    "Shopkeepers on the east bank say that their trade has fallen by half. Engineers plan to reuse most of the "
    "original stone, and to deepen the foundations so that the bridge can withstand higher water."
)


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.parametrize("name", ["facebook/bart-large-cnn", "google-t5/t5-small", "distilbert/distilgpt2"])
def test_published_models_under_their_own_settings(name):
    auto = "AutoModelForCausalLM" if "gpt" in name else "AutoModelForSeq2SeqLM"
    (model, params, cfg), info = published(name, auto), jf.pretrained_info(name)
    if cfg.encoder:
        tokens = agree(model, params, cfg, info, tokenized(name, [f"summarize: {ARTICLE}"])[1:])
    else:
        tokens = agree(model, params, cfg, info, None, np.array([[464, 3290, 318, 257], [40, 892, 326, 262]]))
    assert len(set(tokens[0].tolist())) > 5


def info_for(folder, settings, config=None):
    (folder / "config.json").write_text(json.dumps(GPT2 | (config or {})))
    if settings is not None:
        (folder / "generation_config.json").write_text(json.dumps(settings))
    return jf.pretrained_info(folder)


@no_warnings
def test_the_keywords(tmp_path):
    assert info_for(tmp_path, None, {"max_length": 9, "bos_token_id": 1}).generation["max_new_tokens"] == 8
    info = info_for(tmp_path, {"eos_token_id": [2, 3], "do_sample": True, "top_p": 0.9, "typical_p": 1.0})
    assert info.generation == {"eos_id": (2, 3), "process": None, "temperature": 1.0, "top_k": 50, "top_p": 0.9}
    assert pickle.loads(pickle.dumps(info)).generation == info.generation
    assert info_for(tmp_path, {"eos_token_id": 2, "top_p": 0.9}).generation == {"eos_id": (2,), "process": None}
    info = info_for(tmp_path, {"do_sample": True, "typical_p": 0.5, "stop_strings": ["."]})
    with pytest.raises(ValueError, match=r"stop_strings=\['.'\], typical_p=0.5"):
        _ = info.generation
    with pytest.raises(ValueError, match="not in Transformers' form: suppress_tokens must hold token ids"):
        _ = info_for(tmp_path, {"suppress_tokens": ["a"]}).generation


def test_a_setting_that_is_not_implemented_is_refused_with_a_way_round_it(tmp_path):
    info = info_for(tmp_path, {"eos_token_id": 2, "sequence_bias": [[[5], 9.0]]})
    with pytest.raises(ValueError, match=r"generation_config=\{'sequence_bias': None\}"):
        _ = info.generation
    info = jf.pretrained_info(tmp_path, generation_config={"sequence_bias": None, "max_new_tokens": 4})
    assert info.generation == {"eos_id": (2,), "process": None, "max_new_tokens": 4}


@pytest.mark.torch
def test_whispers_languages_are_those_of_transformers():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert LANGUAGE_CODES == TO_LANGUAGE_CODE


@pytest.mark.slow
def test_called_from_another_function_the_prompt_is_the_start_ids(tmp_path):
    process = info_for(tmp_path, {"bos_token_id": 1, "no_repeat_ngram_size": 2}).generation["process"]
    logits = jax.jit(process.__call__)(np.zeros((1, 5), np.float32), np.array([[4, 1, -1]]), 2)
    assert logits.tolist() == [[0, 0, 0, 0, -np.inf]]
