"""`save_pretrained`, as far as it can be checked without PyTorch."""

import json
import re
import stat

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LoRA, close, no_warnings, normal
from interop.hub.small_gpt2 import GPT2, TENSORS, contents, publish, publish_embedder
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


def refused(target, model, like, message):
    before = contents(target)
    with pytest.raises(FileExistsError, match=f"{message}.* Save to a new or empty folder"):
        jf.save_pretrained(target, *model, like=like)
    assert contents(target) == before


def test_a_head_that_was_not_loaded_is_not_destroyed(tmp_path):
    source, out = (
        publish(tmp_path / "in", TENSORS | {"score.weight": normal(2, 8)}, GPT2 | CLASSIFIER),
        tmp_path / "out",
    )
    with pytest.warns(UserWarning, match="task_head=True"):
        headless = jf.from_pretrained(source)
    refused(source, headless, source, r"holds score\.weight, which params lack")
    for target in (source, out):
        jf.save_pretrained(target, *jf.from_pretrained(source, task_head=True), like=source)
        np.testing.assert_array_equal(load_file(target / "model.safetensors")["score.weight"], normal(2, 8))
    refused(out, headless, source, r"holds score\.weight, which params lack")


def test_another_model_is_not_overwritten(tmp_path):
    """The two have the same config, as two tunings of one base do."""
    a, b = publish(tmp_path / "a"), publish(tmp_path / "b", {name: -x for name, x in TENSORS.items()})
    jf.save_pretrained(saved := tmp_path / "saved", *jf.from_pretrained(a), like=a)
    for target in (a, saved, publish(tmp_path / "sharded", shards=2)):
        refused(target, jf.from_pretrained(b), b, "was not saved with like=")


@pytest.mark.parametrize("name", ["config.json", "pytorch_model.bin", "modules.json", "adapter_config.json"])
def test_a_folder_with_a_piece_of_another_model_is_refused(tmp_path, name):
    (target := tmp_path / "out").mkdir()
    (target / name).write_text("{}")
    refused(target, jf.from_pretrained(source := publish(tmp_path / "in")), source, "holds a (model|PEFT adapter)")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_saving_again_and_saving_in_place_keep_the_pooling(tmp_path, bucket, where):
    params, cfg = jf.from_pretrained(source := publish_embedder(tmp_path / "in"))
    target = tmp_path / "out" if where == "folder" else "gs://bucket/out"
    for factor, like in enumerate([source, source, target, source]):
        jf.save_pretrained(target, jax.tree.map(lambda x, by=factor: np.asarray(x) * by, params), cfg, like=like)
        np.testing.assert_array_equal(jf.from_pretrained(target)[0].embedding.tokens, factor * TENSORS["wte.weight"])
    assert jf.pretrained_info(target).pooling == "mean"


def test_a_classifier_does_not_take_the_pooling_of_its_base(tmp_path):
    params, cfg = jf.from_pretrained(source := publish_embedder(tmp_path / "in"))
    head = jf.TaskHead(jf.Linear(normal(8, 2)), pooling="last")
    jf.save_pretrained(tmp_path / "out", params.replace(head=head), cfg, like=source)
    assert set(contents(tmp_path / "out")) == {"config.json", "model.safetensors"}


def test_a_users_generation_settings_stay(tmp_path):
    params, cfg = jf.from_pretrained(source := publish(tmp_path / "in", config=GPT2 | {"eos_token_id": 3}))
    (source / "generation_config.json").write_text('{"top_k": 2}')
    jf.save_pretrained(target := tmp_path / "out", params, cfg, like=source)
    assert json.loads((target / "generation_config.json").read_text()) == {"top_k": 2}
    (file := target / "generation_config.json").write_text(text := '{"eos_token_id":4,   "top_k":7}')
    jf.save_pretrained(target, params, cfg, like=source)
    assert file.read_text() == text


def test_a_float32_kernel_among_bfloat16_weights_is_not_rounded(tmp_path):
    """The query shares its tensor with the key and the value."""
    params, cfg = jf.from_pretrained(source := publish(tmp_path / "in"), dtype=jnp.bfloat16)
    merged = jf.modify(params, "stack.blocks.0.attention.query.kernel", lambda _: normal(8, 8))
    for model, dtype in ((params, "bfloat16"), (merged, "float32")):
        jf.save_pretrained(tmp_path / "out", model, cfg, like=source)
        assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == dtype
    expected = np.concatenate([normal(8, 8), TENSORS["h.0.attn.c_attn.weight"][:, 8:]], axis=1)
    found = load_file(tmp_path / "out/model.safetensors")["transformer.h.0.attn.c_attn.weight"]
    np.testing.assert_array_equal(found, expected)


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
