"""Balance a mixture of experts with a bias, and no auxiliary loss (Wang et al., 2024).

After each step, `post_update` lowers the routing bias of each expert that had more than its share of the tokens, and
raises the others'. The task is to copy random symbols.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxformer as jf
from jaxformer import training

EXPERTS = 8
CFG = jf.Config(
    d_model=32, num_heads=4, num_layers=2, d_ff=32, vocab_size=32, causal=True, positions="rope",
    norm_placement="pre", num_experts=EXPERTS, active_experts=2, scan_layers=True,
)  # fmt: skip


def loss_fn(params, tokens, key):
    loss, seen = jf.trace(training.model_loss, params, tokens, CFG, capture="chosen_experts")
    load = jax.nn.one_hot(seen["chosen_experts"], EXPERTS).mean(axis=(1, 2, 3))  # [layers, experts]
    return loss, load


def train(steps, rate):
    """The last loss, and the busiest expert's load over an even share, in the last 20 steps."""

    def balance(params, load):
        nudge = rate * jnp.sign(1 / EXPERTS - load)
        return jf.modify(params, "stack.blocks.ffn.routing.bias", lambda bias: bias + nudge)

    routing = jf.Routing(bias=jnp.zeros((CFG.num_layers, EXPERTS)), scoring="sigmoid")
    params = jf.modify(jf.init_transformer(jax.random.key(0), CFG), "stack.blocks.ffn.routing", lambda _: routing)
    optimizer = optax.adam(3e-3)
    state = training.init_state(params, optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer, has_aux=True, post_update=balance)
    rng, loads = np.random.default_rng(0), []
    for _ in range(steps):
        state, metrics = step(state, np.tile(rng.integers(0, CFG.vocab_size, (32, 8)), 2))
        loads.append(metrics["aux"])
    return metrics["loss"], EXPERTS * np.mean(loads[-20:], axis=0).max()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
for title, rate in (("Without the bias", 0.0), ("With the bias", 0.003)):
    loss, busiest = train(args.steps, rate)
    print(f"{title}: loss {loss:.2f}, and the busiest expert has {busiest:.2f} times an even share")
