import copy
import dataclasses
import json
import pickle
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from commands import read, refusal, trainer
from training import train, weights

from a2c_runtime.errors import UserError
from a2c_runtime.settings import resolving as resolve_module
from a2c_runtime.settings.flags import parse
from a2c_vec import Args, load

PRESET = {"num_envs": 3, "gamma": 0.123, "norm_obs": not Args.norm_obs, "hidden_sizes": [7]}
DEFAULTS = {name: getattr(Args, name) for name in PRESET}


@pytest.fixture(autouse=True)
def _known_presets(monkeypatch):
    monkeypatch.setattr(resolve_module, "_presets", lambda: {"a2c": {"CartPole-v1": PRESET}})


def resolved(args):
    return resolve_module.resolve(args).args


def assigned(**settings):
    args = Args()
    for name, value in settings.items():
        setattr(args, name, value)
    return args


WAYS = {
    "field": Args,
    "flag": lambda **settings: parse(Args, [f"--{name}={value}" for name, value in settings.items()]),
    "assignment": assigned,
    "replace": lambda **settings: dataclasses.replace(Args(seed=5), **settings),
    "replace of another field": lambda **settings: dataclasses.replace(Args(**settings), seed=5),
    "pickle": lambda **settings: pickle.loads(pickle.dumps(Args(**settings))),
    "copy": lambda **settings: copy.deepcopy(Args(**settings)),
    "asdict": lambda **settings: Args(**dataclasses.asdict(Args(**settings))),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_chosen_setting_overrides_the_preset_even_at_its_default_value(way):
    for name, default in DEFAULTS.items():
        args = resolved(WAYS[way](**{name: default}))
        assert {key: getattr(args, key) for key in PRESET} == PRESET | {"hidden_sizes": (7,), name: default}


@pytest.mark.parametrize("settings", [{"preset": False}, {"env_id": "Acrobot-v1"}, {"algo": "ppo"}])
def test_a_preset_is_for_one_algorithm_and_env_and_can_be_turned_off(settings):
    assert resolved(Args(**settings)).gamma != PRESET["gamma"]


def test_the_preset_is_printed_and_recorded_without_what_was_overridden(capsys):
    trainer("--total-timesteps", "1", "--vector", "sync", "--runner", "eager", "--gamma", "0.5", "--run-dir", "run")
    assert f"preset: num_envs=3, norm_obs={PRESET['norm_obs']}, hidden_sizes=(7,)\n" in capsys.readouterr().out
    assert read("run", "config.json").items() >= (PRESET | {"gamma": 0.5}).items()


def test_changes_in_place_and_through_a_dict_count_and_the_callers_args_are_left_alone():
    args = Args(**dataclasses.asdict(Args()) | {"gamma": 0.5})
    args.env_kwargs["sutton_barto_reward"] = True
    before = copy.deepcopy(vars(args))
    assert (resolved(args).gamma, resolved(args).env_kwargs) == (0.5, {"sutton_barto_reward": True})
    assert vars(args) == before


def test_mistakes_in_python_are_refused_too():
    with pytest.raises(UserError, match="--gamma must be between 0 and 1"):
        resolved(Args(gamma=2))
    with pytest.raises(UserError, match="--n-step must be at most"):
        resolved(Args(n_step=10**9))
    assert resolve_module.stored_args(Args, {"settings": {"n_step": 10**9}}).n_step == 10**9
    with pytest.raises(UserError, match="did you mean learning_rate"):
        resolved(assigned(learningrate=1))


def test_a_config_repeats_a_run_and_a_flag_changes_one_thing():
    first = train(total_timesteps=500, seed=7, gamma=0.9, env_kwargs={"sutton_barto_reward": True})
    trainer("--config", first.run_dir / "config.json", "--run-dir", "again")
    trainer("--config", first.run_dir, "--run-dir", "ablation", "--ent-coef", "0.25")
    original, ablation = read(first.run_dir, "config.json"), read("ablation", "config.json")
    changed = {name for name in original if original[name] != ablation[name]}
    assert changed - {"provenance"} == {"ent_coef", "run_dir", "config"}
    assert torch.equal(torch.nn.utils.parameters_to_vector(load("again").agent.parameters()), weights(first))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_written_by_hand_is_read_as_flags_are(encoding):
    settings = {"learning-rate": "3e-4", "cuda": "false", "num_envs": 4.0, "hidden_sizes": ["5"], "exp_name": "é"}
    Path("mine.json").write_text(json.dumps(settings, ensure_ascii=False), encoding=encoding)
    args = resolved(Args(config="mine.json"))
    assert (args.learning_rate, args.cuda, args.num_envs, args.hidden_sizes) == (3e-4, False, 4, (5,))
    assert (args.exp_name, args.gamma) == ("é", PRESET["gamma"])


@pytest.mark.parametrize(
    "text, words",
    [
        ('{"gama": 0.9}', "did you mean gamma?"),
        ('{"gamma": 0.9, "gamma": 0.8}', "sets gamma twice"),
        ('{"num-envs": 1, "num_envs": 2}', "sets num_envs twice"),
        ('{"gamma": 9}', "in mine.json, --gamma must be between"),
        ('{"gamma": 0.9,}', "not valid JSON"),
        ("[1]", "one JSON object"),
    ],
)
def test_a_bad_config_is_refused(text, words):
    Path("mine.json").write_text(text)
    assert words in refusal(trainer, "--config", "mine.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_yaml(encoding):
    lines = ["# mine", "learning-rate: 1e-4", "total_timesteps: 1e6", "cuda: no", "seed: 010", "exp_name: 2024-01-02"]
    lines += ["hidden_sizes: [8, 1e1]", "target_kl: null", "env_kwargs:", "  wind: 1e-3", "  tag: '1e-3'"]
    Path("mine.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    args = resolved(Args(config="mine.yaml"))
    assert (args.learning_rate, args.total_timesteps, args.cuda, args.seed) == (1e-4, 10**6, False, 10)
    assert (args.exp_name, args.hidden_sizes, args.env_kwargs) == ("2024-01-02", (8, 10), {"wind": 1e-3, "tag": "1e-3"})


@pytest.mark.parametrize(
    "text, words",
    [
        ("n_steps: 5", "here it is num_steps"),
        ("gamma: 1\ngamma: 0", "sets gamma twice"),
        ("gamma: 0,9", "in mine.yml, --gamma must be a number"),
        ("gamma: [1", "not valid YAML"),
        ("gamma=0.9", "one `name: value` a line"),
    ],
)
def test_a_bad_yaml_config_is_refused(text, words):
    Path("mine.yml").write_text(text)
    assert words in refusal(trainer, "--config", "mine.yml")


@dataclasses.dataclass(kw_only=True)
class Edited(Args):
    learning_rate: float = 0.25
    algo_defaults: ClassVar = {"ppo": {"learning_rate": 0.5, "clip_coef": 0.3}}
    image_defaults: ClassVar = {"learning_rate": 0.125}
    only_with: ClassVar = Args.only_with | {
        "clip_coef": {"algo": "ppo"},
        "n_step": {"advantage": "n-step", "value_target": "n-step"},
        "log_std": {"continuous_actions": True},
    }


def notes_of(has_images=False, facts=(), **settings):
    found = resolve_module.resolve(Edited(preset=False, **settings))
    return "\n".join(resolve_module.notes(found.args, found, has_images, **dict(facts)))


def test_a_default_that_is_replaced_is_printed():
    assert notes_of() == ""
    assert "algo_defaults['ppo'] replaces defaults: learning_rate=0.5 (not 0.25)" in notes_of(algo="ppo")
    with_images = notes_of(has_images=True, algo="ppo")
    assert "learning_rate=0.125 (not 0.25)" in with_images and "learning_rate=0.5" not in with_images
    assert "learning_rate" not in notes_of(has_images=True, algo="ppo", learning_rate=0.1)


def test_a_subclasses_own_default_beats_the_algorithms():
    @dataclasses.dataclass(kw_only=True)
    class Mine(Edited):
        learning_rate: float = 0.75

    found = resolve_module.resolve(Mine(algo="ppo"))
    assert (found.args.learning_rate, found.args.clip_coef, found.for_images) == (0.75, 0.3, {})


@pytest.mark.parametrize(
    "settings, cure, line",
    [
        ({"clip_coef": Args.clip_coef}, {"algo": "ppo"}, "--clip-coef has no effect without --algo ppo"),
        ({"n_step": 3}, {"value_target": "n-step"}, "without --advantage n-step or --value-target n-step"),
        ({"vf_coef": 2, "algo": "reinforce"}, {"algo": "ppo"}, "--vf-coef has no effect without --algo a2c or"),
        ({"num_steps": 5, "advantage": "monte-carlo"}, {"advantage": "td"}, "--num-steps has no effect where"),
        ({"num_steps": 5, "value_target": "monte-carlo"}, {"value_target": "td"}, "--num-steps has no effect where"),
        ({"bf16": True}, {"has_images": True}, "--bf16 has no effect without a CNN"),
        ({"wandb_entity": "us"}, {"track": True}, "--wandb-entity has no effect without --track"),
        ({"eval_every": 5, "eval_episodes": 0}, {"eval_episodes": 1}, "--eval-every has no effect"),
        ({"log_std": 1, "facts": {"continuous_actions": False}}, {"facts": {}}, "without continuous actions"),
    ],
)
def test_a_setting_without_effect_gets_a_line(settings, cure, line):
    assert line in notes_of(**settings)
    assert "no effect" not in notes_of(**settings | cure)


def test_the_defaults_in_a_whole_config_get_no_line():
    Path("whole.json").write_text(json.dumps(Edited(n_step=3).settings()))
    assert [line.split()[0] for line in notes_of(config="whole.json").splitlines()] == ["--n-step"]


def test_a_repeated_command_resumes_a_run_that_changed_a_setting_itself(monkeypatch):
    first = resolve_module.resolve(Edited(ent_coef=0.01, clip_coef=Args.clip_coef))
    first.args.ent_coef = 0.0
    checkpoint = {"settings": first.args.settings(), "first_settings": first.first_settings}
    monkeypatch.setattr(resolve_module, "read_checkpoint", lambda folder: checkpoint)
    again = resolve_module.resolve(Edited(ent_coef=0.01, clip_coef=Args.clip_coef, resume="."))
    assert (again.args.ent_coef, again.first_settings["ent_coef"]) == (0.0, 0.01)
    assert resolve_module.notes(again.args, again, has_images=False) == []
    with pytest.raises(UserError, match="--ent-coef is 0.5"):
        resolved(Edited(ent_coef=0.5, resume="."))
