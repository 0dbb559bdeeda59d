"""Whether `save_pretrained` may write into a folder. It replaces a model only with a later state of that model."""

import hashlib
import json
import os
from collections.abc import Collection

import jax
from etils import epath

from jaxformer.interop.hub.plan import Plan
from jaxformer.interop.hub.repository import ADAPTER, CONFIG, INDEX, MODULES, WEIGHTS, Repository
from jaxformer.interop.hub.tensors import Tensors, listed

ORIGIN = "jaxformer_like"  # In the metadata of the weights.
_SIGNS_OF_A_MODEL = (CONFIG, WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json", MODULES)
_WAY_OUT = "Save to a new or empty folder"


def origin_for(target: epath.Path, like: Repository, plan: Plan, written: Collection[str]) -> str:
    """The mark for the new weights, by which a later save knows them. Raises if this one would destroy anything.

    `written` names the tensors and the files that are about to be written.
    """
    if (target / ADAPTER).exists():
        raise FileExistsError(f"{target} holds a PEFT adapter, which would be applied to the new weights. {_WAY_OUT}")
    origin = _fingerprint(like)
    found = [name for name in _SIGNS_OF_A_MODEL if (target / name).exists()]
    if not found or (found == [MODULES] and MODULES in written):  # The second is a save that was cut short.
        return origin
    is_in_place = like.hub is None and like.folder == target
    another = f"{target} holds a model ({', '.join(found)}) that was not saved with like={like.name!r}. {_WAY_OUT}"
    if not is_in_place and WEIGHTS not in found:
        raise FileExistsError(another)
    with Repository(target, None) as repository:
        if WEIGHTS in found and repository.name_of_weights() != WEIGHTS:
            raise FileExistsError(f"{target} holds a {WEIGHTS} that its config.json does not use. {_WAY_OUT}")
        old = Tensors(repository.weight_files(), plan.family.prefix, repository.optional_json(CONFIG) or {})
    if not is_in_place and old.metadata.get(ORIGIN) != origin:
        raise FileExistsError(another)
    if lost := _lost(old, plan, written):
        raise FileExistsError(
            f"{target} holds {listed(lost, ', ', most=4)}, which params lack, so saving there would destroy them. "
            f"{_WAY_OUT}, or if they are a task's head, load the model with task_head=True"
        )
    return old.metadata.get(ORIGIN, origin)


def _fingerprint(like: Repository) -> str:
    """A hash, since the file may be published and a local path is private."""
    name = os.fspath(like.folder) if like.hub is None else like.name
    return hashlib.sha256(json.dumps([name, like.revision, like.settings()]).encode()).hexdigest()


def _lost(old: Tensors, plan: Plan, written: Collection[str]) -> list[str]:
    """The old tensors that get no new value, apart from those of layers that were loaded and then dropped."""
    family = old.naming_of(plan.family)
    jax.tree.map(old.check, plan.replace(family=family).model())
    kept = {name.removeprefix(family.prefix) for name in written}
    return sorted(
        stored for plain, stored in old.unused().items() if plain not in kept and not family.is_in_a_layer(plain)
    )
