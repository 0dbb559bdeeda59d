"""Models by name, through the real client, from a stand-in for the Hub on 127.0.0.1."""

import hashlib
import http.server
import json
import re
import socket
import threading
import time
import types
import urllib.parse

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import no_warnings
from interop.hub.small_gpt2 import GPT2, TENSORS, contents, publish, publish_embedder

import jaxformer as jf
from jaxformer.interop.hub.info import PretrainedInfo

pytestmark = no_warnings
NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
POOLING = "1_Pooling/config.json"


def entry(file, folder):
    body = file.read_bytes()
    return {
        "type": "file",
        "path": str(file.relative_to(folder)),
        "size": len(body),
        "oid": hashlib.sha1(body).hexdigest(),
    }


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves each revision's commit, its listing and its files, from the folder that is named after that commit."""

    def do_HEAD(self):
        hub, path = self.server.hub, urllib.parse.urlparse(self.path).path
        route, revision, filename = re.fullmatch(rf".*/{NAME}/?([^/]*)/?([^/]*)/?(.*)", path).groups()
        commit = hub.branches.get(revision or "main", revision)
        folder, headers = hub.root / commit, {}
        hub.branches |= hub.moves
        if status := hub.failures.get(filename, hub.failures.get("*")):
            body = b""
        elif not folder.exists():
            status, body, headers = 404, b"", {"X-Error-Code": "RevisionNotFound"}
        elif route == "tree":
            status, body = 200, json.dumps([entry(file, folder) for file in folder.rglob("*.*")]).encode()
        elif route != "resolve":
            status, body = 200, json.dumps({"id": NAME, "sha": commit}).encode()
        elif (folder / filename).exists():
            status, body = 200, (folder / filename).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        else:
            status, body, headers = 404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The Hub's state, with an empty cache. The client's pauses between retries are noted in `waits`, and skipped."""
    constants = huggingface_hub.constants

    def point_at(port):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def fail(how):
        if how == "offline mode":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif how == "no network":
            point_at(deaf.getsockname()[1])
        else:
            hub.failures["*"] = how

    hub = server.hub = types.SimpleNamespace(
        root=tmp_path, branches={"main": OLD}, moves={}, failures={}, waits=[], fail=fail
    )
    point_at(server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", hub.waits.append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # It never listens, so connections are refused.
        yield hub


def test_a_branch_that_moves_during_a_download(hub):
    publish(hub.root / OLD), publish(hub.root / NEW, {name: -x for name, x in TENSORS.items()})
    hub.moves = {"main": NEW}
    for sign in (1, -1):
        params, _ = jf.from_pretrained(NAME, revision="main")
        np.testing.assert_array_equal(params.embedding.tokens, sign * TENSORS["wte.weight"])


def test_the_way_back_from_another_revision(hub):
    publish(hub.root / OLD, config=GPT2 | {"eos_token_id": 1})
    publish(hub.root / NEW, config=GPT2 | {"eos_token_id": 2})
    hub.branches["tuned"] = NEW
    jf.save_pretrained(hub.root / "out", *jf.from_pretrained(NAME, revision="tuned"), like=NAME, revision="tuned")
    assert json.loads((hub.root / "out/config.json").read_text())["eos_token_id"] == 2


def test_no_network(hub):
    hub.fail("offline mode")
    with pytest.raises(ConnectionError, match="some/model is not in the local cache"):
        jf.from_pretrained(NAME)


@pytest.mark.parametrize(("how", "shards"), [("no network", 1), ("offline mode", 2), (503, 2)])
def test_a_model_that_another_library_cached_loads_without_waiting(hub, how, shards):
    """The cache holds its files, and no record of those that it lacks."""
    for file in publish(hub.root / OLD, shards=shards).iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)
    hub.fail(how)
    np.testing.assert_array_equal(jf.from_pretrained(NAME)[0].embedding.tokens, TENSORS["wte.weight"])
    assert hub.waits == []


def test_no_such_revision(hub):
    with pytest.raises(FileNotFoundError, match="no such model or revision"):
        jf.from_pretrained(NAME, revision="mistyped")


def test_after_one_load_nothing_needs_the_network(hub, capsys):
    publish_embedder(hub.root / OLD)
    (hub.root / OLD / "tokenizer.json").write_text("{}")
    jf.from_pretrained(NAME)
    hub.fail("no network")
    capsys.readouterr()
    assert jf.pretrained_info(NAME) == PretrainedInfo((7,), (), (), "mean", False)
    jf.save_pretrained(hub.root / "out", *jf.from_pretrained(NAME), like=NAME)
    assert set(contents(hub.root / "out")) == set(contents(hub.root / OLD))
    assert hub.waits == [] and capsys.readouterr().err == ""


def test_only_the_weights_that_are_read_are_fetched(hub):
    publish(publish(hub.root / OLD, shards=2))
    (hub.root / OLD / "pytorch_model.bin").write_text("a pickle")
    snapshot = hub.root / "cache/models--some--model/snapshots" / OLD
    jf.pretrained_info(NAME)
    assert set(contents(snapshot)) == {"config.json"}
    jf.from_pretrained(NAME)
    assert set(contents(snapshot)) == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("filename", "status"), [(POOLING, 429), ("modules.json", 500), ("generation_config.json", 403)]
)
def test_a_file_that_cannot_be_fetched_is_not_taken_as_absent(hub, filename, status):
    publish_embedder(hub.root / OLD)
    hub.failures[filename] = status
    with pytest.raises(ConnectionError, match="could not be fetched"):
        jf.pretrained_info(NAME)
    hub.fail("offline mode")
    with pytest.raises(ConnectionError, match="is not in the local cache"):
        jf.pretrained_info(NAME)


def test_offline_a_file_that_may_exist_is_not_taken_as_absent(hub):
    """Another library has fetched the weights, and has never asked for the generation settings or the tokenizer."""
    publish_embedder(hub.root / OLD)
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.fail("offline mode")
    with pytest.raises(ConnectionError, match=r"generation_config\.json is not in the local cache"):
        jf.pretrained_info(NAME)
    with pytest.raises(ConnectionError, match=r"tokenizer\.json is not in the local cache") as error:
        jf.save_pretrained(hub.root / "out", *jf.from_pretrained(NAME), like=NAME)
    jf.save_pretrained(hub.root / "out", *jf.from_pretrained(NAME), like=str(error.value).split("the folder ")[1])
    assert set(contents(hub.root / "out")) == {"config.json", "model.safetensors"}


def test_offline_a_file_that_another_library_found_absent_is_absent(hub):
    publish(hub.root / OLD, config=GPT2 | {"eos_token_id": 3})
    huggingface_hub.hf_hub_download(NAME, "config.json")
    for name in ("generation_config.json", "tokenizer_config.json"):
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(NAME, name)
    hub.fail("no network")
    assert jf.pretrained_info(NAME).eos_ids == (3,) and hub.waits == []


def test_an_adapter_is_seen_without_being_fetched(hub):
    (publish(hub.root / OLD) / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        jf.from_pretrained(NAME)


def test_another_revision_does_not_overwrite_a_saved_one(hub):
    publish(hub.root / OLD), publish(hub.root / NEW)
    model = jf.from_pretrained(NAME)
    for _ in range(2):
        jf.save_pretrained(hub.root / "out", *model, like=NAME)
    with pytest.raises(FileExistsError, match="was not saved with like="):
        jf.save_pretrained(hub.root / "out", *model, like=NAME, revision=NEW)
