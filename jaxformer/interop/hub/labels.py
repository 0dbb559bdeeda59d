"""What a config.json says about a task's head: the names of its labels, and the token that a decoder classifies by."""

import warnings

from jaxformer.interop.hub.family import Family, Settings
from jaxformer.interop.hub.plan import Plan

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
    is_task = plan.head is not None and plan.head.classifier is not None
    if old_task is None and not is_task:
        return config
    if old_task in (None, plan.head) and (len(old_names) or plan.family.default_labels) == plan.labels:
        return config
    config = {name: value for name, value in config.items() if name not in _OF_THE_TASK}
    if not is_task:
        return config
    names = [f"LABEL_{index}" for index in range(plan.labels)]
    return config | {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}


def _is_decoder_classifier(plan: Plan) -> bool:
    return plan.head is not None and plan.head.pooling == "last" and plan.cfg.encoder is None


def warn_of_pooling(plan: Plan, name: str, *, stacklevel: int) -> None:
    """Transformers finds a decoder's last token by its id, and we by the mask. They differ if texts end in that id."""
    pad, ends = plan.settings.get("pad_token_id"), plan.settings.get("eos_token_id")
    may_end_a_text = ends is None or pad in (ends if isinstance(ends, list) else [ends])
    if _is_decoder_classifier(plan) and pad is not None and may_end_a_text:
        warnings.warn(
            f"{name}: Transformers classifies a text by its last token that is not pad_token_id={pad}, even where "
            f"that id is the text's end token. jaxformer uses the mask. For the same logits, pass "
            f"mask=jf.Mask(valid & (jnp.cumsum(tokens[:, ::-1] != {pad}, axis=1)[:, ::-1] > 0))",
            stacklevel=stacklevel,
        )


def warn_of_no_pad_token(plan: Plan, name: str, *, stacklevel: int) -> None:
    if _is_decoder_classifier(plan) and plan.settings.get("pad_token_id") is None:
        warnings.warn(
            f"{name}: the config has no pad_token_id, so Transformers will classify only one unpadded text at a time. "
            f"For batches, load it there with pad_token_id= set to the id that you pad with",
            stacklevel=stacklevel,
        )
