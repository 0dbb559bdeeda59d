"""Models by name, through the real client, from a stand-in for the Hub on 127.0.0.1."""

import hashlib
import http.server
import json
import socket
import threading
import time
import types

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import no_warnings
from interop.hub.small_gpt2 import GPT2, TENSORS, publish

import jaxformer as jf

pytestmark = no_warnings
NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
POOLING = "1_Pooling/config.json"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves /NAME/resolve/REVISION/FILE from the folder of that revision's commit, with the Hub's headers."""

    def do_HEAD(self):
        hub = self.server.hub
        revision, filename = self.path.removeprefix(f"/{NAME}/resolve/").split("/", 1)
        commit = hub.branches.get(revision, revision)
        file, body = hub.root / commit / filename, b""
        hub.branches |= hub.moves
        if status := hub.failures.get(filename, hub.failures.get("*")):
            headers = {}
        elif file.exists():
            status, body = 200, file.read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        else:
            status, headers = 404, {} if hub.is_mirror else {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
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
        root=tmp_path, branches={"main": OLD}, moves={}, failures={}, is_mirror=False, waits=[], fail=fail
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


def publish_embedder(folder):
    (publish(folder) / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / "1_Pooling").mkdir()
    (folder / POOLING).write_text('{"pooling_mode_mean_tokens": true}')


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
    with pytest.raises(ConnectionError, match=r"some/model: config\.json is not in the local cache"):
        jf.from_pretrained(NAME)


@pytest.mark.parametrize(("how", "shards"), [("no network", 1), ("offline mode", 2), (503, 2)])
def test_a_model_that_another_library_cached_loads_without_waiting(hub, how, shards):
    """The cache holds its files, and no record of those that it lacks."""
    for file in publish(hub.root / OLD, shards=shards).iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)
    hub.fail(how)
    np.testing.assert_array_equal(jf.from_pretrained(NAME)[0].embedding.tokens, TENSORS["wte.weight"])
    assert hub.waits == []


def test_settings_that_were_read_once_need_no_network(hub):
    publish(hub.root / OLD, config=GPT2 | {"eos_token_id": 3})
    jf.pretrained_info(NAME)
    hub.fail("no network")
    assert jf.pretrained_info(NAME).eos_ids == (3,) and hub.waits == []


@pytest.mark.parametrize(
    ("filename", "how"),
    [(POOLING, "offline mode"), (POOLING, 429), (POOLING, 503), ("modules.json", 500), ("generation_config.json", 429)],
)
def test_a_file_that_cannot_be_fetched_is_not_taken_as_absent(hub, filename, how):
    publish_embedder(hub.root / OLD)
    for other in {"config.json", "generation_config.json", "modules.json"} - {filename}:
        huggingface_hub.hf_hub_download(NAME, other)
    hub.fail(how)
    with pytest.raises(ConnectionError, match=filename):
        jf.pretrained_info(NAME)


@pytest.mark.parametrize("status", [403, 503])
def test_a_file_that_matters_only_to_a_warning_does_not_stop_an_export(hub, status):
    publish(hub.root / OLD)
    hub.failures["modules.json"] = status
    params, cfg = jf.from_pretrained(NAME)
    jf.save_pretrained(hub.root / "out", params.replace(head=None), cfg, like=NAME)
    np.testing.assert_array_equal(jf.from_pretrained(hub.root / "out")[0].embedding.tokens, TENSORS["wte.weight"])


def test_offline_a_file_that_may_exist_is_named(hub):
    publish_embedder(hub.root / OLD)
    jf.from_pretrained(NAME)
    assert jf.pretrained_info(NAME) == ((7,), (), (), "mean", False)
    (hub.root / "cache/models--some--model/snapshots" / OLD / "generation_config.json").unlink()
    hub.fail("offline mode")
    with pytest.warns(UserWarning, match=r"generation_config\.json is not in the local cache"):
        assert jf.pretrained_info(NAME) == ((), (), (), "mean", False)


def test_a_mirror_whose_404_has_no_error_code(hub):
    publish(hub.root / OLD, config=GPT2 | {"eos_token_id": 3}, shards=2)
    hub.is_mirror = True
    np.testing.assert_array_equal(jf.from_pretrained(NAME)[0].embedding.tokens, TENSORS["wte.weight"])
    assert jf.pretrained_info(NAME).eos_ids == (3,)


@pytest.mark.slow
@pytest.mark.parametrize(("cached", "copied"), [("tokenizer.json", ["tokenizer.json"]), ("tokenizer_config.json", [])])
def test_offline_the_cached_part_of_a_tokenizer_is_copied_if_it_has_a_vocabulary(hub, cached, copied):
    publish_embedder(hub.root / OLD)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (hub.root / OLD / name).write_text("{}")
    for name in (cached, "generation_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    model = jf.from_pretrained(NAME)
    hub.fail("no network")
    with pytest.warns(UserWarning, match="could not fetch tokenizer"):
        jf.save_pretrained(hub.root / "out", *model, like=NAME)
    assert [file.name for file in (hub.root / "out").glob("tokenizer*")] == copied and hub.waits == []


@pytest.mark.slow
def test_a_tokenizers_file_that_is_refused_is_named(hub):
    (publish(hub.root / OLD) / "vocab.json").write_text("{}")
    hub.failures["merges.txt"] = 403
    with pytest.warns(UserWarning, match=r"could not fetch merges\.txt"):
        jf.save_pretrained(hub.root / "out", *jf.from_pretrained(NAME), like=NAME)
