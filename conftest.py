"""Settings for the tests and the doctests, made before JAX starts.

Nearly all of the suite's time goes to tracing, lowering and compiling tiny programs that run once. So programs
outlive their test file, and a test is cheapest when it takes a config and shapes that others use too.
"""

import gc
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

# On a CPU the suite asks for quick compilation. Tests that read a compiled program get XLA's default passes back, and
# processes that the tests start get the user's own flags (see `compile_fully` and `python` in tests/helpers.py).
_QUICK = (
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
)
if metadata.version("jaxlib").startswith("0.10."):  # With both of these flags, it compiles some gradients wrongly.
    _QUICK += " --xla_cpu_use_fusion_emitters=false"
else:
    _QUICK += " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
if "USER_XLA_FLAGS" not in os.environ:
    os.environ["USER_XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "")
    if not any(dist.name.startswith(("jax-cuda", "jax_cuda", "libtpu")) for dist in metadata.distributions()):
        os.environ["XLA_FLAGS"] = f"{_QUICK} {os.environ['USER_XLA_FLAGS']}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads spin, on a core that another worker needs.

# Tracing makes millions of objects that live on in JAX's caches, and each collection would walk them again.
gc.set_threshold(200_000, 50, 1000)

MEMORY_MAPS = Path("/proc/self/maps")


def pytest_configure(config):
    share_compiled_programs(config)
    is_only_directing = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if not is_only_directing:  # The workers start only after this hook, and importing JAX takes seconds.
        set_up_libraries()


def share_compiled_programs(config):
    """A folder for this run alone, unless one is given. Workers and the processes that tests start inherit it."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="jaxformer-compiled-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def set_up_libraries():
    import hypothesis
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Another conftest.py may have imported JAX already, which reads the environment only then.
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    least = float(os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least)
    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
    hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    import exhaustive

    exhaustive.mark(items, are_all_tests=config.args_source == config.ArgsSource.TESTPATHS)


def pytest_collection_finish():
    gc.freeze()  # No collection need walk the imported modules.


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python collect several times on their way out.


@pytest.fixture(autouse=True)
def keep_patched_programs_apart(request):
    """JAX's caches know nothing of a patch. Tests that take `monkeypatch` share traces only within their file."""
    from helpers import apart

    if "monkeypatch" in request.fixturenames:
        with apart(request.path):
            yield
    else:
        yield


@pytest.fixture(autouse=True, scope="module")
def forget_programs_when_there_are_many():
    """Each one holds memory and memory maps. At 6,000 maps a process has about 2 GB."""
    import jax

    yield
    if not MEMORY_MAPS.exists() or MEMORY_MAPS.read_bytes().count(b"\n") > 6000:
        jax.clear_caches()
        gc.collect()
