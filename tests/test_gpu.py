"""Training on a GPU. Without one, the first test runs the others on stand_in_gpu.py."""

import re
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stand_in_gpu
import torch
from tiny_envs import Cue, Doors, InTensors
from training import Plain, metric, train, weights

import a2c_vec
from a2c_runtime.capture import Capturer
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.envs.gpu_episodes import GpuEpisodes
from a2c_runtime.errors import UserError
from a2c_runtime.run import placement

on_any, on_stand_in, on_real = pytest.mark.gpu, pytest.mark.gpu(only="stand-in"), pytest.mark.gpu(only="real")
SHORT = {"num_envs": 2, "num_steps": 4, "total_timesteps": 48, "learning_rate": 1e-3, "hidden_sizes": (8,)}
PPO = {"algo": "ppo", "update_epochs": 2, "num_minibatches": 2}
PICTURES = partial(
    Cue, gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), lambda bit: np.full((16, 16, 3), 255 * bit, np.uint8)
)


def test_the_gpu_tests_pass_on_the_stand_in():
    files = [str(Path(__file__).with_name(name)) for name in ("test_gpu.py", "test_capture.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--stand-in", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50


def engines(result):
    return {name: function["engine"] for name, function in result.summary["functions"].items()}


def beside_the_cpu(device, make_env=lambda: None, callback=None, **settings):
    """The run on `device`, once it is seen to be the CPU's; and what crossed in its last whole update."""
    seen = []

    def note(run):
        seen.append(Counter(stand_in_gpu.counts))
        return callback and callback(run)

    settings = SHORT | {"log_every": 10**6} | settings
    ours = train(make_env(), note, device=device, **settings)
    cpus = train(make_env(), callback, **settings | {"runner": "eager"})
    torch.testing.assert_close(ours.policy.agent.state_dict(), cpus.policy.agent.state_dict(), rtol=1e-3, atol=1e-4)
    assert ours.summary["steps"] == cpus.summary["steps"] and ours.summary["episodes"] == cpus.summary["episodes"]
    assert (ours.summary["return_mean_100"] or 0) == pytest.approx(cpus.summary["return_mean_100"] or 0, rel=1e-4)
    return ours, dict(seen[-1] - seen[-2])


# The stand-in itself


@on_stand_in
def test_the_stand_in_refuses_what_cuda_does(gpu):
    x, other = torch.ones(2, device=gpu), torch.ones(2, device=f"{gpu}:1")
    for wrong in x.numpy, lambda: x + torch.ones(2), lambda: x + other, lambda: torch.zeros(()).add_(x.sum()):
        with pytest.raises((RuntimeError, TypeError)):
            wrong()
    for waits in x.sum().item, x.cpu, x.nonzero, lambda: x.copy_(torch.ones(2)):
        stream = stand_in_gpu.Stream(x.device)
        with pytest.raises(RuntimeError, match="capturing"), stand_in_gpu.graph(stand_in_gpu.CUDAGraph(), stream):
            waits()
    source = torch.zeros(2)
    x.copy_(source, non_blocking=True)
    source += 1
    with pytest.raises(AssertionError, match="being uploaded"):
        x.cpu()


@on_stand_in
def test_the_stand_ins_graphs_hold_addresses_and_the_cpus_values(gpu):
    x, gain, graph = torch.ones(2, device=gpu), torch.tensor(2.0), stand_in_gpu.CUDAGraph()
    with stand_in_gpu.graph(graph, stand_in_gpu.Stream(x.device)):
        y = x.add_(1) * gain
    assert x.tolist() == [1, 1] and y.tolist() != [4, 4]
    gain.fill_(100)
    graph.replay()
    graph.replay()
    assert y.tolist() == [6, 6]
    del x
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()


# Whole runs


@on_stand_in
@pytest.mark.parametrize(
    "settings",
    [
        {"vector": "auto"},
        {"env_id": "Pendulum-v1", "shared_backbone": True, **PPO},
        {"make_env": lambda: Doors, "memory": "lstm", "memory_size": 4, **PPO},
    ],
    ids=["a2c", "ppo", "masks and memory"],
)
def test_the_cpu_acts_and_the_update_is_one_graph(gpu, settings):
    result, crossed = beside_the_cpu(gpu, **settings)
    assert engines(result)["env_step"] == "compiled" and engines(result)["update"] == "cuda-graph"
    assert crossed == {"downloads": 1, "waits": 1, "uploads": 1, "replays": 1}


@on_stand_in
def test_reinforce_and_a_target_kl(gpu):
    result, _ = beside_the_cpu(gpu, algo="reinforce", max_episode_steps=5)
    assert engines(result)["update"] == "cuda-graph"
    result, _ = beside_the_cpu(gpu, target_kl=1e-7, **PPO)
    assert engines(result)["update"] == "in parts" and result.summary["eager_functions"] == []


@on_stand_in
def test_images_are_acted_on_by_the_gpu(gpu):
    result, crossed = beside_the_cpu(gpu, lambda: PICTURES, learning_rate=1e-5, total_timesteps=20)
    assert set(engines(result).values()) == {"cuda-graph"}
    steps, buffers = SHORT["num_steps"], 6  # the image, the mask, the reward and three flags
    assert crossed == {"downloads": steps, "waits": steps, "uploads": buffers * steps, "replays": 2 * steps + 1}


@on_stand_in
@pytest.mark.parametrize(
    "settings",
    [{"env_id": "Pendulum-v1", **PPO}, {"env_id": "examples.inventory:Inventory-v0"}],
    ids=["a Box", "a Dict, masks and info"],
)
def test_native_envs_join_the_graph_and_nothing_crosses(gpu, settings, monkeypatch):
    seen, end_update, step = [], a2c_vec.rt.Run.end_update, a2c_vec.rt.TensorEnvs.step

    def counting(*given):
        end_update(*given)
        seen.append(Counter(stand_in_gpu.counts))

    def with_info(envs, actions):
        out = step(envs, actions)
        return out._replace(reward=out.reward * (1 + out.info.get("lost_sales", 0.5)))

    monkeypatch.setattr(a2c_vec.rt.Run, "end_update", counting)
    monkeypatch.setattr(a2c_vec.rt.TensorEnvs, "step", with_info)
    settings = (
        SHORT | {"vector": "native", "max_episode_steps": 5, "total_timesteps": 70, "log_every": 10**6} | settings
    )
    ours = train(device=gpu, **settings)
    assert seen[7] - seen[6] == {"replays": 1}
    cpus = train(runner="eager", **settings)
    torch.testing.assert_close(weights(ours), weights(cpus), rtol=1e-3, atol=1e-4)
    assert metric(ours, "charts/episodic_return") == pytest.approx(metric(cpus, "charts/episodic_return"), rel=1e-4)


@on_stand_in
def test_a_run_resumes_on_either_device(gpu):
    def resumed(first, second):
        run_dir = train(device=first, runner="eager", **SHORT | {"total_timesteps": 16}).run_dir
        args = a2c_vec.Args(resume=str(run_dir), total_timesteps=40, device=second, runner="auto")
        return weights(a2c_vec.train(args))

    expected = resumed("cpu", "cpu")
    for devices in (gpu, gpu), (gpu, "cpu"):
        torch.testing.assert_close(resumed(*devices), expected, rtol=1e-3, atol=1e-4)


@on_stand_in
@pytest.mark.parametrize("envs_on", ["standin:0", "cpu"])
def test_envs_of_tensors_may_be_on_another_device_than_the_learner(gpu, envs_on):
    on_second = train(InTensors(gym.make_vec("CartPole-v1", 2, "sync"), envs_on), device=f"{gpu}:1", **SHORT)
    on_cpu = train(gym.make_vec("CartPole-v1", 2, "sync"), runner="eager", **SHORT)
    torch.testing.assert_close(weights(on_second), weights(on_cpu), rtol=1e-3, atol=1e-4)
    assert on_second.summary["eager_functions"] == []


class SameStep(gym.vector.VectorEnv):
    """Episodes of three steps, in tensors."""

    num_envs, metadata = 2, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def __init__(self, device, gives_final):
        self.time, self.steps, self.gives_final = torch.zeros(2, 1, device=device), 0, gives_final

    def reset(self, *, seed=None, options=None):
        return self.time, {}

    def step(self, actions):
        final, self.steps = self.time + 1, self.steps + 1
        self.time, cut = final % 3, final[:, 0] == 3
        info = {"final_obs": final} if self.gives_final and self.steps % 3 == 0 else {}
        return self.time, actions.float(), torch.zeros_like(cut), cut, info


@on_stand_in
def test_same_step_envs_of_the_gpu_download_nothing_and_a_missing_final_observation_is_still_found(gpu):
    devices = iter([f"{gpu}:0", "cpu"])
    _, crossed = beside_the_cpu(gpu, lambda: SameStep(next(devices), True), runner="eager")
    assert crossed == {"downloads": 1, "waits": 1}  # the step count, for the callback
    with pytest.raises(UserError, match="final_obs"):
        train(SameStep(f"{gpu}:0", False), device=gpu, runner="eager", **SHORT)


# Edits


OUTSIDE = {}


class Scaled(Plain):
    def edit(self, features):
        return features * OUTSIDE["gain"] + torch.zeros(16, device=OUTSIDE["device"])


def assign(run):
    OUTSIDE["gain"] = OUTSIDE["gain"] * 0.5


def assign_data(run):
    run.agent.network.actor.bias.data = run.agent.network.actor.bias.data + torch.arange(2, device=run.device)


@on_stand_in
@pytest.mark.parametrize("change", [lambda run: OUTSIDE["gain"].mul_(0.5) is None, assign, assign_data])
def test_acting_on_the_cpu_follows_every_tensor_of_the_gpu(gpu, change):
    devices = iter([f"{gpu}:0", "cpu"])

    def start():
        OUTSIDE["device"] = torch.device(next(devices))
        OUTSIDE["gain"] = torch.full((16,), 50.0, device=OUTSIDE["device"])

    beside_the_cpu(gpu, start, change, network=Scaled, learning_rate=0.05, total_timesteps=32)


class Counting(Plain):
    def __init__(self, *given):
        super().__init__(*given)
        self.calls = torch.nn.Buffer(torch.zeros(16))

    def edit(self, features):
        return features + self.calls.add_(0.1).clone()


class Rebinding(Counting):
    def edit(self, features):
        self.calls = self.calls + 0.1
        return features + self.calls


class SettingData(Counting):
    def edit(self, features):
        self.calls.data = self.calls + 0.1
        return features + self.calls


class Caching(Plain):
    def edit(self, features):
        if "ramp" not in vars(self).setdefault("tables", {}):
            self.tables["ramp"] = [torch.linspace(0, 1, 16, device=features.device)]
        return features + self.tables["ramp"][0]


@on_stand_in
@pytest.mark.parametrize("network", [Counting, Rebinding, SettingData, Caching])
def test_what_acting_on_the_cpu_changes_reaches_the_gpu(gpu, network):
    def forget(run):
        if run.update == 3:
            vars(run.agent.network).get("tables", {}).clear()

    beside_the_cpu(gpu, callback=forget, network=network, total_timesteps=32)


@on_any
def test_a_branch_on_a_number_is_decided_without_the_gpu(gpu):
    capture, x = Capturer("cuda-graph", say=pytest.fail, device=torch.device(gpu, 0)), torch.ones(1, device=f"{gpu}:0")
    folded = capture(lambda x, gain: x * gain if 2 * gain < 9 else x - gain)
    assert [folded(x, float(gain)).item() for gain in (1, 2, 3, 7, 4, 8)] == [1, 2, 3, -6, 4, -7]
    assert folded.recordings == 3


@on_any
def test_what_would_wait_is_refused_before_a_capture_can_fail(gpu):
    said, x, failures = [], torch.ones(2, device=f"{gpu}:0"), stand_in_gpu.counts["failed captures"]
    capture = Capturer("cuda-graph", say=said.append, device=x.device)
    inverse, noisy = capture(lambda x: torch.linalg.inv(2 * x.diag())), capture(lambda x: torch.normal(x, x / 1000))
    assert inverse(x).tolist() == [[0.5, 0], [0, 0.5]] and stand_in_gpu.counts["failed captures"] == failures
    drawn = {noisy(x)[0].item() for _ in range(3)}
    assert len(drawn) == 3 and max(abs(y - 1) for y in drawn) < 0.01 and len(said) == 1


@on_stand_in
def test_a_wide_network_acts_on_the_gpu_and_a_small_one_is_told_of_the_cpu(gpu, monkeypatch, capsys):
    train(device=gpu, runner="eager", quiet=False, **SHORT | {"total_timesteps": 8})
    assert "--device cpu is probably faster" in capsys.readouterr().out
    monkeypatch.setattr(placement, "MOST_WEIGHTS_ON_HOST", 10)
    result, _ = beside_the_cpu(gpu, quiet=False, memory="gru", memory_size=4, total_timesteps=24)
    assert engines(result)["env_step"] == "cuda-graph" and "acting on the CPU" not in capsys.readouterr().out


@on_any
def test_nothing_of_the_cpus_is_frozen_into_a_graph(gpu):
    device, said, gain = torch.device(gpu, 0), [], torch.tensor(1.0)
    capture, x = Capturer("cuda-graph", say=said.append, device=device), torch.ones(2, device=device)
    scaled, noisy, on_cpu = capture(lambda x: x * gain), capture(lambda x: x + torch.rand(())), capture(torch.neg)
    assert [scaled(x * gain.add_(1).item())[0].item() for _ in range(3)] == [4, 9, 16]
    assert len({noisy(x)[0].item() for _ in range(3)}) == 3
    assert [on_cpu(torch.tensor(n)).item() for n in range(3)] == [0, -1, -2]
    assert len(said) == 3 and all("freeze" in line for line in said)


@on_any
def test_episodes_on_the_gpu_add_up_as_the_cpus_do(gpu):
    rng, cpus, ours = np.random.default_rng(0), Episodes(150), GpuEpisodes(150, torch.device(gpu))
    for step, chance in enumerate([0.1, 0.0, 0.95, 0.3, 0.3, 0.02, 0.5, 0.1]):
        arrays = rng.integers(9, size=150).astype(np.float32), rng.random(150) < chance, rng.random(150) < 0.9
        cpus.add_step(*arrays)
        ours.add_step(*(torch.tensor(array, device=gpu) for array in arrays))
        if step in (0, 2, 5, 7):
            assert ours.take_means() == pytest.approx(cpus.take_means()) and ours.recent == cpus.recent
            assert (ours.count, int(ours.take_valid_steps())) == (cpus.count, cpus.take_valid_steps())


@on_real
@pytest.mark.parametrize("vector", ["auto", "sync", "native"])
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_graphed_and_eager_runs_learn_alike(algo, vector):
    if vector == "native":
        pytest.importorskip("numba_cuda")
    for runner in ("cuda-graph", "eager"):
        summary = a2c_vec.train(a2c_vec.Args(algo=algo, vector=vector, runner=runner, device="cuda")).summary
        assert summary["eval_return_mean"] >= 475 and summary["eager_functions"] == []


@on_real
def test_pixels_are_learned_with_everything_graphed():
    summary = train(PICTURES, device="cuda", learning_rate=3e-4, eval_episodes=8, tf32=True).summary
    assert summary["eval_return_mean"] == 1 and summary["eager_functions"] == []
