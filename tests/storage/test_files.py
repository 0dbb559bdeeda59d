"""Writing tensors, and replacing files."""

import numpy as np
import pytest
import safetensors.numpy

from jaxformer.storage import paths
from jaxformer.storage.tensor_files import read_header, write_tensors


def test_arrays_are_written_in_row_order_however_they_lie_in_memory(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    views = {"turned": x.T, "sliced": x[:, ::2], "reversed": x[0, ::-1], "repeated": np.broadcast_to(x[1, 1], 3)}
    write_tensors(tmp_path / "file", views | {"scalar": x[1, 2, ...]}, {})
    assert {name: x.tolist() for name, x in safetensors.numpy.load_file(tmp_path / "file").items()} == {
        "turned": [[0, 3], [1, 4], [2, 5]],
        "sliced": [[0, 2], [3, 5]],
        "reversed": [2, 1, 0],
        "repeated": [4, 4, 4],
        "scalar": 5,
    }


def test_rows_of_no_width_can_be_read_in_pieces(tmp_path):
    safetensors.numpy.save_file({"x": np.zeros((3, 0), np.float32)}, tmp_path / "file")
    assert [(start, x.shape) for start, x in read_header(tmp_path / "file")[1]["x"].pieces()] == [(0, (3, 0))]


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_a_new_one_gets_the_usual(tmp_path, mode):
    def write(file):
        file.write_text("new")
        file.chmod(0o700)

    (tmp_path / "usual").touch()
    for name in ("alone", "among others"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    for name in ("alone", "new alone"):
        with paths.replacing(paths.resolve(tmp_path / name)) as draft:
            assert draft.stat().st_mode & 0o777 == 0o600
            write(draft)
    with paths.replacing_files(paths.resolve(tmp_path), ("among others", "new among others")) as draft:
        write(draft / "among others")
        write(draft / "new among others")
    usual = (tmp_path / "usual").stat().st_mode & 0o777
    assert {file.name: (file.stat().st_mode & 0o777, file.read_text()) for file in tmp_path.iterdir()} == {
        "usual": (usual, ""),
        "alone": (mode, "new"),
        "among others": (mode, "new"),
        "new alone": (usual, "new"),
        "new among others": (usual, "new"),
    }
