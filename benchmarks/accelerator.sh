#!/usr/bin/env bash
# Is jaxformer right and quick on this GPU or TPU? Runs the kernels' tests, the copy task and the benchmarks.
# Each stage has a time limit, and together they stay under ten minutes. Arguments go to the block benchmark.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
platform=$(python -c 'import jax; print(jax.default_backend())') || exit
if [ "$platform" = cpu ] && [ "${JAX_PLATFORMS:-}" != cpu ]; then
  echo 'JAX finds no accelerator: install "jax[cuda13]" or "jax[tpu]". Set JAX_PLATFORMS=cpu to run on the CPU.' >&2
  exit 2
fi
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
failed=()

stage() {  # name, seconds, command
  local start=$SECONDS
  printf '\n== %s\n' "$1"
  timeout "${@:2}" || failed+=("$1 (status $?; 124 is the time limit)")
  echo "== $1 took $((SECONDS - start)) s"
}

toy='import json, sys, train_toy
train_toy.main(["--dtype", "bfloat16", "--out", sys.argv[1]])
sys.exit(json.load(open(sys.argv[1] + "/metrics.json"))["exact_match"] < 0.99)'

if [ "$platform" = tpu ]; then  # One process owns a TPU, which has no float64.
  chosen=(-k "splash and not cudnn and not transforms and not pairs and not strict")
else
  chosen=(-k "not splash" -n auto --maxprocesses 8)
fi
stage tests 200 python -m pytest -q -m "not compile" "${chosen[@]}" \
  tests/kernels/test_{conformance,protocol,mosaic,cudnn}.py tests/test_half_precision.py
stage "copy task" 50 python -c "$toy" "$out"
stage "attention alone" 40 python benchmarks/attention.py
stage "mosaic beside its peers" 130 python benchmarks/fused.py --rounds 3
stage "block in bfloat16" 85 python benchmarks/block.py --dtype bfloat16 --rounds 3 "$@"
stage "block in float32" 85 python benchmarks/block.py --dtype float32 --rounds 3 "$@"

for name in "${failed[@]}"; do echo "FAILED: $name"; done
exit $((${#failed[@]} > 0))
