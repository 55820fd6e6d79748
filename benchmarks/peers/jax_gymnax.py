"""A2C and PPO jitted whole in JAX, on gymnax's envs.

A rollout's action noise and reset states are drawn at once, outside the scan, and the critic runs once a batch.
On a CPU the envs can be split into shards, one a core, that average their gradients.
gymnax does not tell truncation from termination, so nothing is spent on bootstrapping at time limits.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workload import KeepGoing, Policy, Workload

STEPS_PER_CALL = 2**15


def init_mlp(rng: np.random.Generator, sizes: list[int], last_gain: float) -> list:
    gains = [1.0, 1.0, last_gain]
    return [
        (np.float32(rng.normal(0, gain / inputs**0.5, (inputs, outputs))), np.zeros(outputs, np.float32))
        for inputs, outputs, gain in zip(sizes[:-1], sizes[1:], gains, strict=True)
    ]


def mlp(layers: list, x: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def own(key: jax.Array) -> jax.Array:
    """This shard's key, from one that all shards have."""
    return jax.random.fold_in(key, jax.lax.axis_index("shards"))


class Trainer:
    def __init__(self, workload: Workload, shards: int) -> None:
        self.work = dataclasses.replace(workload, num_envs=workload.num_envs // shards)
        self.env, self.env_params = gymnax.make(workload.env_id)
        self.discrete = self.env.action_space(self.env_params).shape == ()
        self.optimizer = optax.flatten(
            optax.chain(optax.clip_by_global_norm(workload.max_grad_norm), optax.adam(workload.learning_rate))
        )
        mesh, same, split = jax.sharding.Mesh(jax.devices()[:shards], "shards"), jax.P(), jax.P("shards")
        layout = same, same, split, split, same  # of the state: parameters, optimizer, observations, envs, key
        sharded = functools.partial(jax.shard_map, mesh=mesh, out_specs=layout, check_vma=False)
        self.start = jax.jit(sharded(self._start, in_specs=()))
        self.updates = jax.jit(sharded(self._updates, in_specs=(layout, same)), donate_argnums=0)

    def _updates(self, state: tuple, count: int) -> tuple:
        return jax.lax.fori_loop(0, count, lambda _, state: self.update(state), state)

    def _start(self) -> tuple:
        rng, (key, env_key) = np.random.default_rng(0), jax.random.split(jax.random.key(0, impl="rbg"))
        obs, env_state = self.reset(own(env_key))
        sizes, outputs = [obs.shape[1], self.work.width, self.work.width], self.env.num_actions
        params: dict = {"actor": init_mlp(rng, [*sizes, outputs], 0.01), "critic": init_mlp(rng, [*sizes, 1], 1.0)}
        params |= {} if self.discrete else {"log_std": jnp.zeros(outputs)}
        return params, self.optimizer.init(params), obs, env_state, key

    def reset(self, key: jax.Array) -> tuple:
        fresh = jax.vmap(self.env.reset_env, (0, None))(jax.random.split(key, self.work.num_envs), self.env_params)
        return jax.tree.map(lambda x: x.astype(x.dtype), fresh)  # strong types, or the second call compiles again

    def rollout(self, params: dict, obs: jax.Array, env_state: Any, key: jax.Array) -> tuple:
        T, N = self.work.num_steps, self.work.num_envs
        noise_key, reset_key, step_key = jax.random.split(key, 3)
        noise = (jax.random.gumbel if self.discrete else jax.random.normal)(noise_key, (T, N, self.env.num_actions))
        # One reset state an env a rollout: episodes that start twice in one rollout start alike.
        fresh = self.reset(reset_key)
        step_envs = jax.vmap(self.env.step_env, (None, 0, 0, None))  # these envs' steps use no randomness

        def step(carry: tuple, noise: jax.Array) -> tuple:
            obs, env_state = carry
            output = mlp(params["actor"], obs)
            action = (output + noise).argmax(-1) if self.discrete else output + noise * jnp.exp(params["log_std"])
            next_obs, env_state, reward, done, _ = step_envs(step_key, env_state, action, self.env_params)
            carry = jax.tree.map(lambda new, old: jnp.where(done, new.T, old.T).T, fresh, (next_obs, env_state))
            return carry, (obs, action, reward, done, output)

        return jax.lax.scan(step, (obs, env_state), noise)

    def advantages(self, values: jax.Array, last_value: jax.Array, rewards: jax.Array, dones: jax.Array) -> jax.Array:
        values, discounts = values.reshape(rewards.shape), self.work.gamma * ~dones
        deltas = rewards + discounts * jnp.concatenate([values[1:], last_value[None]]) - values

        def accumulate(later: jax.Array, step: tuple) -> tuple:
            advantage = step[0] + self.work.gae_lambda * step[1] * later
            return advantage, advantage

        return jax.lax.scan(accumulate, jnp.zeros_like(last_value), (deltas, discounts), reverse=True)[1].ravel()

    def log_prob_and_entropy(self, params: dict, output: jax.Array, actions: jax.Array) -> tuple:
        if self.discrete:
            logs = jax.nn.log_softmax(output)
            return (logs * jax.nn.one_hot(actions, logs.shape[1])).sum(1), -(jnp.exp(logs) * logs).sum(1).mean()
        log_std = params["log_std"]  # both up to a constant
        return (-0.5 * ((actions - output) * jnp.exp(-log_std)) ** 2 - log_std).sum(1), log_std.sum()

    def descend(self, loss: Callable, params: dict, optimizer_state: Any, *batch: Any) -> tuple:
        gradient = jax.lax.pmean(jax.grad(loss)(params, *batch), "shards")
        changes, optimizer_state = self.optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(params, changes), optimizer_state

    def update(self, state: tuple) -> tuple:
        work, (params, optimizer_state, last_obs, env_state, key) = self.work, state
        key, rollout_key, shuffle_key = jax.random.split(key, 3)
        (last_obs, env_state), (obs, actions, rewards, dones, outputs) = self.rollout(
            params, last_obs, env_state, own(rollout_key)
        )
        obs, actions, outputs = (x.reshape(work.batch_size, *x.shape[2:]) for x in (obs, actions, outputs))
        last_value = mlp(params["critic"], last_obs)[:, 0]

        def a2c_loss(params: dict) -> jax.Array:
            values = mlp(params["critic"], obs)[:, 0]
            fixed = jax.lax.stop_gradient(values)
            advantages = self.advantages(fixed, last_value, rewards, dones)
            log_probs, entropy = self.log_prob_and_entropy(params, mlp(params["actor"], obs), actions)
            value_loss = ((fixed + advantages - values) ** 2).mean()
            return -(log_probs * advantages).mean() + work.vf_coef * value_loss - work.ent_coef * entropy

        def ppo_loss(params: dict, rows: jax.Array) -> jax.Array:
            log_probs, entropy = self.log_prob_and_entropy(params, mlp(params["actor"], obs[rows]), actions[rows])
            ratio = jnp.exp(log_probs - old_log_probs[rows])
            clipped = ratio.clip(1 - work.clip_coef, 1 + work.clip_coef)
            gain = jnp.minimum(ratio * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = ((returns[rows] - mlp(params["critic"], obs[rows])[:, 0]) ** 2).mean()
            return -gain + work.vf_coef * value_loss - work.ent_coef * entropy

        if work.algo == "a2c":
            return *self.descend(a2c_loss, params, optimizer_state), last_obs, env_state, key
        values = mlp(params["critic"], obs)[:, 0]
        advantages = self.advantages(values, last_value, rewards, dones)
        returns, old_log_probs = values + advantages, self.log_prob_and_entropy(params, outputs, actions)[0]
        orders = [jax.random.permutation(k, work.batch_size) for k in jax.random.split(shuffle_key, work.update_epochs)]
        minibatches = jnp.stack(orders).reshape(work.update_epochs * work.num_minibatches, -1)
        learner, _ = jax.lax.scan(
            lambda learner, rows: (self.descend(ppo_loss, *learner, rows), None), (params, optimizer_state), minibatches
        )
        return *learner, last_obs, env_state, key


compiled_trainer = functools.cache(Trainer)


def configure(device: str, threads: int, shards: int, cache: str = "") -> None:
    """A process keeps the device, threads and shards of its first call."""
    os.environ["PJRT_NPROC"] = str(threads)
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={shards}"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other contenders share the card
    jax.config.update("jax_platforms", device)
    jax.config.update("jax_compilation_cache_dir", cache or None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def run(trainer: Trainer, workload: Workload, keep_going: KeepGoing, steps_per_call: int = STEPS_PER_CALL) -> Any:
    """Train, and return the actor's weights."""
    state, steps, count = trainer.start(), 0, 1
    while True:
        state = jax.block_until_ready(trainer.updates(state, count))
        steps += count * workload.batch_size
        if not keep_going(steps):
            return jax.device_get(state[0]["actor"])
        count = max(1, steps_per_call // workload.batch_size)


def train(
    workload: Workload, keep_going: KeepGoing, device: str = "cpu", threads: int = 1, shards: int = 1, cache: str = ""
) -> Policy:
    configure(device, threads, shards, cache)
    trainer = compiled_trainer(workload, shards)
    output = jax.jit(functools.partial(mlp, run(trainer, workload, keep_going)))
    return lambda obs: np.asarray(output(obs)).argmax() if trainer.discrete else np.asarray(output(obs))
