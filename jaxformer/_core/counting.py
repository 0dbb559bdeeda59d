"""The seam through which `cost` counts. It traces a model and adds up the matrix products, and nothing is compiled.

Where a kernel does other work than its definition needs, it steps aside for a product of the right size.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

IS_ON = jax.make_user_context(default_value=False)  # JAX keeps what it traces under each value apart.


def stand_in(multiply_adds: int, inputs: Any, shape: Sequence[int], dtype: Any) -> Array:
    """An array that takes so many multiply-adds to make. It depends on `inputs`, so that a `vmap` repeats them."""
    seed = sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(inputs))
    vector = jnp.broadcast_to(seed, (multiply_adds,))
    return jnp.broadcast_to(lax.dot(vector, vector), tuple(shape)).astype(dtype)


def scope_name(slot: str, part: Any) -> str:
    """For `jax.named_scope`, round the part in a slot."""
    return f"<{slot}:{type(part).__name__}>" if IS_ON.value else slot or "block"


def parts_in(name_stack: Any) -> list[tuple[str, str]]:
    """The slots and classes that `scope_name` has put into an operation's name, from the outside in."""
    return re.findall(r"<([^:<>]*):([^<>]*)>", str(name_stack))
