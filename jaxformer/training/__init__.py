"""An optional, small training kit on Optax and Orbax: a step, a loss, and checkpoints that survive being killed."""

from jaxformer.training.checkpoints import Checkpoints
from jaxformer.training.loss import next_token_loss, weight_decay_mask
from jaxformer.training.step import TrainState, init_state, make_step

__all__ = ["Checkpoints", "TrainState", "init_state", "make_step", "next_token_loss", "weight_decay_mask"]
