"""The tokenizer, chat template and preprocessor that `save_pretrained` copies."""

import pytest
from helpers import no_warnings
from interop.hub.changed_models import grown
from interop.hub.small_gpt2 import publish
from interop.hub.tiny_models import IMAGE, tiny

import jaxformer as jf

TOKENIZER = {"vocab.json": b'{"a":  0}', "merges.txt": b"a b\r\n", "spiece.model": b"\xff\x00"}
TEMPLATE = {"chat_template.jinja": b"{{ messages }}"}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def other_files(folder):
    ours = ("config.json", "model.safetensors")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in ours}


@pytest.mark.slow
@no_warnings
@pytest.mark.parametrize(
    ("own", "copied"),
    [
        ({}, TOKENIZER | TEMPLATE),
        ({"tokenizer.json": b"mine"}, {}),
        ({"chat_template.json": b"mine"}, TOKENIZER),
    ],
)
def test_files_are_copied_unless_the_folder_has_its_own(tmp_path, own, copied):
    never = {"tokenization_own.py": b"", "tokenizer.pkl": b"", "training_args.bin": b""}
    source = write(publish(tmp_path / "in"), TOKENIZER | TEMPLATE | never)
    jf.save_pretrained(target := write(tmp_path / "out", own), *jf.from_pretrained(source), like=source)
    assert other_files(target) == own | copied


@pytest.mark.slow
@no_warnings
def test_only_an_old_tokenizer_for_a_grown_vocabulary_gives_a_warning(tmp_path, bucket):
    write(publish(bucket / "in"), TOKENIZER)
    model = grown(*jf.from_pretrained(source := "gs://bucket/in"))
    with pytest.warns(UserWarning, match="the vocabulary has grown"):
        jf.save_pretrained(tmp_path / "out", *model, like=source)
    assert other_files(tmp_path / "out") == TOKENIZER
    jf.save_pretrained(write(tmp_path / "own", {"tokenizer.json": b"mine"}), *model, like=source)


@pytest.mark.slow
def test_a_copy_that_fails_changes_nothing(tmp_path, monkeypatch):
    source, target = write(publish(tmp_path / "in"), TOKENIZER), write(tmp_path / "out", {})

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(OSError, match="could not save"):
        jf.save_pretrained(target, *jf.from_pretrained(source), like=source)
    assert not list(target.iterdir())


@pytest.mark.torch
def test_an_image_models_preprocessor(tmp_path):
    tiny("ViTModel", IMAGE, tmp_path)
    write(tmp_path, files := {"preprocessor_config.json": b'{"size": 16}'})
    jf.save_pretrained(tmp_path / "out", *jf.from_pretrained(tmp_path), like=tmp_path)
    assert other_files(tmp_path / "out") == files


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_transformers_opens_the_tokenizer(tmp_path, name):
    import transformers

    jf.save_pretrained(tmp_path, *jf.from_pretrained(name), like=name)
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(source) for source in (tmp_path, name))
    text = "Grüße from the way back!"
    assert ours(text) == theirs(text)
    assert ours.special_tokens_map == theirs.special_tokens_map
    if "Instruct" in name:
        chat = [{"role": "user", "content": text}]
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
