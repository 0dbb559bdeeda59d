"""Time how long a training loop stands still for each checkpoint."""

import argparse
import statistics
import tempfile
import time

import jax
import optax
from timing import describe

import jaxformer as jf
from jaxformer import training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d-model", type=int, default=832, help="832 gives 200 MB of state")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    cfg, key = jf.Config(d_model=args.d_model, num_heads=4, num_layers=2), jax.random.key(0)
    state = training.init_state(jf.init_stack(key, cfg), optax.adam(1e-3), key)
    state = state.replace(opt_state=jax.tree.map(lambda x: jax.random.normal(key, x.shape), state.opt_state))
    size = sum(x.nbytes for x in jax.tree.leaves(jax.block_until_ready((state.params, state.opt_state))))

    pauses, totals = [], []
    with tempfile.TemporaryDirectory() as folder, training.Checkpoints(folder, cfg, resume=False, every=1) as saved:
        for _ in range(args.rounds + 1):
            state, start = state.replace(step=state.step + 1), time.perf_counter()
            saved.update(state)
            pauses.append(time.perf_counter() - start)
            saved.save(state)  # This step has its checkpoint, so this only waits for it.
            totals.append(time.perf_counter() - start)
    pause, total = (1e3 * statistics.median(times[1:]) for times in (pauses, totals))
    print(
        f"{describe()}\n{size / 1e6:.0f} MB: the loop pauses for {pause:.0f} ms of the {total:.0f} ms that a save takes"
    )


if __name__ == "__main__":
    main()
