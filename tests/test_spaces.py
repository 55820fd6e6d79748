from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tiny_envs import Cue, Doors
from training import metric, train

import a2c_vec
from a2c_runtime.agent.actions import Actions
from a2c_runtime.errors import UserError


def picture(shape, dtype=np.uint8, brightness=255, axis=1):
    def show(bit):
        image = np.zeros(shape, dtype)
        image.swapaxes(0, axis)[8 * bit : 8 * bit + 8] = brightness
        return image

    return spaces.Box(0, brightness, shape, dtype), show


def box(dtype, shape, low=0, step=1):
    return spaces.Box(low, low + step, shape, dtype), lambda bit: np.full(shape, low + step * bit, dtype)


OBSERVATIONS = {
    "float64 with a large offset": box(np.float64, (2, 3), low=5000, step=0.5),
    "scalar": box(np.float32, ()),
    "int": box(np.int16, (2,), low=-300),
    "bool": box(np.bool_, (3,)),
    "small grid": box(np.uint8, (7, 7, 3)),
    "Discrete from -3": (spaces.Discrete(2, start=-3), lambda bit: bit - 3),
    "MultiDiscrete": (spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [0, 5]]), lambda b: [[1, 2], [3, 5 + b]]),
    "MultiBinary": (spaces.MultiBinary([2, 2]), lambda bit: np.array([[0, 1], [bit, 0]], np.int8)),
    "nested": (
        spaces.Dict(b=spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), a=spaces.Box(0, 1, (2,))),
        lambda bit: {"a": np.zeros(2, np.float32), "b": (2, bit)},
    ),
    "empty parts": (
        spaces.Tuple([spaces.Box(0, 1, (0, 2)), spaces.Box(0, 1), spaces.Box(0, 1, (0,), int), spaces.Discrete(2)]),
        lambda bit: (np.zeros((0, 2)), [0.5], [], bit),
    ),
    "pixels, channels last": picture((16, 20, 3)),
    "pixels, channels first": picture((2, 36, 36)),
    "pixels, grey": picture((16, 16)),
    "pixels, stacked colour": picture((2, 16, 16, 3)),
    "pixels, float": picture((16, 16, 1), np.float32, 1),
    "pixels and a vector": (
        spaces.Dict(camera=picture((16, 16, 1))[0], speed=spaces.Box(0, 1)),
        lambda bit: {"camera": picture((16, 16, 1))[1](bit), "speed": np.ones(1, np.float32)},
    ),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations_are_learned_from(name):
    space, show = OBSERVATIONS[name]
    pixels, stored = "pixels" in name, []
    result = train(
        partial(Cue, space, show),
        lambda run: stored.append(run.rollout.obs.parts[0].dtype),
        num_steps=4,
        total_timesteps=400,
        learning_rate=1e-3 if pixels else 0.02,
        anneal_lr=False,
    )
    policy = a2c_vec.load(result.run_dir)
    assert [policy.act(show(bit)) for bit in (0, 1)] == [0, 1]
    assert policy.distribution(show(1))[0]["probabilities"][1] > 0.75
    assert result.summary["eager_functions"] == []
    assert len(policy.agent.network.cnns) == pixels and policy.observation_space == space
    assert stored[0] == torch.uint8 or not pixels or "float" in name


def near(first, second, width):
    return lambda bit, action: 1 - np.abs(np.asarray(action, float) - (second if bit else first)).mean() / width


