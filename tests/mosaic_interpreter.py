"""The `mosaic` back end without a GPU: its kernels run in Pallas's interpreter.

The interpreter has an ordered effect, which cannot appear while one of our primitives is lowered. So each launch runs
in a callback, as a program of its own. All else is the code that a GPU gets, but for `gather` and `scatter_add`.
"""

import contextlib
import functools
import threading
from unittest import mock

import jax
import pytest

from jaxformer.kernels.backends import mosaic
from jaxformer.kernels.backends.mosaic import hopper, launch

ON_HOPPER = jax.__version_info__ >= mosaic.OLDEST_JAX and getattr(jax.devices()[0], "compute_capability", "") == "9.0"
INTERPRETS = jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12)
needs_mosaic = pytest.mark.skipif(not (ON_HOPPER or INTERPRETS), reason="needs a Hopper GPU, or JAX 0.12's interpreter")

_one_at_a_time = threading.Lock()  # The interpreter's memory is global, and a mesh has a thread for each device.


def _interpreted(run_kernel, kernel, warpgroups, scratch, inputs, outputs):
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    # The stand-in for an atomic addition writes the whole of a table, which the detector would take for a race.
    detect_races = all(x.ndim > 1 for x in jax.tree.leaves(outputs))

    @jax.jit
    def program(inputs, outputs):
        with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=detect_races)):
            return run_kernel(kernel, warpgroups, scratch, inputs, outputs)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
    x64 = jax.config.jax_enable_x64

    def callback(inputs, outputs):
        with _one_at_a_time, jax.enable_x64(x64):
            outputs = jax.device_get(program(*jax.device_get((inputs, outputs))))
            jax.effects_barrier()
            assert not (detect_races and gpu_callbacks.get_races().races_found)
            return outputs

    return jax.pure_callback(callback, shapes, inputs, outputs)


def _gather(table, index):
    """An index out of bounds gives NaN, where a GPU would read other memory."""
    return table[...].at[index].get(mode="fill", wrap_negative_indices=False)


def _scatter_add(table, index, x):
    table[...] = table[...].at[index].add(x)


@contextlib.contextmanager
def mosaic_or_interpreter():
    """The real kernel on a GPU, and the interpreter elsewhere."""
    if not INTERPRETS:
        yield
        return

    def as_on_hopper(target, refusal=mosaic.hardware_refusal):
        return refusal(target._replace(platform="cuda") if target.platform == "cpu" else target)

    with (
        mock.patch.object(mosaic, "hardware_refusal", as_on_hopper),
        mock.patch.object(launch, "run_kernel", functools.partial(_interpreted, launch.run_kernel)),
        mock.patch.object(hopper, "gather", _gather),
        mock.patch.object(hopper, "scatter_add", _scatter_add),
    ):
        yield
