"""Settings for the tests and the doctests, made before JAX starts."""

import os
from importlib import metadata

# The suite compiles thousands of tiny programs and runs each once, so on a CPU it asks for quick code generation.
# Processes that the tests start get the user's own flags back (see tests/helpers.py).
_QUICK = (
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
)
if metadata.version("jaxlib").startswith("0.10."):
    _QUICK += " --xla_cpu_use_fusion_emitters=false"
if "USER_XLA_FLAGS" not in os.environ:
    os.environ["USER_XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "")
    if not any(dist.name.startswith(("jax-cuda", "jax_cuda", "libtpu")) for dist in metadata.distributions()):
        os.environ["XLA_FLAGS"] = f"{_QUICK} {os.environ['USER_XLA_FLAGS']}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each one holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
