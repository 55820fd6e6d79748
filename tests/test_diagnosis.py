import gymnasium as gym
import pytest
from tiny_envs import Cue
from training import train

import a2c_vec
from a2c_runtime.run.diagnosis import Diagnosis

CARTPOLE = {"vector": "native", "num_envs": 16, "num_steps": 32, "hidden_sizes": (64, 64), "learning_rate": 3e-3}
CARTPOLE |= {"total_timesteps": 200_000, "quiet": False, "ent_coef": 0.0, "shared_backbone": False, "norm_adv": True}


def warnings(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize("changed_env", [{}, {"max_episode_steps": 300}], ids=["known goal", "no known goal"])
def test_a_collapsed_policy_is_reported_once_with_the_flag_to_try(changed_env, capsys):
    def always_push_left(run):
        if run.update == 5:
            run.agent.network.actor[-1].bias.detach()[0] = 50

    train(None, always_push_left, **CARTPOLE | changed_env)
    (warning,) = warnings(capsys)
    assert "entropy has collapsed" in warning and "--ent-coef" in warning


class BlindCritic(a2c_vec.Network):
    def forward(self, obs):
        outputs, values = super().forward(obs)
        return outputs, 0 * values


def test_a_critic_that_learns_nothing_is_reported_once_even_if_the_run_was_resumed(capsys):
    train(None, lambda run: run.step > 60_000, BlindCritic, run_dir="run", **CARTPOLE | {"learning_rate": 1e-4})
    assert not warnings(capsys)
    a2c_vec.train(a2c_vec.Args(resume="run"), network=BlindCritic)
    (warning,) = warnings(capsys)
    assert "explained variance" in warning and "--vf-coef" in warning


@pytest.mark.parametrize(
    "settings", [{}, {"seed": 2}, {"max_episode_steps": 100}, {"env_id": "Acrobot-v1"}, {"env_id": "Pendulum-v1"}]
)
def test_healthy_runs_are_silent(settings, capsys):
    train(**CARTPOLE | settings)
    assert not warnings(capsys)


def test_a_solved_task_with_no_entropy_and_nothing_to_explain_is_no_failure(capsys):
    result = train(Cue, quiet=False, total_timesteps=90_000, num_envs=16, num_steps=32, ent_coef=0.0)
    assert result.summary["return_mean_100"] == 1
    assert max(result.policy.distribution(0)[0]["probabilities"]) > 0.999
    assert not warnings(capsys)


@pytest.mark.parametrize(("last_return", "is_reported"), [(0.95, False), (-0.5, True)])
def test_with_no_known_goal_a_blind_critic_is_reported_only_if_the_return_has_not_risen(last_return, is_reported):
    said = []
    diagnosis = Diagnosis(a2c_vec.Args(total_timesteps=500_000), [(1, 4)], None, (-0.5, 0.05), said.append)
    for n in range(1, 51):
        line = {"losses/explained_variance": 0.0, "charts/return_mean_100": last_return if n > 15 else -0.5}
        diagnosis.read(line | {"step": 10_000 * n, "update": 20 * n})
    assert bool(said) == is_reported


class Homing(gym.Env):
    """An untrained policy ends only the episodes that begin at the goal, and loses far more in the rest."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.distance = self.np_random.choice([0, 8])
        return 0, {}

    def step(self, action):
        self.distance = max(0, self.distance - 1) if action or not self.distance else 8
        return 0, -1.0, self.distance == 0, False, {}


def test_the_first_episodes_to_end_are_not_taken_for_the_untrained_policys_return(capsys):
    result = train(Homing, quiet=False, total_timesteps=90_000, num_envs=16, max_episode_steps=50, learning_rate=0.01)
    assert result.summary["return_mean_100"] > -6 and result.policy.distribution(0)[0]["probabilities"][1] > 0.999
    assert not warnings(capsys)


def test_a_run_says_when_it_has_few_updates_or_none(capsys):
    def start(**settings):
        train(quiet=False, runner="eager", run_dir="run", auto_resume=True, **settings)
        return capsys.readouterr().out

    assert "at 128 steps a rollout, the run ends at about update 3: " in start(total_timesteps=300)
    assert "nothing to train: the run has reached its --total-timesteps" in start(total_timesteps=300)
    assert "to learn more" not in start(total_timesteps=1280)
