"""An agent with memory learns a T-maze (Bakker, 2001) by PPO (Schulman et al., 2017).

An episode shows a cue, a corridor and then a junction, where turning the way of the cue earns 1. The cue is then beyond
the attention layer's window, so the recurrent layer must carry it.

The agent acts one step at a time from a cache. It trains on a whole segment in one call, from the cache that it had at
the segment's start. Episodes begin and end anywhere in a segment, and `reset=` says where they begin.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxformer as jf
from jaxformer import training

CORRIDOR, JUNCTION = 2, 3  # The observations 0 and 1 are the cues.
MAZES, SEGMENT, ROUNDS = 32, 16, 40
CFG = jf.Config(
    d_model=16, num_heads=2, num_layers=2, vocab_size=4, causal=True, window=3, norm_placement="pre", positions="none"
)


class MinGRU(jf.Part):
    """A recurrence whose gate reads only the input (Feng et al., 2024)."""

    inputs: jf.Linear  # The gate and the candidate state, side by side.

    def __call__(self, h, *, site):
        def step(state, inputs):
            gate, candidate = jnp.split(inputs, 2)
            state = state + jax.nn.sigmoid(gate - 2) * (candidate - state)  # It starts by forgetting slowly.
            return state, state

        return site.scan(step, jnp.zeros(h.shape[-1]), site.apply(self.inputs, h)).astype(h.dtype)


def init(key, cfg):
    """The first layer is recurrent. The head's outputs are the logits of two actions, and the value."""
    model_key, mixer_key = jax.random.split(key)
    mixer = MinGRU(jf.init_linear(mixer_key, cfg.d_model, 2 * cfg.d_model))
    params = jf.modify(jf.init_transformer(model_key, cfg), "stack.blocks.0.attention", lambda _: mixer)
    return params.replace(head=jf.TaskHead(jf.Linear(jnp.zeros((cfg.d_model, 3)), jnp.zeros(3))))


def agent(params, seen, cache):
    outputs, cache = jf.decode(params, seen, CFG, cache, reset=seen < CORRIDOR)  # A cue begins an episode.
    return jax.nn.log_softmax(outputs[..., :2]), outputs[..., 2], cache


def new_mazes(rng, *shape):
    """Each maze's observation, its cue, and the steps that are left to its junction."""
    cue = rng.integers(2, size=(*shape, MAZES, 1))
    return cue, cue, rng.integers(4, 9, cue.shape)


@jax.jit
def roll_out(params, mazes, first_cache, spare_mazes, key):
    """Act for one segment. A maze whose episode ends is replaced by that step's spare."""

    def act(carry, inputs):
        ((seen, cue, left), cache), (spare, draw) = carry, inputs
        log_probs, value, cache = agent(params, seen, cache)
        action, done = draw < jnp.exp(log_probs[..., 1]), seen == JUNCTION
        onward = jnp.where(left == 1, JUNCTION, CORRIDOR), cue, left - 1
        mazes = jax.tree.map(lambda new, old: jnp.where(done, new, old), spare, onward)
        return (mazes, cache), (seen, action, log_probs, value, done & (action == cue), done)

    def look_back(later, step):
        """The λ-return, with λ = 0.8 and no discount."""
        value, reward, done = step
        target = reward + ~done * later
        return 0.8 * target + 0.2 * value, target

    draws = jax.random.uniform(key, (SEGMENT, MAZES, 1))
    (mazes, cache), steps = jax.lax.scan(act, (mazes, first_cache), (spare_mazes, draws))
    seen, actions, log_probs, values, rewards, done = steps
    _, targets = jax.lax.scan(look_back, agent(params, mazes[0], cache)[1], (values, rewards, done), reverse=True)
    segment = jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), (seen, actions, log_probs, targets - values, targets))
    return mazes, cache, (first_cache, *segment), rewards.sum() / done.sum()


def loss_fn(params, batch, key):
    cache, seen, actions, acting_log_probs, advantages, targets = batch
    log_probs, values, _ = agent(params, seen, cache)
    change = log_probs - acting_log_probs
    ratio = jnp.exp(jnp.where(actions, change[..., 1], change[..., 0]))
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return ((values - targets) ** 2 / 2 - gain).mean(), abs(change).max()


if __name__ == "__main__":
    optimizer = optax.adam(5e-3)
    state = training.init_state(init(jax.random.key(0), CFG), optimizer, jax.random.key(1))
    step = training.make_step(loss_fn, optimizer, has_aux=True)
    rng = np.random.default_rng(0)
    mazes, cache, gap = new_mazes(rng), jf.init_cache(CFG, MAZES, SEGMENT, rolling=True, params=state.params), 0
    for index in range(ROUNDS + 1):
        spares, key = new_mazes(rng, SEGMENT), jax.random.key(100 + index)
        mazes, cache, batch, mean_return = roll_out(state.params, mazes, cache, spares, key)
        if index % 10 == 0:
            print(f"round {index}: return {mean_return:.2f}")
        state, metrics = step(state, batch)
        gap = np.maximum(gap, metrics["aux"].item())  # Only this first step sees the weights that acted.
        state, _ = step(state, batch)
    print(f"Log-probabilities in acting and in training differ by at most {gap:.1e}")
