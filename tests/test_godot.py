import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import a2c_vec
from a2c_runtime.envs import EnvConfig, make_envs
from a2c_runtime.errors import UserError
from a2c_runtime.store.checkpoint import read_checkpoint
from a2c_tools.export import main as export

STAND_IN = str(Path(__file__).with_name("godot_stand_in.py"))
GAME = f"godot:{sys.executable}"
GOOD_RETURN = 1.0  # a random agent gets about -1, and a straight run to the target 1.2


def game_options(*flags, **options):
    return {"args": ["-S", STAND_IN, "--record=.", *flags], **options}


def open_game(*flags, seed=0, log_info=(), **options):
    config = EnvConfig(GAME, game_options(*flags, **options), log_info=log_info)
    return closing(make_envs(config, 1, seed=seed).vector_env)


def train(*flags, options=(), **settings):
    pinned = {
        **{"algo": "a2c", "num_steps": 8, "learning_rate": 5e-3, "anneal_lr": True, "gamma": 0.9, "ent_coef": 0.0},
        **{"hidden_sizes": (32,), "norm_obs": True, "norm_adv": True, "optimizer": "adam", "log_std": 0.0},
        **{"advantage": "gae", "gae_lambda": 0.95, "norm_reward": True, "shared_backbone": False, "eval_episodes": 10},
        **{"runner": "eager", "threads": 1, "quiet": True, "run_dir": "run"},
    }
    env_kwargs = game_options(*flags, **dict(options))
    return a2c_vec.train(a2c_vec.Args(env_id=GAME, env_kwargs=env_kwargs, **pinned | settings))


def records():
    return [json.loads(path.read_text()) for path in Path().glob("*.game")]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_nothing_is_left():
    """Of each game: its guard, itself, and a process that it started."""
    assert records()
    eventually(lambda: all(is_gone(pid) for record in records() for pid in record["pids"]))


def steering(obs):
    x, y = (obs["obs"][:, :2] - 1000).T
    return {"vertical": np.clip(y / 40, -1, 1)[:, None], "horizontal": np.clip(np.round(x / 40), -1, 1).astype(int) + 1}


def played_return(*flags):
    export(["run", "--format", "godot", "--output", "model.onnx"])
    return float(subprocess.check_output([sys.executable, STAND_IN, "--model=model.onnx", *flags]))


def test_two_games_are_learned_and_the_export_plays_in_the_game():
    result = train(
        "--agents=8", options={"games": 2}, total_timesteps=12_000, num_envs=3, runner="auto", log_info=("is_success",)
    )
    assert result.policy.args.num_envs == 16
    assert result.summary["eval_return_mean"] > GOOD_RETURN
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["info/is_success_at_end"] > 0.9
    assert_nothing_is_left()
    assert played_return() > GOOD_RETURN


@pytest.mark.parametrize("actions", ["discrete", "continuous"])
def test_each_kind_of_action_is_learned(actions):
    assert train(f"--actions={actions}", total_timesteps=12_000).summary["eval_return_mean"] > GOOD_RETURN


@pytest.mark.slow
def test_a_camera_is_learned_and_the_export_plays_in_the_game():
    train("--view=camera", total_timesteps=30_000, learning_rate=2e-3)
    assert played_return("--view=camera") > 0.8