ACTIONS = {
    "Discrete from 5": (spaces.Discrete(3, start=5), near(5, 7, 1)),
    "MultiDiscrete": (spaces.MultiDiscrete([[2, 2], [4, 3]], np.int32), near([[0, 1], [3, 0]], [[1, 1], [0, 2]], 1)),
    "MultiBinary": (spaces.MultiBinary(3), near([1, 0, 1], [0, 0, 1], 1)),
    "Box far from 0": (spaces.Box(1000, 3000, (2, 1)), near(1500, 2400, 2000)),
    "float64 Box with inexact bounds": (spaces.Box(0.1, 0.7, (1,), np.float64), near(0.1, 0.7, 0.6)),
    "float16 scalar Box": (spaces.Box(-1, 1, (), np.float16), near(-0.5, 0.5, 2)),
    "unbounded Box": (spaces.Box(np.float32([-np.inf, 0]), np.inf), near([-1, 1], [1, 0], 3)),
    "narrow integer Box": (spaces.Box(-1, 1, (2,), np.int8), near([-1, 0], [1, 1], 1)),
    "wide integer Box": (spaces.Box(0, 255, (1,), np.uint8), near(30, 255, 255)),
    "empty parts": (
        spaces.Tuple([spaces.Box(-1, 1, (0,)), spaces.Discrete(2), spaces.MultiDiscrete([])]),
        lambda bit, action: action[1] == bit,
    ),
    "mixed": (
        spaces.Dict(turn=spaces.Box(-1, 1), keys=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)])),
        lambda bit, a: (near(-1, 1, 2)(bit, a["turn"]) + (a["keys"][0] == bit) + (a["keys"][1][0] != bit)) / 3,
    ),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_actions_are_learned_and_always_lie_in_the_space(name):
    space, score = ACTIONS[name]
    result = train(
        partial(Cue, None, int, space, score),
        optimizer="rmsprop",
        learning_rate=0.004,
        num_steps=8,
        total_timesteps=6000,
        eval_episodes=8,
    )
    assert result.summary["eval_return_mean"] > 0.92 and result.summary["eager_functions"] == []
    policy = a2c_vec.load(result.run_dir)
    assert space.contains(policy.act(1)) and policy.action_space == space


def test_log_probabilities_entropy_and_samples_match_torch_distributions():
    torch.manual_seed(0)
    actions = Actions(spaces.Tuple([spaces.MultiDiscrete([3, 3, 2]), spaces.Box(-1, 1, (2,))]), log_std=-0.7)
    outputs = torch.randn(1, 10).expand(20_000, 10)
    mask = torch.tensor([True, False, True, True, True, True, True, True]).expand(20_000, 8)
    policy = actions(outputs, mask)
    sample = policy.sample()
    logits = outputs[0, :8].masked_fill(~mask[0], -torch.inf).split([3, 3, 2])
    choices = [torch.distributions.Categorical(logits=row) for row in logits]
    normal = torch.distributions.Normal(outputs[0, 8:], np.exp(-0.7))
    log_prob, entropy = policy.log_prob(sample), policy.entropy()
    expected = sum(c.log_prob(sample[:, n]) for n, c in enumerate(choices)) + normal.log_prob(sample[:, 3:]).sum(1)
    torch.testing.assert_close(log_prob, expected)
    torch.testing.assert_close(entropy[0], sum(c.entropy() for c in choices) + normal.entropy().sum())
    for n, choice in enumerate(choices):
        torch.testing.assert_close(sample[:, n].long().bincount() / 20_000, choice.probs, atol=0.015, rtol=0)
    torch.testing.assert_close(torch.std_mean(sample[:, 3:], 0), (normal.scale, normal.loc), atol=0.015, rtol=0)


def test_correlated_noise_stays_standard_normal_across_rollouts():
    rows = []

    def note_noise(run):
        policy = run.agent(a2c_vec.flat(run.rollout.obs))[0]
        rows.extend((run.rollout.action.flatten() - policy.mode.flatten()).view(3, 64).tolist())

    # The policy stands still with a deviation of 1, so an action is its mean plus the noise.
    settings = {"num_envs": 64, "num_steps": 3, "noise_correlation": 0.8, "total_timesteps": 20_000, "vector": "native"}
    result = train(callback=note_noise, env_id="Pendulum-v1", learning_rate=0, norm_obs=False, log_std=0, **settings)
    assert result.summary["eager_functions"] == []
    noise = np.array(rows)
    assert noise.std() == pytest.approx(1, abs=0.05)
    assert np.mean(noise[3::3] * noise[2:-1:3]) == pytest.approx(0.8, abs=0.06)
    assert np.mean(noise[2::3] * noise[:-2:3]) == pytest.approx(0.8**2, abs=0.06)


