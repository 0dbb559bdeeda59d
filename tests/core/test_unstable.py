"""Each of JAX's unstable names is there, and losing one costs a back end and nothing more."""

import functools
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import reference
from cudnn_stand_in import cudnn_or_stand_in
from helpers import ROOT, apart, close, normal

import jaxformer as jf
from jaxformer._core import unstable
from jaxformer.kernels.registry import KERNELS, PREFERRED

Q = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)


@pytest.fixture(autouse=True)
def no_earlier_choices(request):
    with apart(request.node.nodeid):
        yield


def test_a_vmap_over_a_mesh_axis_is_seen_and_otherwise_none_is_claimed():
    def seen():
        found = []
        with jax.set_mesh(jax.make_mesh((1,), ("data",))):
            jax.vmap(lambda x: found.append(unstable.vmapped_mesh_axes()))(jax.device_put(jnp.ones(2), jax.P("data")))
        return found

    assert seen() == [{"data"}]
    with mock.patch.dict(unstable.NAMES, {"axis_env": "jax:gone"}):
        assert seen() == [set()]


@pytest.mark.parametrize("name", sorted(unstable.NAMES.keys() - {"axis_env"}))
def test_a_name_is_there_and_its_loss_disables_only_a_back_end(name):
    assert getattr(unstable, name) is not None and unstable.missing([name]) is None
    kernel = next(kernel for kernel in KERNELS.values() if name in kernel.needs)
    with (
        mock.patch.dict(unstable.NAMES, {name: "jax:gone"}),
        mock.patch.dict(PREFERRED, {kernel.platform: [kernel.name]}),
        cudnn_or_stand_in(),
    ):
        (choice,) = jf.which_backend(jf.attention, Q, Q, Q, platform=kernel.platform)
        assert re.match(r"(dense|tiled): .*has no jax\.gone", choice)
        with pytest.raises(ValueError, match=r"has no jax\.gone"):
            jax.eval_shape(functools.partial(jf.attention, backend=kernel.name), Q, Q, Q)


def test_a_lowering_context_is_read_and_an_unknown_one_claims_nothing():
    with mock.patch.object(unstable, "read_lowering", wraps=unstable.read_lowering) as read:
        jf.which_backend(jf.attention, Q, Q, Q)
    assert unstable.read_lowering(*read.call_args.args) == (jax.devices()[0], 1, False, False)

    q = normal(130, 2, 8)
    with mock.patch.object(unstable, "read_lowering", return_value=unstable.read_lowering(types.SimpleNamespace())):
        assert jf.which_backend(jf.attention, Q, Q, Q, platform="tpu")[0].startswith("dense")
        close(jf.attention(q, q, q), reference.attention(q, q, q))


def test_no_other_module_names_jaxs_internals():
    internals = re.compile(r"jax\.(_src|interpreters|extend|experimental\.pallas)|module_context")
    naming = [path for path in (ROOT / "jaxformer").rglob("*.py") if internals.search(path.read_text())]
    assert naming == [ROOT / "jaxformer/_core/unstable.py"]