def test_spaces_keep_the_declared_order_and_images_are_pixel_by_pixel():
    with open_game("--view=both") as envs:
        assert list(envs.single_action_space.items()) == [
            ("vertical", spaces.Box(-1, 1, (1,))),
            ("horizontal", spaces.Discrete(3)),
        ]
        obs = envs.reset()[0]
        assert obs in envs.observation_space
        dots = [[n, (y - 600) * 16 // 801, (x - 600) * 20 // 801, 1] for n, (x, y, _) in enumerate(obs["obs"])]
        assert np.argwhere(obs["camera_2d"]).tolist() == dots
    with open_game("--view=camera", planar_images=True) as envs:
        assert envs.single_observation_space["camera_2d"].shape == (3, 16, 20)


def test_games_get_their_own_seeds_and_actions():
    def rewards(envs):
        obs = envs.reset()[0]
        obs = envs.step(steering(obs))[0]
        return envs.step(steering(obs))[1].tolist()

    with open_game("--agents=3", seed=5, games=2) as both, open_game("--agents=3", seed=6) as second:
        together = rewards(both)
        assert together[3:] == rewards(second) != together[:3]


def test_launch_options_reach_the_game():
    with open_game(seed=4, speedup=8, action_repeat=3) as envs:
        [record] = records()
        expected = {"env_seed": "4", "speedup": "8.0", "action_repeat": "3", "headless": "", "disable-render-loop": ""}
        assert expected.items() <= record["args"].items()
    Path(f"{record['pids'][1]}.game").unlink()
    with open_game(headless=False) as envs:
        assert not {"headless", "speedup", "action_repeat"} & records()[0]["args"].keys()
        assert envs.num_envs == 16


def test_a_reset_leaves_no_done_or_reward_behind():
    with open_game("--actions=discrete") as envs:
        envs.reset()
        _, rewards, terminated, truncated, _ = envs.step({"vertical": [1] * 16, "horizontal": [1] * 16})
    assert rewards == pytest.approx([-0.05] * 16)  # one tick of standing still
    assert not terminated.any() and not truncated.any()


def test_it_waits_for_the_editor_on_loopback_only(capsys):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(make_envs, EnvConfig("godot", {"port": 0, "connect_timeout": 20}), 1)
        port = int(eventually(lambda: re.search(r"port (\d+): press Play", capsys.readouterr().err))[1])
        listening = [link.laddr.ip for link in psutil.Process().net_connections() if link.laddr.port == port]
        command = [sys.executable, "-S", STAND_IN, f"--port={port}", "--agents=2"]
        with subprocess.Popen(command) as editor, closing(waiting.result().vector_env) as envs:
            assert envs.step(steering(envs.reset()[0]))[0]["obs"].shape == (2, 3)
    assert listening == ["127.0.0.1"] and editor.returncode == 0


def test_older_plugins_declare_one_space_for_all_agents():
    declared = {"observation_space": {"obs": {"size": [3.0], "space": "box"}}}
    with open_game(f"--declare={json.dumps(declared)}") as envs:
        assert envs.reset()[0]["obs"].shape == (16, 3)


@pytest.fixture
def short_goodbyes(monkeypatch):
    monkeypatch.setattr("a2c_runtime.envs.godot.vector.EXIT_SECONDS", 0.05)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("quit", "quit with code 3"),
        ("hang", "has not answered for 1 s"),
        ("oversized", "announced a message of 4,294,967,295 bytes"),
        ("not-json", "malformed message: it is not JSON"),
        ("wrong-type", "expected one of type 'step'"),
        ("short-obs", r"get_obs\(\)\['obs'\] must be the 3 numbers declared"),
        ("few-rewards", "'reward' must have an entry for each of its 16 agents"),
        ("no-done", "'done' is missing"),
    ],
)
def test_a_failing_game_gives_an_error_a_checkpoint_and_no_process(fault, message, short_goodbyes):
    options = {"games": 2} | ({"step_timeout": 1} if fault == "hang" else {})
    with pytest.raises(UserError, match=message) as raised:
        train(f"--fault={fault}", "--fault_at=20", options=options)
    assert "\n" not in str(raised.value)
    assert read_checkpoint("run")["counters"]["step"] == 2 * 8 * 32  # the two whole rollouts
    assert_nothing_is_left()


def test_a_game_that_never_connects_leaves_a_resumed_run_as_it_was(monkeypatch):
    train(total_timesteps=128, eval_episodes=0)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="did not connect to port .* within 0.5 s"):
        patch.setenv("STAND_IN_FLAGS", "--fault=never-connect")
        patch.setattr("a2c_runtime.envs.godot.vector.GAME_SECONDS", 0.5)
        a2c_vec.train(a2c_vec.Args(resume="run", env_id=GAME, total_timesteps=256))
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}
    assert_nothing_is_left()
    assert a2c_vec.train(a2c_vec.Args(resume="run", env_id=GAME, total_timesteps=256)).summary["steps"] == 256


