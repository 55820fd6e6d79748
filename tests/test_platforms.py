"""What differs between versions of Python and the libraries, and between systems. `make versions` runs this too."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from training import Plain, metric, train, weights

import a2c_vec
from a2c_runtime.base import files
from a2c_runtime.capture import linking
from a2c_runtime.envs import EnvConfig, make_envs, native
from a2c_runtime.envs.native import compiler
from a2c_runtime.errors import UserError, require
from a2c_tools.export import export


def reset(state, obs, rng):
    state[:] = 2.0
    obs[:] = 2.0


def step(state, action, obs, rng):
    state[:] += action
    obs[:] = state[0]
    return 1.0, False


def test_a_native_env_may_write_whole_slices():
    spaces = {"observation_space": gym.spaces.Box(0, 9, (2,)), "action_space": gym.spaces.Discrete(2)}
    physics = native.Physics(state_size=3, reset=reset, step=step, **spaces)
    native.register("Slices-v0", physics, max_episode_steps=5)
    envs = make_envs(EnvConfig("Slices-v0"), 2, "native").vector_env
    envs.reset(seed=0)
    assert envs.step(np.array([0, 1]))[0].tolist() == [[2, 2], [3, 3]]


def test_native_envs_are_stepped_from_python_if_numba_calls_in_another_way(monkeypatch):
    from numba.core import callconv

    links, link = [], linking.Link.__call__
    monkeypatch.setattr(linking.Link, "__call__", lambda *given: (links.append(1), link(*given))[1])
    linked = train(vector="native", total_timesteps=400)
    assert links
    links.clear()
    monkeypatch.setattr(callconv, "RETCODE_OK", callconv.RETCODE_NONE)
    compiler._loaded.cache_clear()
    unlinked = train(vector="native", total_timesteps=400)
    compiler._loaded.cache_clear()
    assert not links and torch.equal(weights(linked), weights(unlinked))


class Attending(Plain):
    def edit(self, features):
        tokens = features.view(-1, 1, 4, 4)
        return torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


@pytest.mark.parametrize(
    "settings", [{"network": Attending}, {"memory": "gru", "env_id": "Pendulum-v1"}], ids=["attention", "memory"]
)
def test_it_compiles_learns_as_eager_does_and_exports(settings):
    fast, eager = (
        train(runner=runner, total_timesteps=300, learning_rate=1e-3, **settings) for runner in ("auto", "eager")
    )
    assert all(function["torch_operations"] == [] for function in fast.summary["functions"].values())
    torch.testing.assert_close(weights(fast), weights(eager), rtol=0, atol=1e-3)
    pytest.importorskip("onnxscript")
    export(fast.policy, Path("policy.onnx"))  # which checks the file against the policy
    assert Path("policy.onnx").stat().st_size > 1000


def test_a_run_and_its_resume_go_on_while_its_files_are_open(monkeypatch):
    """Windows neither replaces nor deletes an open file. Elsewhere that is acted out."""
    run_dir = train(total_timesteps=200, runner="eager").run_dir
    readers = {path: path.open("rb") for path in run_dir.iterdir() if path.is_file() and "lock" not in path.name}

    def refusing(method, position):
        def call(*paths, **options):
            if Path(paths[position]).resolve() in [path.resolve() for path in readers]:
                raise PermissionError(13, "Access is denied")
            return method(*paths, **options)

        return call

    monkeypatch.setattr(files, "READER_PAUSES", (0.001,))
    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", refusing(Path.replace, 1))
        monkeypatch.setattr(Path, "unlink", refusing(Path.unlink, 0))
    resumed = a2c_vec.train(a2c_vec.Args(resume=str(run_dir), total_timesteps=400))
    for reader in readers.values():
        reader.close()
    assert torch.equal(weights(resumed), torch.nn.utils.parameters_to_vector(a2c_vec.load(run_dir).agent.parameters()))
    assert metric(resumed, "step")[0] < 400 <= metric(resumed, "step")[-1]
    assert sum(path.stat().st_size > 0 for path in run_dir.glob("events*")) == 1


def test_a_whole_copy_is_left_if_writing_over_an_open_file_fails(monkeypatch):
    monkeypatch.setattr(files, "READER_PAUSES", ())
    monkeypatch.setattr(files.os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        files.write_atomically(Path("checkpoint.pt"), b"new")
    assert [path.read_bytes() for path in Path().glob("*.whole")] == [b"new"]


def test_a_missing_extra_is_named_by_its_packages():
    with pytest.raises(UserError, match=r'absent is not installed: run pip install "optuna>=4" \(a2c-vec\'s \[sweep'):
        require("absent", "sweep")


def test_a_cpu_build_of_torch_is_not_taken_for_a_missing_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for is_built, words in (False, "is built without CUDA"), (True, "no GPU is available"):
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda is_built=is_built: is_built)
        train(cuda=True, quiet=False, runner="eager", total_timesteps=10)
        assert words in capsys.readouterr().out
