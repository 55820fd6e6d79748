"""Recurrent PPO jitted whole in JAX: a tanh layer and a GRU or an LSTM, one each for actor and critic.

Only the product with the last output is inside the scan over time. The inputs' products come before it, and the
weights' gradient is one product after the backward scan, where autodiff would add up a small one at each step.
Unrolling the scans, or running actor and critic as one batch, gains under 5% on small batches and loses on large ones.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.peers import jax_gymnax
from benchmarks.peers.jax_gymnax import own
from benchmarks.workload import KeepGoing, Workload

State = tuple[Array, ...]  # the output, then an LSTM's cell
NETWORKS = "actor", "critic"
STEPS_PER_CALL = 2**13


def gates(state: State, from_input: Array, from_output: Array) -> State:
    """The rest of torch's GRUCell or LSTMCell, after the two products."""
    if len(state) == 1:
        (r, z, n), (own_r, own_z, own_n) = jnp.split(from_input, 3, -1), jnp.split(from_output, 3, -1)
        new = jnp.tanh(n + jax.nn.sigmoid(r + own_r) * own_n)
        return (new + jax.nn.sigmoid(z + own_z) * (state[0] - new),)
    i, f, g, o = jnp.split(from_input + from_output, 4, -1)
    cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(cell), cell


def cleared(state: State, done: Array) -> State:
    return tuple(jnp.where(done[:, None], 0, part) for part in state)


def linear(layer: tuple, x: Array) -> Array:
    return x @ layer[0] + layer[1]


def projected(network: dict, obs: Array) -> Array:
    return linear(network["input"], jnp.tanh(linear(network["hidden"], obs)))


def think(network: dict, state: State, obs: Array) -> tuple[State, Array]:
    state = gates(state, projected(network, obs), linear(network["recurrent"], state[0]))
    return state, linear(network["output"], state[0])


def forward(layer: tuple, state: State, inputs: Array, dones: Array) -> tuple:
    def step(state: State, now: tuple) -> tuple[State, tuple]:
        from_output = linear(layer, state[0])
        new = gates(state, now[0], from_output)
        return cleared(new, now[1]), (new[0], state, from_output)

    last, (outputs, *kept) = jax.lax.scan(step, state, (inputs, dones))
    return (outputs, last), (layer[0], inputs, dones, *kept)


def backward(kept: tuple, gradients: tuple) -> tuple:
    weight, inputs, dones, states, from_outputs = kept
    transposed = weight.T

    def step(later: State, now: tuple) -> tuple[State, tuple]:
        gradient, done, *arguments = now
        output, *cell = cleared(later, done)
        (output, *cell), of_input, of_output = jax.vjp(gates, *arguments)[1]((output + gradient, *cell))
        return (output + of_output @ transposed, *cell), (of_input, of_output)

    steps = gradients[0], dones, states, inputs, from_outputs
    first, (of_inputs, of_outputs) = jax.lax.scan(step, gradients[1], steps, reverse=True)
    return (jnp.einsum("tni,tno->io", states[0], of_outputs), of_outputs.sum((0, 1))), first, of_inputs, None


@jax.custom_vjp
def recur(layer: tuple, state: State, inputs: Array, dones: Array) -> tuple[Array, State]:
    return forward(layer, state, inputs, dones)[0]


recur.defvjp(forward, backward)


def unroll(network: dict, state: State, obs: Array, dones: Array) -> tuple[Array, State]:
    """The outputs for [T, N] observations, as [T * N] rows, and the last state."""
    inputs = projected(network, obs.reshape(dones.size, -1)).reshape(*dones.shape, -1)
    outputs, state = recur(network["recurrent"], state, inputs, dones)
    return linear(network["output"], outputs.reshape(dones.size, -1)), state


