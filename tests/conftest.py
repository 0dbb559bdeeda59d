import socket

import fsspec.implementations.local
import pytest
from etils import epath
from orbax.checkpoint._src.path import gcs_utils


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A folder that stands in for gs://bucket, for epath and for Orbax. Nothing may reach the network."""
    (root := tmp_path / "gs" / "bucket").mkdir(parents=True)
    (tmp_path / "cwd").mkdir()

    def local(path):
        return str(path).replace("gs://", f"{root.parent}/")

    class Files(fsspec.implementations.local.LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(local(path))

        def glob(self, pattern):
            return [path.removeprefix(f"{root.parent}/") for path in super().glob(pattern)]

    real = epath.backend.fsspec_backend.fs
    monkeypatch.setattr(epath.backend.fsspec_backend, "fs", lambda path: Files() if "://" in str(path) else real(path))
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": local(path)})
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail(f"looked up {args}"))
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: pytest.fail(f"connected to {address}"))
    monkeypatch.chdir(tmp_path / "cwd")
    yield root
    assert not list((tmp_path / "cwd").iterdir()), "something was written to the working folder"
