"""What a family of published models is: its settings as a Config, and one table of names for reading and writing."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.places import Modules
from jaxformer.models.transformer import TransformerParams

Settings = Any  # A config.json, as a dict.
# From our parts to the checkpoint's modules. Parts of a block are under "layer", whose {} is its number. Parts that
# name one module lie side by side in it, in the table's order. Of several names, any is read and the first is written.
Names = Mapping[str, Any]


# The modules in which an encoder-decoder may keep its table of tokens.
SHARED_TABLE, ENCODER_TABLE, DECODER_TABLE = "shared", "encoder.embed_tokens", "decoder.embed_tokens"
# The two tensors in which Transformers' own modules keep all the experts of a layer.
JOINED_EXPERTS = {"all_gates_and_ups": "mlp.experts.gate_up_proj", "all_downs": "mlp.experts.down_proj"}


class Head(NamedTuple):
    """The modules of a head, by their full names. One with a `classifier` is a task's, and any other a vocabulary's."""

    kernel: str | None = None
    bias: tuple[str, ...] = ()  # Names of a tensor.
    classifier: str | None = None
    transform: str | None = None
    norm: str | None = None
    pooling: str | None = None
    activation: str = "tanh"
    prefix: str | None = None  # In place of the family's.
    is_in_transformers: bool = True  # A head that it has no class for is read, but never written.


class Layer(NamedTuple):
    """What a family needs in order to say where a layer's further tensors are. For the embedding, it is the model."""

    modules: Modules
    settings: Settings
    cfg: Config
    number: int


class Renaming(NamedTuple):
    """The names of Transformers' own modules, which `save_original_format=False` leaves in a file."""

    sign: str  # Part of some tensor's name in such a file, and of none in another.
    names: Names  # In place of the family's.
    head_kernel: str | None = None


# The heads that are the same in most families, by the ends of their class names.
TAGGERS = {
    "ForTokenClassification": Head(classifier="classifier"),
    "ForQuestionAnswering": Head(classifier="qa_outputs"),
}


@dataclasses.dataclass(frozen=True)
class Family:
    name: str  # How Transformers' class names start.
    prefix: str  # Before every name outside the head. A model with no head leaves it off.
    defaults: Settings  # Transformers', for fields that a config.json leaves out.
    config: Callable[[Settings], Config]
    names: Names
    heads: Mapping[str, Head]
    encoder_names: Names | None = None
    # These take the usual parts, which the names give, and return the family's own. All leaves are places.
    layer: Callable[[Any, Layer], Any] = lambda block, layer: block
    embedding: Callable[[Any, Layer], Any] = lambda embedding, model: embedding
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Other names of fields.
    # By the part's name in the table. A norm has no bias in any case unless it is a LayerNorm.
    has_bias: Callable[[Settings, str], bool] = lambda settings, part: True
    variant: Callable[[Settings], dict[str, Any]] = lambda settings: {}  # The fields here that settings change.
    # For writing a changed model: the fields that only this family has, given the others as amended.
    amend: Callable[[Settings, TransformerParams, Config], Settings] = lambda settings, params, cfg: {}
    has_rope_by_kind: bool = False  # Its rope_parameters hold a set for each kind of layer.
    unused_positions: int = 0  # Rows at the start of the table of positions.
    fixed_positions: Callable[[int, int], np.ndarray] | None = None  # Makes that table, where files leave it out.
    kernels_are_in_out: bool = False  # In the layers. torch.nn.Linear stores [out, in].
    fused_by_head: bool = False  # Each head's query, key and value lie together.
    norms_span_heads: bool = False
    norm_offset: float = 0.0  # Added to the stored scale.
    renormalize_experts: bool | None = None
    absent: tuple[str, ...] = ()  # Modules that the table implies and the model lacks.
    unused: tuple[str, ...] = ()  # Starts of the names of tensors that the output does not depend on.
    extra_layers: tuple[str, ...] = ()  # Starts of the names of layers for multi-token prediction.
    reads_per_layer_config: bool = False
    base_class: str = "Model"
    renaming: Renaming | None = None
    default_labels: int = 2
    overflows_float16: bool = False  # Its residual stream may pass 65,504.

    def replace(self, **changes: Any) -> "Family":
        return dataclasses.replace(self, **changes)

    def renamed(self, renaming: Renaming) -> "Family":
        heads = dict(self.heads)
        if renaming.head_kernel is not None and self.vocabulary_head is not None:
            heads[self.vocabulary_head] = heads[self.vocabulary_head]._replace(kernel=renaming.head_kernel)
        return self.replace(names={**self.names, **renaming.names}, heads=heads)

    def task_of(self, settings: Settings) -> Head | None:
        """The task's head that a config.json names, if it names one."""
        classes = [str(name) for name in settings.get("architectures") or []]
        tasks = {ending: head for ending, head in self.heads.items() if head.classifier is not None}
        return next((head for ending, head in tasks.items() if any(name.endswith(ending) for name in classes)), None)

    def is_in_a_layer(self, tensor: str) -> bool:
        """Whether a tensor's name, without the prefix, places it in one of the model's own layers."""
        starts = tuple(names["layer"].partition("{")[0] for names in (self.names, self.encoder_names) if names)
        return tensor.startswith(starts) and not tensor.startswith(self.extra_layers)

    @property
    def shares_table(self) -> bool:
        """Whether an encoder reads its decoder's table of tokens."""
        return self.encoder_names is not None and self.encoder_names.get("tokens") == self.names["tokens"]

    @property
    def vocabulary_head(self) -> str | None:
        return next((ending for ending, head in self.heads.items() if head.classifier is None), None)
