"""What a config.json says about a task's head: the names of its labels, and the token that a decoder classifies by."""

from jaxformer.interop.hub.family import Family, Settings
from jaxformer.interop.hub.plan import Plan
from jaxformer.models.heads import TaskHead

_OF_THE_TASK = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task")


def label_names(family: Family, settings: Settings) -> tuple[str, ...]:
    """The labels as Transformers reads them. There, num_labels overrules an id2label of another length."""
    names = {int(index): name for index, name in (settings.get("id2label") or {}).items()}
    task = family.task_of(settings)
    if task is not None and task == family.heads.get("ForQuestionAnswering"):
        count = 2  # A span's start and end.
    else:
        count = settings.get("num_labels") or len(names) or (family.default_labels if task else 0)
    if count != len(names):
        names = {}
    return tuple(names.get(index, f"LABEL_{index}") for index in range(count))


def relabelled(config: Settings, plan: Plan) -> Settings:
    """`config` with the labels of the plan's head. The old ones stay only if they can be this head's."""
    old_task, old_names = plan.family.task_of(plan.settings), label_names(plan.family, plan.settings)
    is_task = plan.task is not None
    if old_task is None and not is_task:
        return config
    if old_task in (None, plan.head) and (len(old_names) or plan.family.default_labels) == plan.labels:
        return config
    config = {name: value for name, value in config.items() if name not in _OF_THE_TASK}
    if not is_task:
        return config
    names = [f"LABEL_{index}" for index in range(plan.labels)]
    return config | {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}


def with_pad_token(config: Settings, plan: Plan, head: TaskHead) -> Settings:
    """`config` with the pad_token_id under which Transformers classifies a text by the same token as `head` does."""
    if head.pad_id is not None:
        return config | {"pad_token_id": head.pad_id}
    pad, ends = plan.pad_id, plan.settings.get("eos_token_id")
    if pad is not None and (ends is None or pad in (ends if isinstance(ends, list) else [ends])):
        raise ValueError(
            f"Transformers would classify a text by its last token that is not pad_token_id={pad}, but params.head "
            f"reads the last token even if it is that one. If none of your texts ends in it, save "
            f"params.head.replace(pad_id={pad}). Otherwise set pad_id to a token that ends no text, and make the "
            f"tokenizer pad with that"
        )
    return config
