"""An optional, small training kit on Optax and Orbax: a step, a loss, and checkpoints that survive being killed."""

from jaxformer.training.balance import balance_loss
from jaxformer.training.checkpoints import Checkpoints
from jaxformer.training.loss import model_loss, next_token_loss
from jaxformer.training.mup import mup
from jaxformer.training.optimizers import muon, weight_decay_mask
from jaxformer.training.step import TrainState, init_state, make_step

__all__ = [
    "Checkpoints",
    "TrainState",
    "balance_loss",
    "init_state",
    "make_step",
    "model_loss",
    "muon",
    "mup",
    "next_token_loss",
    "weight_decay_mask",
]