@pytest.mark.parametrize("options", [{}, {"where": "obs"}, {"final_mask": "absent"}, {"mask_at_reset": False}])
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_a_masked_action_is_never_taken(options, algo):
    result = train(partial(Doors, **options), algo=algo, update_epochs=2, num_minibatches=1, eval_episodes=16)
    assert result.summary["eval_return_mean"] > 2.5 and result.summary["eager_functions"] == []


def test_entropy_is_that_of_the_open_actions_among_thousands():
    result = train(partial(Doors, 5000), total_timesteps=1, ent_coef=0.01)
    assert metric(result, "losses/entropy") == pytest.approx([np.log(2)], abs=1e-3)
    mask = np.arange(5000) == 4321
    assert result.policy.act(0, mask) == result.policy.act(0, mask, greedy=False) == 4321
    with pytest.raises(UserError, match="allows no action"):
        result.policy.act(0, mask & False)


class Stuck(Doors):
    def step(self, action):
        return 1, 0.0, False, False, {"action_mask": np.zeros(self.count)}


def test_an_empty_mask_within_an_episode_is_an_error():
    with pytest.raises(UserError, match="masked every action"):
        train(Stuck)


def test_a_mask_of_the_wrong_size_is_an_error():
    def make():
        env = Doors()
        env.action_space = spaces.Discrete(7)
        return env

    with pytest.raises(UserError, match="mask has 6 entries"):
        train(make)


@pytest.mark.parametrize("part", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(10**9)])
def test_a_space_that_cannot_be_learned_from_is_refused_and_can_be_dropped(part):
    make = partial(Cue, spaces.Dict(bit=spaces.Discrete(2), note=part), lambda b: {"bit": b, "note": part.sample()})
    with pytest.raises(UserError, match=r"(\['note'\].* a (Text|Sequence)|limit is).*--obs-keys"):
        train(make)
    assert train(make, obs_keys=("bit",), total_timesteps=1).policy.observation_space.keys() == {"bit"}


def test_images_lower_the_default_learning_rate_but_not_a_chosen_one():
    def rate(space, show, **chosen):
        args = a2c_vec.Args(total_timesteps=1, num_envs=1, eval_episodes=0, runner="eager", quiet=True, **chosen)
        return metric(a2c_vec.train(args, partial(Cue, space, show)), "charts/learning_rate")[0]

    usual = a2c_vec.Args.learning_rate
    assert rate(*picture((16, 16))) < usual / 2
    assert rate(*picture((16, 16)), learning_rate=usual) == rate(*box(np.float32, (2,))) == pytest.approx(usual)


def test_a_bfloat16_gradient_learns_pixels():
    settings = {"num_steps": 4, "total_timesteps": 600, "learning_rate": 1e-3, "eval_episodes": 8}
    rough, exact = (train(partial(Cue, *picture((16, 16))), bf16=bf16, **settings) for bf16 in (True, False))
    assert rough.summary["eval_return_mean"] == 1
    assert metric(rough, "losses/grad_norm") != metric(exact, "losses/grad_norm")


def test_a_run_trained_with_masks_is_exported_with_a_mask_input():
    onnxruntime = pytest.importorskip("onnxruntime")
    from a2c_tools.export import export

    path = export(a2c_vec.load(train(Doors, total_timesteps=1).run_dir), "policy.onnx")
    assert [port.name for port in onnxruntime.InferenceSession(path).get_inputs()] == ["obs", "action_mask"]


def test_a_dict_whose_keys_changed_order_is_not_resumed():
    def make(keys):
        return Cue(None, int, spaces.Dict([(key, spaces.Discrete(2)) for key in keys]), lambda bit, action: 0)

    run_dir = train(partial(make, "ab"), total_timesteps=1).run_dir
    with pytest.raises(UserError, match="action_space"):
        train(partial(make, "ba"), resume=run_dir)
