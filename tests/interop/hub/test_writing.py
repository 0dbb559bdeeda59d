"""`save_pretrained`, as far as it can be checked without PyTorch."""

import contextlib
import json
import re
import stat

import chex
import jax
import numpy as np
import pytest
from helpers import LoRA, close, no_warnings, normal
from interop.hub.small_gpt2 import GPT2, TENSORS, publish
from safetensors.numpy import load_file

import jaxformer as jf
from jaxformer.interop.hub.families import recognise

pytestmark = no_warnings


@pytest.mark.parametrize("where", ["new", "itself", "bucket"])
def test_the_way_back_writes_the_same_tensors_and_keeps_other_files(tmp_path, bucket, where):
    (publish(source := tmp_path / "in") / "tokenizer.json").write_text("{}")
    target = {"new": tmp_path / "a" / "b", "itself": source, "bucket": "gs://bucket/out"}[where]
    jf.save_pretrained(target, *jf.from_pretrained(source), like=source)
    folder = bucket / "out" if where == "bucket" else target
    chex.assert_trees_all_equal(
        load_file(folder / "model.safetensors"), {f"transformer.{k}": x for k, x in TENSORS.items()}
    )
    assert {file.name for file in folder.iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (
            "stack.blocks.0.ffn.up",
            lambda up: LoRA(up, normal(8, 1), normal(1, 32)),
            "blocks.0.ffn.up is LoRA.*a Linear",
        ),
        ("stack.blocks.0.ffn_post", lambda _: jf.Scale(normal(8)), "ffn_post is Scale.*has nothing"),
        ("stack.final_norm.bias", lambda _: None, "final_norm.bias is None"),
        ("embedding.tokens", lambda table: table[:5], r"tokens is float32\[5, 8\]"),
        ("head", lambda _: jf.TaskHead(jf.Linear(normal(8, 2)), pooling="max"), "the heads of GPT2 are"),
    ],
)
def test_params_that_no_longer_fit_are_refused(tmp_path, path, change, message):
    params, cfg = jf.from_pretrained(publish(tmp_path))
    with pytest.raises(ValueError, match=message):
        jf.save_pretrained(tmp_path / "out", jf.modify(params, path, change), cfg, like=tmp_path)
    with pytest.raises(ValueError, match=r"cfg\.window is 3"):
        jf.save_pretrained(tmp_path / "out", params, cfg.replace(window=3), like=tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_save_that_fails_changes_nothing(tmp_path, monkeypatch):
    params, cfg = jf.from_pretrained(publish(tmp_path))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", full_disk)
    for target in (tmp_path, tmp_path / "new"):
        with pytest.raises(OSError, match="could not save"):
            jf.save_pretrained(target, params, cfg, like=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_a_head_that_was_tied_afterwards_is_written(tmp_path, layout):
    publish(tmp_path, TENSORS | {"lm_head.weight": normal(10, 8)}, GPT2 | {"tie_word_embeddings": False})
    params, cfg = jf.from_pretrained(tmp_path)
    params = jax.tree.map(layout, params.replace(head=jf.HeadParams()))
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path)
    expected = {f"transformer.{name}": x for name, x in TENSORS.items()} | {"lm_head.weight": TENSORS["wte.weight"]}
    chex.assert_trees_all_equal(load_file(tmp_path / "out/model.safetensors"), expected)


@pytest.mark.parametrize("is_classifier", [False, True])
@pytest.mark.parametrize(("generation", "ends"), [(None, (3,)), ({"eos_token_id": [3, 4]}, (3, 4))])
def test_another_models_end_token_does_not_stay(tmp_path, generation, ends, is_classifier):
    source = publish(tmp_path / "in", config=GPT2 | {"eos_token_id": 3, "pad_token_id": 0})
    if generation is not None:
        (source / "generation_config.json").write_text(json.dumps(generation))
    file = publish(target := tmp_path / "out") / "generation_config.json"
    file.write_text('{"eos_token_id": 9, "top_k": 7}')
    params, cfg = jf.from_pretrained(source)
    if is_classifier:
        params = params.replace(head=jf.TaskHead(jf.Linear(normal(8, 2)), pooling="last"))
    is_replaced = generation is not None and not is_classifier
    with contextlib.nullcontext() if is_replaced else pytest.warns(UserWarning, match="'eos_token_id': 9"):
        jf.save_pretrained(target, params, cfg, like=source)
    assert jf.pretrained_info(target).eos_ids == ends
    assert json.loads(file.read_text()).get("top_k") == (None if is_replaced else 7)


def test_a_users_generation_settings_stay(tmp_path):
    params, cfg = jf.from_pretrained(source := publish(tmp_path / "in", config=GPT2 | {"eos_token_id": 3}))
    file = publish(target := tmp_path / "out") / "generation_config.json"
    file.write_text(text := '{"eos_token_id":3,   "top_k":7}')
    jf.save_pretrained(target, params, cfg, like=source)
    assert file.read_text() == text


@pytest.mark.parametrize(("name", "content"), [("adapter_config.json", "{}"), ("modules.json", "[]")])
def test_another_models_adapter_or_modules_are_named(tmp_path, name, content):
    params, cfg = jf.from_pretrained(source := publish(tmp_path / "in"))
    (publish(target := tmp_path / "out") / name).write_text(content)
    with pytest.warns(UserWarning, match=f"holds a {name} that .* lacks"):
        jf.save_pretrained(target, params, cfg, like=source)
    jf.save_pretrained(target, params, cfg, like=target)  # Its own are no cause for a warning.
    assert (target / name).read_text() == content


def test_the_config_does_not_point_to_the_originals_files(tmp_path):
    params, cfg = jf.from_pretrained(publish(tmp_path))
    pointers = {"transformers_weights": "model.safetensors.index.json", "auto_map": {"AutoModel": "own.Model"}}
    jf.save_pretrained(tmp_path / "out", params, cfg, like=publish(tmp_path, config=GPT2 | pointers, shards=2))
    assert not set(pointers) & set(json.loads((tmp_path / "out/config.json").read_text()))


def test_files_that_are_replaced_keep_their_modes(tmp_path):
    params, cfg = jf.from_pretrained(publish(tmp_path))
    modes = {"model.safetensors": 0o600, "config.json": 0o640}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    jf.save_pretrained(tmp_path, params, cfg, like=tmp_path)
    assert {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in modes} == modes


@pytest.mark.parametrize(
    ("name", "value"), [("norm_eps", 0.5), ("norm", "rms"), ("activation", "relu"), ("positions", "sinusoidal")]
)
def test_a_layer_pattern_does_not_hide_a_change_outside_the_layers(tmp_path, name, value):
    llama = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    params, cfg = jf.from_pretrained(publish(tmp_path))
    if name == "positions":  # A pattern cannot restore learned ones. The config is checked before the params.
        llama["vocab_size"] = cfg.vocab_size
        cfg = recognise(llama)[2]
        publish(tmp_path, config=llama)
    hidden = cfg.replace(**{name: value}, layer_pattern=({name: getattr(cfg, name)},))
    with pytest.raises(ValueError, match=rf"cfg\.{name} is {value!r} outside the layers"):
        jf.save_pretrained(tmp_path / "out", params, hidden, like=tmp_path)


NAMED = {"id2label": {"0": "no", "1": "yes"}}
CLASSIFIER = {"architectures": ["GPT2ForSequenceClassification"], "problem_type": "multi_label_classification"}


@pytest.mark.parametrize(
    ("old", "head", "labels"),
    [
        (NAMED, jf.TaskHead(jf.Linear(normal(8, 2)), pooling="last"), ("no", "yes")),
        (NAMED | CLASSIFIER, jf.TaskHead(jf.Linear(normal(8, 2)), pooling="last"), ("no", "yes")),
        (NAMED | CLASSIFIER, jf.TaskHead(jf.Linear(normal(8, 1)), pooling="last"), ("LABEL_0",)),
        (NAMED | CLASSIFIER, jf.TaskHead(jf.Linear(normal(8, 2), normal(2))), ("LABEL_0", "LABEL_1")),
        (NAMED | CLASSIFIER, jf.HeadParams(), ()),
        ({"num_labels": 5}, jf.TaskHead(jf.Linear(normal(8, 2)), pooling="last"), ("LABEL_0", "LABEL_1")),
    ],
)
def test_labels_stay_only_with_a_head_that_they_fit(tmp_path, old, head, labels):
    params, cfg = jf.from_pretrained(publish(tmp_path, config=GPT2 | old | {"pad_token_id": 0, "eos_token_id": 1}))
    jf.save_pretrained(tmp_path, params.replace(head=head), cfg, like=tmp_path)
    assert jf.pretrained_info(tmp_path).labels == labels
    config = json.loads((tmp_path / "config.json").read_text())
    assert ("problem_type" in config) == ("problem_type" in old and "yes" in labels)


@pytest.mark.slow
def test_adapters_and_quantized_weights_are_refused_with_the_call_that_mends_them(tmp_path):
    like = publish(tmp_path / "like")
    params, cfg = jf.from_pretrained(like)
    quantized = jf.quantize(params)
    for changed, call in [
        (quantized, "dequantize(params)"),
        (jf.add_lora(jax.random.key(0), quantized, "stack", rank=2), "merge_lora(params)"),
        (jf.add_lora(jax.random.key(0), quantized, "stack.blocks.0.ffn", rank=2), "dequantize(merge_lora(params))"),
    ]:
        with pytest.raises(ValueError, match=re.escape(f"save {call} instead")):
            jf.save_pretrained(tmp_path / "out", changed, cfg, like=like)
        jf.save_pretrained(tmp_path / "out", eval(call, vars(jf) | {"params": changed}), cfg, like=like)
        close(jf.from_pretrained(tmp_path / "out")[0], jf.dequantize(quantized))
