"""Each patch in examples/edits is compiled, trains as it would eagerly, resumes, loads, and makes its point."""

import copy
import functools
import importlib.util
import sys

import numpy as np
import pytest
import torch
from training import metric, weights

import a2c_runtime as rt
import a2c_vec
from a2c_runtime.settings.flags import parse
from benchmarks import edits as timed
from examples.edits import FLAGS, FOLDER, edited

UPDATES = 4
# Variables of `train` that training changes, beside the agent and the optimizer.
EXTRA_STATE = {"curiosity": ["rnd", "rnd_optimizer"], "lagrangian": ["multiplier"]}
BRIEFLY = {
    "lagrangian": "--cost-limit 0.05",  # so that the multiplier leaves 0 at once
    "trust_region_critic": "--cg-iterations 3",  # later iterations magnify rounding, in eager PyTorch too
}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")

    @functools.cache
    def imported(name):
        (path := folder / f"{name}.py").write_text(edited(name))
        spec = importlib.util.spec_from_file_location(f"edited_{name}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return imported


def train(module, name, flags="", updates=None):
    args = parse(module.Args, f"{FLAGS[name]} --threads 1 --quiet --eval-episodes 0 {flags}".split())
    result = module.train(args, callback=updates and (lambda run: run.update == updates))
    assert result.summary["eager_functions"] == []
    return result


def score(result):
    return result.summary["return_mean_100"]


def test_every_patch_has_flags():
    assert {path.stem for path in FOLDER.glob("*.patch")} == set(FLAGS)


@pytest.mark.parametrize("name", FLAGS)
def test_it_is_compiled_and_trains_as_it_does_eagerly(script, name):
    flags = BRIEFLY.get(name, "")
    compiled, eager = (train(script(name), name, f"{flags} --runner {how}", UPDATES) for how in ("auto", "eager"))
    for function, report in compiled.summary["functions"].items():
        assert report == {"engine": "compiled", "torch_operations": []}, function
    torch.testing.assert_close(weights(compiled), weights(eager), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", FLAGS)
def test_it_resumes_with_all_its_state_and_loads(script, name, monkeypatch):
    module, names, states, going = script(name), ["agent", "optimizer", *EXTRA_STATE.get(name, [])], [], rt.Run.going

    def spy(run):
        """Reads the script's own variables, as a checkpoint also passes on what nothing has taken back."""
        variables = sys._getframe(1).f_locals
        things = {key: variables[key] for key in names}
        states.append(copy.deepcopy({k: x.state_dict() if hasattr(x, "state_dict") else x for k, x in things.items()}))
        return going(run)

    monkeypatch.setattr(rt.Run, "going", spy)
    first = train(module, name, BRIEFLY.get(name, ""), UPDATES)
    fresh, saved = states[0], states[-1]
    states.clear()
    args = module.Args(resume=str(first.run_dir), env_id=first.policy.args.env_id, quiet=True, threads=1)
    resumed = module.train(args, callback=lambda run: run.update == 2 * UPDATES)
    assert resumed.summary["eager_functions"] == []
    for key in names:
        assert not same(fresh[key], saved[key]), key
        assert same(states[0][key], saved[key]), key
        assert not same(states[-1][key], saved[key]), key

    loaded = module.load(resumed.run_dir)
    loaded.observation_space.seed(0)
    obs = loaded.observation_space.sample()
    assert torch.equal(torch.nn.utils.parameters_to_vector(loaded.agent.parameters()), weights(resumed))
    assert loaded.act(obs) == resumed.policy.act(obs)
    assert loaded.act(obs, greedy=False) in loaded.action_space


def same(one, other):
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


def test_curiosity_opens_a_lock_that_plain_ppo_does_not(script):
    assert score(train(script("curiosity"), "curiosity")) > 0.8
    assert score(train(a2c_vec, "curiosity")) <= 0


def test_the_lagrangian_keeps_to_a_limit_that_plain_ppo_breaks(script):
    limited, plain = (train(module, "lagrangian", "--log-info cost") for module in (script("lagrangian"), a2c_vec))
    assert metric(limited, "info/cost")[-1] == pytest.approx(0.25, abs=0.05)
    assert score(limited) > 20  # of 25, at the steady speed that the limit allows
    assert metric(plain, "info/cost")[-1] > 0.8


def test_the_squashed_gaussian_is_precise_only_where_that_pays(script):
    policy = train(script("squashed"), "squashed").policy
    ledge, elsewhere = (policy.distribution(np.float32([x]))[0] for x in (0.7, -0.7))
    assert ledge["mean"] == pytest.approx(0.5, abs=0.05)
    assert ledge["std"] < 0.1
    assert 0.45 < elsewhere["std"] < 0.75  # a uniform action's is 0.58


def test_the_adaptive_rate_recovers_from_one_that_is_far_too_low(script):
    assert score(train(script("adaptive_rate"), "adaptive_rate")) > 150
    assert score(train(a2c_vec, "adaptive_rate")) < 40


def test_a_critic_that_sees_the_luck_teaches_an_actor_that_does_not(script):
    def chance_of_following_the_cue(policy, luck):
        return np.mean([policy.distribution(np.float32([cue, luck]))[0]["probabilities"][cue] for cue in range(4)])

    module, name = script("privileged_critic"), "privileged_critic"
    seeing = train(module, name).policy
    blind = train(module, name, "--env-id examples.edits.envs:BlindWindfall-v0").policy
    assert chance_of_following_the_cue(seeing, 1) == chance_of_following_the_cue(seeing, -1) > 0.9
    assert seeing.value(np.float32([0, 1])) - seeing.value(np.float32([0, -1])) == pytest.approx(200, rel=0.1)
    assert chance_of_following_the_cue(blind, 0) < 0.7


def test_the_critic_steps_to_the_edge_of_its_trust_region(script):
    module, name = script("trust_region_critic"), "trust_region_critic"
    wide, narrow = train(module, name), train(module, name, "--value-kl 0.001 --log-every 1", updates=20)
    assert score(wide) > 250
    assert np.median(metric(wide, "losses/value_kl")) == pytest.approx(0.1, rel=0.3)
    assert np.median(metric(narrow, "losses/value_kl")) == pytest.approx(0.001, rel=0.3)


def test_a_metric_that_is_only_rounding_does_not_send_a_checked_distribution_to_eager():
    """PPO's first KL is that, and Categorical checks that the actions, which are floats, are whole."""
    script = timed.imported(timed.edited_source("Categorical.log_prob"))
    args = script.Args(algo="ppo", preset=False, total_timesteps=1, eval_episodes=0, quiet=True)
    assert script.train(args).summary["eager_functions"] == []


@pytest.mark.parametrize("name", timed.EDITS)
def test_the_edits_that_are_timed_still_apply(name):
    assert timed.edited_source(name) != timed.SCRIPT.read_text(encoding="utf-8")