class Trainer(jax_gymnax.Trainer):
    """For discrete actions. Each network's memory travels with the envs' state."""

    def _start(self) -> tuple:
        rng, (key, env_key) = np.random.default_rng(0), jax.random.split(jax.random.key(0, impl="rbg"))
        obs, env_state = self.reset(own(env_key))
        width, (parts, gate_count) = self.work.width, {"gru": (1, 3), "lstm": (2, 4)}[self.work.memory]

        def layer(inputs: int, outputs: int, gain: float = 1.0) -> tuple:
            return np.float32(rng.normal(0, gain / inputs**0.5, (inputs, outputs))), np.zeros(outputs, np.float32)

        params = {
            name: {"hidden": layer(obs.shape[1], width), "output": layer(width, *output)}
            | {source: layer(width, gate_count * width) for source in ("input", "recurrent")}
            for name, output in zip(NETWORKS, [(self.env.num_actions, 0.01), (1, 1.0)], strict=True)
        }
        memory = dict.fromkeys(NETWORKS, (jnp.zeros((len(obs), width)),) * parts)
        return params, self.optimizer.init(params), obs, (env_state, memory), key

    def rollout(self, params: dict, obs: Array, env_state: Any, key: Array) -> tuple:
        """`env_state` comes with the actor's memory."""
        noise_key, reset_key, step_key = jax.random.split(key, 3)
        noise = jax.random.gumbel(noise_key, (self.work.num_steps, self.work.num_envs, self.env.num_actions))
        fresh, step_envs = self.reset(reset_key), jax.vmap(self.env.step_env, (None, 0, 0, None))

        def step(carry: tuple, noise: Array) -> tuple:
            obs, (env_state, memory) = carry
            memory, output = think(params["actor"], memory, obs)
            action = (output + noise).argmax(-1)
            next_obs, env_state, reward, done, _ = step_envs(step_key, env_state, action, self.env_params)
            pair = jax.tree.map(lambda new, old: jnp.where(done, new.T, old.T).T, fresh, (next_obs, env_state))
            return (pair[0], (pair[1], cleared(memory, done))), (obs, action, reward, done, output)

        return jax.lax.scan(step, (obs, env_state), noise)

    def update(self, state: tuple) -> tuple:
        work, (params, optimizer_state, last_obs, (env_state, memory), key) = self.work, state
        key, rollout_key, shuffle_key = jax.random.split(key, 3)
        (last_obs, (env_state, actor_memory)), (obs, actions, rewards, dones, outputs) = self.rollout(
            params, last_obs, (env_state, memory["actor"]), own(rollout_key)
        )
        values, critic_memory = unroll(params["critic"], memory["critic"], obs, dones)
        last_value = think(params["critic"], critic_memory, last_obs)[1][:, 0]
        advantages = self.advantages(values, last_value, rewards, dones)
        old_log_probs = self.log_prob_and_entropy(params, outputs.reshape(work.batch_size, -1), actions.ravel())[0]
        targets = [x.reshape(dones.shape) for x in (actions, old_log_probs, advantages, values[:, 0] + advantages)]

        def loss(params: dict, envs: Array) -> Array:
            actions, old_log_probs, advantages, returns = (x[:, envs].ravel() for x in targets)
            logits, values = (
                unroll(params[name], tuple(x[envs] for x in memory[name]), obs[:, envs], dones[:, envs])[0]
                for name in NETWORKS
            )
            log_probs, entropy = self.log_prob_and_entropy(params, logits, actions)
            ratio = jnp.exp(log_probs - old_log_probs)
            clipped = ratio.clip(1 - work.clip_coef, 1 + work.clip_coef)
            gain = jnp.minimum(ratio * advantages, clipped * advantages).mean()
            return -gain + work.vf_coef * ((returns - values[:, 0]) ** 2).mean() - work.ent_coef * entropy

        orders = [jax.random.permutation(k, work.num_envs) for k in jax.random.split(shuffle_key, work.update_epochs)]
        minibatches = jnp.stack(orders).reshape(work.update_epochs * work.num_minibatches, -1)
        learner, _ = jax.lax.scan(
            lambda learner, envs: (self.descend(loss, *learner, envs), None), (params, optimizer_state), minibatches
        )
        return *learner, last_obs, (env_state, {"actor": actor_memory, "critic": critic_memory}), key


compiled_trainer = functools.cache(Trainer)


def train(workload: Workload, keep_going: KeepGoing, threads: int = 1, shards: int = 1) -> dict:
    """Returns the actor's weights, for `think`."""
    jax_gymnax.configure("cpu", threads, shards)
    return jax_gymnax.run(compiled_trainer(workload, shards), workload, keep_going, STEPS_PER_CALL)
