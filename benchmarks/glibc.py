"""Time a block's forward and backward pass under settings of glibc's allocator, for jaxformer and for its peers.

A setting is read when a process starts, so this runs block.py once for each, in turns, and reports medians. Arguments
that it does not know, such as --torch-python, go to block.py.
"""

import argparse
import collections
import os
import statistics
import subprocess
import sys
from pathlib import Path

from timing import describe, print_header

FOUR_GIB = str(2**32)
SETTINGS = {
    "default": {},
    "huge pages": {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    "keep memory": {"MALLOC_MMAP_THRESHOLD_": FOUR_GIB, "MALLOC_TRIM_THRESHOLD_": FOUR_GIB, "MALLOC_ARENA_MAX": "1"},
}
PEERS = ["Flax NNX", "PyTorch"]


def run_block_benchmark(setting: dict[str, str], flags: list[str]) -> list[dict[str, str]]:
    """The rows of block.py's table, by the names of its columns."""
    script = str(Path(__file__).with_name("block.py"))
    command = [sys.executable, script, "--passes", "forward+backward", "--peers", "flax", "--rounds", "3", *flags]
    printed = subprocess.check_output(command, env=os.environ | setting, text=True)
    header, *rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["base", "long"])
    parser.add_argument("--runs", type=int, default=3, help="of block.py, for each setting")
    args, flags = parser.parse_known_args()

    runs = collections.defaultdict(list)
    for _ in range(args.runs):
        for name, setting in SETTINGS.items():
            for row in run_block_benchmark(setting, ["--shapes", *args.shapes, *flags]):
                runs[row["shape"], name].append(row)

    print(describe("flax"), end="\n\n")
    print_header("shape", "setting", "ms", *(f"{peer}: ms (÷ ours)" for peer in PEERS))
    for shape in args.shapes:
        for name in SETTINGS:
            rows = runs[shape, name]
            cells = [shape, name, f"{statistics.median(float(row['ms']) for row in rows):.0f}"]
            for peer in PEERS:
                milliseconds = statistics.median(float(row["ms"]) * float(row[peer]) for row in rows)
                cells.append(f"{milliseconds:.0f} ({statistics.median(float(row[peer]) for row in rows):.2f})")
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