def test_a_killed_trainer_takes_even_a_hung_game_with_it():
    config = f"EnvConfig({GAME!r}, {game_options('--fault=never-connect', games=2)!r})"
    program = f"from a2c_runtime.envs import *; make_envs({config}, 1)"
    env = os.environ | {"PYTHONPATH": str(Path(a2c_vec.__file__).parent)}
    with subprocess.Popen([sys.executable, "-c", program], env=env) as trainer:
        eventually(lambda: len(records()) == 2)
        assert not any(is_gone(pid) for record in records() for pid in record["pids"])
        trainer.kill()
    assert_nothing_is_left()


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"n_agents": 0}, "'n_agents' must be a whole number"),
        ({"observation_space": {"obs": {"size": [10**6, 10**6], "space": "box"}}}, "size of 'obs'"),
        ({"observation_space": {"obs": {"size": [3], "space": "repeated"}}}, "'box' or 'discrete'"),
        ({"action_space": {"jump": {"size": 2}}}, "'action_type' is missing"),
        ({"action_space": [{"a": {"size": n, "action_type": "discrete"}} for n in (2, 3)]}, "different action spaces"),
    ],
)
def test_bad_declarations(declared, message):
    with pytest.raises(UserError, match=message):
        open_game(f"--declare={json.dumps(declared)}")
    assert_nothing_is_left()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig("godot:missing.x86_64"), "is not a file"),
        (EnvConfig("godot:game.pck"), "is not executable"),
        (EnvConfig(GAME, {"args": ["-c", "exit(7)"]}), "exited with code 7 before it connected"),
        (EnvConfig(GAME, {"n_parallel": 2}), "choose from games, speedup"),
        (EnvConfig(GAME, {"games": 0}), "games must be at least 1"),
        (EnvConfig(GAME, {"port": 65535, "games": 2}), "lower --env-kwargs port"),
        (EnvConfig(GAME, frame_stack=4), "--frame-stack cannot apply"),
        (EnvConfig(GAME, max_episode_steps=4), "--max-episode-steps cannot apply"),
        (EnvConfig("godot", {"games": 2, "port": 0}), "needs an exported game"),
    ],
)
def test_bad_options(config, message):
    Path("game.pck").touch()
    with pytest.raises(UserError, match=message):
        make_envs(config, 1)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen"):
        open_game(port=taken.getsockname()[1])


@pytest.mark.skipif(sys.platform == "win32", reason="the bundle's program is a shell script")
def test_a_macos_bundle_is_started_by_its_program():
    program = Path("My Game.app/Contents/MacOS/chase; game")
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{STAND_IN}" --agents=5 "$@"\n')
    program.chmod(0o755)
    plist = f"<plist><dict><key>CFBundleExecutable</key><string>{program.name}</string></dict></plist>"
    Path("My Game.app/Contents/Info.plist").write_text(plist)
    with closing(make_envs(EnvConfig("godot:My Game.app"), 1).vector_env) as envs:
        assert envs.num_envs == 5


@pytest.mark.slow
def test_the_real_client_sees_the_same_game(monkeypatch):
    monkeypatch.syspath_prepend(os.environ.get("A2C_VEC_GODOT_RL") or pytest.skip("see docs/godot.md to set this up"))
    from godot_rl.core.godot_env import GodotEnv

    from benchmarks.godot import client_options

    with closing(GodotEnv(**client_options(), seed=3, view="both")) as theirs, open_game("--view=both", seed=3) as ours:
        assert theirs.num_envs == ours.num_envs
        assert list(theirs.action_space) == list(ours.single_action_space.values())
        their_obs, our_obs, ends = theirs.reset()[0], ours.reset()[0], 0
        for step in range(100):
            for key, batch in our_obs.items():
                np.testing.assert_allclose(np.ravel([obs[key] for obs in their_obs]), batch.ravel(), rtol=1e-6)
            actions = steering(our_obs)
            their_obs, their_rewards, their_done, *_ = theirs.step(list(actions.values()))
            our_obs, rewards, done, *_ = ours.step(actions)
            if step:  # the first step of theirs carries what the reset left behind
                assert (their_rewards, their_done) == (rewards.tolist(), done.tolist())
            ends += done.sum()
    assert ends > 200
    assert theirs.proc.wait(10) == 0


def test_a_key_of_info_is_forwarded_on_demand():
    with open_game("--agents=2", games=2) as envs:
        obs, _ = envs.reset()
        assert envs.step(steering(obs))[-1] == {} and envs.info_keys() == ["is_success"]
        for info in envs.forward_info("is_success"), envs.step(steering(obs))[-1]:
            assert info["is_success"].shape == (4,) and info["_is_success"].all() and "is_success" in info["final_info"]
