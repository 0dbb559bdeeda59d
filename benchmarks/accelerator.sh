#!/usr/bin/env bash
# Is jaxformer right and quick on this GPU or TPU? Runs the kernels' tests, the copy task and the benchmarks.
#   benchmarks/accelerator.sh [STAGE ...] [options of block.py]      With no stage named, all run.
#   OUT      the folder that gets a log for each stage (default: runs/accelerator)
#   LIMIT    the seconds after which a stage is interrupted (default: 540, so that it ends within ten minutes)
#   WORKERS  how many processes run the tests (default: one for each core)
set -uo pipefail
all=(tests mosaic-tests copy attention fused block-bfloat16 block-float32)
stages=()
while [ $# -gt 0 ] && [[ $1 != -* ]]; do
  if [[ " ${all[*]} " != *" $1 "* ]]; then
    echo "There is no stage called '$1'. The stages are: ${all[*]}" >&2
    exit 2
  fi
  stages+=("$1")
  shift
done
[ ${#stages[@]} -gt 0 ] || stages=("${all[@]}")

root=$(realpath "$(dirname "$0")/..")
logs=$(realpath -m "${OUT:-$root/runs/accelerator}")
limit=${LIMIT:-540}
cd "$root" || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
platform=$(python -c 'import jax; print(jax.default_backend())') || exit
if [ "$platform" = cpu ] && [ "${JAX_PLATFORMS:-}" != cpu ]; then
  echo 'JAX finds no accelerator: install "jax[cuda13]" or "jax[tpu]". Set JAX_PLATFORMS=cpu to run on the CPU.' >&2
  exit 2
fi
mkdir -p "$logs" || exit
work=$(mktemp -d)
job=
failed=()

end_job() {  # A process that outlived its stage would keep its hold on the device.
  [ -z "$job" ] || kill -KILL -- "-$job" 2>/dev/null
  job=
}
trap 'end_job; rm -rf "$work"' EXIT

run() {  # The current stage's command, with a time limit and a log.
  local log="$logs/$stage.log" start=$SECONDS result
  echo "== $stage" >"$log"
  # On one SIGINT pytest reports the failures so far. Without --foreground it would get two.
  setsid timeout --foreground -s INT --kill-after 30 "$limit" "$@" >>"$log" 2>&1 &
  job=$!
  tail -n +1 -f --pid "$job" "$log"
  wait "$job"
  case $? in
  0) result=passed ;;
  124) result="reached its limit of $limit s" ;;
  *) result="ended with status $?" ;;
  esac
  end_job
  [ "$result" = passed ] || failed+=("$stage $result; see $log")
  printf '== %s %s (%d s)\n\n' "$stage" "$result" $((SECONDS - start)) | tee -a "$log"
}

if [ "$platform" = tpu ]; then  # One process owns a TPU, which has no float64.
  workers=1
  chosen="splash and not cudnn and not transforms and not pairs and not strict"
else
  workers=${WORKERS:-$(env -u OMP_NUM_THREADS nproc)}
  chosen="not splash and not mosaic"
fi
# The tests always run in workers, so that pytest can still report when a kernel hangs or crashes.
tests=(python -m pytest -v --tb short -n "$workers" -m "not compile"
  tests/kernels/test_{conformance,protocol,mosaic,cudnn}.py tests/test_half_precision.py)

toy='import json, sys, train_toy
train_toy.main(["--dtype", "bfloat16", "--out", sys.argv[1]])
sys.exit(json.load(open(sys.argv[1] + "/metrics.json"))["exact_match"] < 0.99)'

for stage in "${stages[@]}"; do
  case $stage in
  tests) run "${tests[@]}" -k "$chosen" ;;
  mosaic-tests) run "${tests[@]}" -k mosaic ;;
  copy) run python -c "$toy" "$work/toy" ;;
  attention) run python benchmarks/attention.py ;;
  fused) run python benchmarks/fused.py --rounds 3 ;;
  block-*) run python benchmarks/block.py --dtype "${stage#block-}" --rounds 3 "$@" ;;
  esac
done

for failure in "${failed[@]}"; do echo "FAILED: $failure"; done
exit $((${#failed[@]} > 0))
