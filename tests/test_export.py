import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from commands import launch, output_of
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import nn

import a2c_vec
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy
from a2c_runtime.run.ranks import Ranks
from a2c_runtime.spaces import parts_of
from a2c_tools.export import export, main

STAND_IN = str(Path(__file__).with_name("godot_stand_in.py"))
COUNT = 1000
FAMILIES = {
    "box to discrete": (Box(50, 90, (4,)), Discrete(3, start=-1)),
    "discrete to box": (Discrete(40, start=5), Box(np.float32([-2, 0]), np.float32([2, 10]))),
    "an empty part": (spaces.Dict(near=Box(0, 1, (0, 2)), own=Box(0, 1, (2,))), Discrete(3)),
    "image to multi-discrete": (Box(0, 255, (16, 20, 3), np.uint8), MultiDiscrete([3, 3, 5])),
    "nested to nested": (
        spaces.Dict(
            linear=Box(-np.inf, np.inf, (2, 3), np.float64),
            value=spaces.Tuple([MultiDiscrete([3, 4], start=[1, -2]), MultiBinary(3), Box(0, 9, (2,), np.int32)]),
        ),
        spaces.Dict(
            switches=MultiBinary((2, 2)),
            rest=spaces.Tuple([Box(-3, 3, (2,), np.int16), Box(0, 200, (), np.int64), Box(-1, 4, (2,), np.float64)]),
        ),
    ),
}
STICK, PEDAL = ({"size": size, "action_type": "continuous"} for size in (2, 1))
GEAR, HORN = ({"size": size, "action_type": "discrete"} for size in (4, 2))
SENSES = spaces.Dict(
    [("obs", Box(50, 90, (5,))), ("camera_2d", Box(0, 255, (16, 20, 3), np.uint8)), ("linear", Discrete(4))]
)
GODOT_GAMES = {
    "mixed": (SENSES, {"stick": STICK, "gear": GEAR, "pedal": PEDAL, "horn": HORN}),
    "continuous": (spaces.Dict(obs=SENSES["obs"]), {"stick": STICK, "pedal": PEDAL}),
    "discrete": (spaces.Dict(obs=SENSES["obs"]), {"horn": HORN, "gear": GEAR, "brake": GEAR}),
}


def samples(space):
    space.seed(0)
    return concatenate(space, [space.sample() for _ in range(COUNT)], create_empty_array(space, COUNT))


def make_policy(observation_space, action_space, network=a2c_vec.Network, algo="a2c"):
    """Untrained, but with fitted normalisers, and with outputs that vary with the input and pass their bounds."""
    torch.manual_seed(0)
    args = a2c_vec.Args(algo=algo, runner="eager", hidden_sizes=(16,), norm_obs=True, shared_backbone=False)
    policy = Policy(a2c_vec.Agent(observation_space, action_space, args, network), args)
    agent, obs = policy.agent, samples(observation_space)
    stored = a2c_vec.Stored(tuple(torch.as_tensor(part.pick(obs)) for part in agent.observations.parts))
    agent.observations.update(stored, torch.ones(COUNT, dtype=torch.bool), Ranks().add_up)
    agent.return_scale.scale.fill_(7.0)
    if network is a2c_vec.Network:
        outputs, last = agent.network(agent.observations(stored))[0], agent.network.actor[-1]
        last.weight /= outputs.std(0)[:, None]
        last.bias -= outputs.mean(0) / outputs.std(0)
    return policy


def named(prefix, space, batch):
    return {".".join(map(str, (prefix, *part.path))): part.pick(batch) for part in parts_of(space, "")}


def run(path, feed):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_export_gives_the_policys_actions_and_values(family):
    observation_space, action_space = FAMILIES[family]
    policy, obs = make_policy(observation_space, action_space), samples(observation_space)
    path = export(policy, "policy.onnx", value=True)
    expected = named("action", action_space, policy.act_batch(obs, {})) | {"value": policy.value_batch(obs)}
    for rows in (slice(None), slice(7, 8)):
        got = run(path, {name: batch[rows] for name, batch in named("obs", observation_space, obs).items()})
        assert list(got) == list(expected)
        for name, wanted in expected.items():
            assert len(np.unique(wanted)) > 1
            np.testing.assert_allclose(got[name], wanted[rows], atol=1e-4, strict=True)
    assert os.listdir() == ["policy.onnx"]


@pytest.mark.parametrize("observed", [False, True])
def test_masked_actions_are_never_chosen(observed):
    space = spaces.Dict(action_mask=MultiBinary(4), seen=Box(0, 1, (3,))) if observed else Box(0, 1, (3,))
    policy, obs = make_policy(space, Discrete(4)), samples(space)
    mask = obs["action_mask"] if observed else samples(MultiBinary(4)) > 0
    mask[~mask.any(1), 2] = 1
    feed = named("obs", space, obs) | ({} if observed else {"action_mask": mask})
    actions = run(export(policy, "policy.onnx", action_mask=not observed), feed)["action"]
    assert mask[np.arange(COUNT), actions].all()
    assert (actions == policy.act_batch(obs, {"action_mask": mask})).all()


