"""The files that make a model's inputs and pool its outputs. Only known names are copied: no code, no pickle."""

from etils import epath

from jaxformer.interop.hub.plan import Plan
from jaxformer.interop.hub.repository import (
    CHAT_TEMPLATES,
    CONFIG,
    PREPROCESSOR,
    SENTENCE_SETTINGS,
    TOKENIZER,
    Repository,
)


def files_to_copy(like: Repository, target: epath.Path, plan: Plan) -> dict[str, bytes]:
    """Those of `like` that suit the model. A tokenizer, template or preprocessor in `target` is left as it is."""

    def target_holds(names: tuple[str, ...]) -> bool:
        return any((target / name).exists() for name in names)

    parts = {*plan.family.names, *(plan.family.encoder_names or ())}
    names: list[str] = []
    if "tokens" in parts and not target_holds(TOKENIZER):
        names += TOKENIZER if target_holds(CHAT_TEMPLATES) else TOKENIZER + CHAT_TEMPLATES
    if parts & {"patches", "frames"} and not target_holds(PREPROCESSOR):
        names += PREPROCESSOR
    if plan.task == plan.family.task_of(plan.settings) and (modules := like.modules()):
        names += [*SENTENCE_SETTINGS, *(f"{folder}/{CONFIG}" for folder in modules.values() if folder)]
    return {name: path.read_bytes() for name in names if (path := like.find(name))}
