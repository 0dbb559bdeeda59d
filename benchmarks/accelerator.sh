#!/usr/bin/env bash
# The tests, then the block benchmark, on whatever accelerator JAX finds. Arguments go to the benchmark.
set -uo pipefail
cd "$(dirname "$0")/.."
python -c 'import jax; print("Running on", jax.devices())' || exit
python -m pytest -q
tests=$?
python benchmarks/block.py "$@" && exit "$tests"