@pytest.fixture(scope="module", params=GODOT_GAMES)
def godot_export(request, tmp_path_factory):
    observation_space, heads = GODOT_GAMES[request.param]
    action_space = spaces.Dict(
        [
            (name, Discrete(head["size"]) if head in (GEAR, HORN) else Box(-1, 1, (head["size"],)))
            for name, head in heads.items()
        ]
    )
    policy = make_policy(observation_space, action_space)
    return policy, heads, export(policy, tmp_path_factory.mktemp("godot") / "policy.onnx", "godot")


def check_as_the_plugin_reads_it(python, policy, heads, path):
    obs = samples(policy.observation_space)
    flat = [{key: batch[row].ravel().tolist() for key, batch in obs.items()} for row in range(COUNT)]
    Path("input.json").write_text(json.dumps([flat, heads]))
    played = json.loads(subprocess.check_output([python, STAND_IN, f"--model={path}", "--observations=input.json"]))
    for name, expected in policy.act_batch(obs, {}).items():
        assert len(np.unique(expected)) > 1
        np.testing.assert_allclose([action[name] for action in played], expected, atol=1e-4)


def test_godot_export_decodes_to_the_policys_actions(godot_export):
    check_as_the_plugin_reads_it(sys.executable, *godot_export)
    model = onnx.load(godot_export[2])
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version <= 8
    assert [(opset.domain, opset.version <= 19) for opset in model.opset_import] == [("", True)]
    assert b".py" not in godot_export[2].read_bytes()  # the file is shipped, so it must not name the author's


@pytest.mark.slow
def test_godot_export_in_the_plugins_onnx_runtime(godot_export):
    python = os.environ.get("A2C_VEC_ORT_115_PYTHON") or pytest.skip("see docs/export.md to set this up")
    version = subprocess.check_output([python, "-c", "import onnxruntime; print(onnxruntime.__version__)"], text=True)
    assert version.strip() == "1.15.1"
    check_as_the_plugin_reads_it(python, *godot_export)


class Tiny(nn.Module):
    def __init__(self, observations, actions, args):
        super().__init__()
        self.layer, self.calls = nn.Linear(observations.vector_size, actions.output_size + 1), []

    def forward(self, obs):
        outputs = self.changed(self.layer(obs.vector))
        return outputs[:, 1:], outputs[:, 0]


class Drifting(Tiny):
    def changed(self, outputs):
        self.calls.append(None)
        return outputs + 0.1 * len(self.calls)


class FixedBatch(Tiny):
    def changed(self, outputs):
        return outputs.reshape(len(outputs), -1)


@pytest.mark.parametrize(
    ("network", "message"), [(Drifting, "differs from the PyTorch"), (FixedBatch, r"x.shape\[0\]")]
)
def test_a_network_that_exports_wrongly_leaves_the_old_file(network, message):
    Path("policy.onnx").write_text("old")
    with pytest.raises(UserError, match=message):
        export(make_policy(Box(0, 1, (3,)), Box(-1, 1, (2,)), network), "policy.onnx")
    assert Path("policy.onnx").read_text() == "old"


@pytest.mark.parametrize(
    ("action_space", "options", "message"),
    [
        (Box(-2, 2, (1,)), {"format": "godot"}, "from -1 to 1"),
        (Discrete(3, start=1), {"format": "godot"}, "counted from 0"),
        (Discrete(3), {"format": "godot"}, "would be named 'output'"),
        (Discrete(3), {"format": "godot", "action_mask": True}, "only observations"),
        (Discrete(3), {"format": "unity"}, "one of onnx, godot"),
        (Box(-1, 1, (1,)), {"action_mask": True}, "cannot be masked"),
        (Discrete(3), {"value": True}, "without a critic"),
        (Discrete(3), {"output": "checkpoint.pt"}, "must end in .onnx"),
        (Discrete(3), {"output": "missing/policy.onnx"}, "create the folder"),
    ],
)
def test_refusals(action_space, options, message):
    policy = make_policy(spaces.Dict(output=Box(0, 1, (3,))), action_space, algo="reinforce")
    with pytest.raises(UserError, match=message):
        export(policy, **{"output": "policy.onnx"} | options)
    assert not os.listdir()


def test_the_command_exports_a_run(capsys):
    settings = {"runner": "eager", "vector": "sync", "eval_episodes": 0, "quiet": True, "run_dir": "run"}
    policy = a2c_vec.train(a2c_vec.Args(env_id="CartPole-v1", total_timesteps=2000, **settings)).policy
    main(["run"])
    obs = samples(Box(-0.2, 0.2, (4,)))
    got = run("run/policy.onnx", {"obs": obs})
    assert list(got) == ["action"] and (got["action"] == policy.act_batch(obs, {})).all()
    assert "obs: tensor(float) [batch, 4]" in capsys.readouterr().out


def test_training_needs_no_onnx_and_export_says_how_to_get_it():
    code = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxscript", "onnxruntime"]))
from commands import refusal, tool
from training import train
train(run_dir="run", total_timesteps=300, eval_episodes=1)
print(refusal(tool, "export", "run"))
"""
    assert 'onnx is not installed: run pip install "onnx>=' in output_of(launch("-c", code))
