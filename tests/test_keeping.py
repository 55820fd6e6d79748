"""What a script hands to capture or to run.keep is saved and resumed, and nothing restarts in silence."""

from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from tiny_envs import Cue
from torch import nn
from training import PINNED, Plain, train

import a2c_runtime as rt
import a2c_vec
from a2c_runtime.errors import UserError


@contextmanager
def started(folder="run", **settings):
    """A run in `folder`, new or resumed."""
    args = a2c_vec.Args(**PINNED | {"run_dir": folder, "auto_resume": True} | settings)
    with rt.Run(args, Cue) as run:
        agent = a2c_vec.Agent(run.observation_space, run.action_space, run.args, a2c_vec.Network)
        run.start(agent, a2c_vec.Optimizer(agent))
        yield run


def updates(run, count):
    for _ in range(count):
        assert run.going()
        yield
        run.end_update(None)


def fit(model, optimizer):
    model(torch.ones(1, 2)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("schedule", ["ExponentialLR", "MultiStepLR"])
def test_a_module_with_its_optimizer_and_scheduler_goes_on_as_if_unbroken(schedule):
    def fitted(folder, count):
        with started(folder) as run:
            torch.manual_seed(run.update)
            model = nn.Linear(2, 2)
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            options = {"milestones": [2, 4, 4]} if schedule == "MultiStepLR" else {}
            scheduler = getattr(torch.optim.lr_scheduler, schedule)(optimizer, gamma=0.5, **options)
            captured = run.capture(fit, model, optimizer)
            run.keep(scheduler=scheduler)
            for _ in updates(run, count):
                captured()
                scheduler.step()
        return model.weight, optimizer.param_groups[0]["lr"], scheduler.last_epoch

    fitted("broken", 3)
    resumed, whole = fitted("broken", 3), fitted("whole", 6)
    assert resumed[1:] == whole[1:] == (0.1 * 0.5 ** (6 if schedule == "ExponentialLR" else 3), 6)
    torch.testing.assert_close(resumed[0], whole[0])


def test_tensors_numbers_and_what_holds_them_are_resumed():
    def count_up(total, table, space):
        total += 1
        table["sum"] += 2
        space.level += 3

    for _ in range(2):
        with started() as run:
            total, table = torch.zeros(()), {"sum": torch.zeros(2), "seen": []}
            space = SimpleNamespace(level=torch.zeros(()), rate=1.0, array=np.zeros(2))
            captured = run.capture(count_up, total, table, space)
            number, dice = run.keep(number=0, dice=torch.Generator().manual_seed(0))
            for _ in updates(run, 2):
                captured()
                table["seen"].append((run.update, [0.5]))
                space.rate /= 2
                space.array += 1
                number, draw = run.keep(number=number + 5), torch.rand((), generator=dice)
    assert (total, table["sum"].tolist(), number) == (4, [8, 8], 20)
    assert table["seen"] == [(update, [0.5]) for update in range(4)]
    assert (space.level, space.rate, space.array.tolist()) == (12, 1 / 16, [4, 4])
    assert draw == torch.rand(4, generator=torch.Generator().manual_seed(0))[-1]


def test_a_script_may_keep_things_under_any_name():
    for _ in range(2):
        with started() as run:
            agent, optimizer = run.keep(agent=torch.zeros(()), optimizer=torch.zeros(()))
            for _ in updates(run, 1):
                agent += 1
                optimizer += 2
    assert (agent, optimizer) == (2, 4)


@pytest.mark.parametrize(
    "make", [torch.zeros, np.zeros, lambda n: nn.Linear(n, 1), lambda n: {"w": nn.Parameter(torch.zeros(n))}]
)
def test_a_thing_of_another_shape_is_refused(make):
    with started() as run:
        run.keep(thing=make(2))
        list(updates(run, 1))
    with pytest.raises(UserError, match="checkpoint's thing does not fit"), started() as run:
        run.keep(thing=make(3))


def test_what_is_new_is_announced_and_what_cannot_be_saved_is_refused(capsys):
    with started() as run:
        list(updates(run, 1))
    with started(quiet=False) as run:
        assert run.keep(late=3) == 3
    assert "the checkpoint has no late" in capsys.readouterr().out
    with pytest.raises(UserError, match="cannot keep hook, which holds a function"), started() as run:
        run.keep(hook=lambda: None)


class Counting(Plain):
    """It counts its training calls in a plain tensor and in a buffer that is not persistent."""

    def __init__(self, *spaces_and_args):
        super().__init__(*spaces_and_args)
        self.calls, self.gain = torch.zeros(()), 1.0
        self.register_buffer("twice", torch.zeros(()), persistent=False)

    def edit(self, features):
        if self.training:
            self.calls += 1
            self.twice += 2
        return features * self.gain + 0.01 * (self.calls + self.twice)


def test_a_networks_plain_attributes_are_resumed_and_loaded():
    def halve_the_gain(run):
        run.agent.network.gain /= 2
        return run.update % 3 == 0

    train(Cue, halve_the_gain, Counting, run_dir="run")
    result = train(Cue, halve_the_gain, Counting, resume="run")
    assert result.summary["eager_functions"] == []
    loaded = a2c_vec.load("run", Counting)
    for network in result.policy.agent.network, loaded.agent.network:
        assert (network.calls, network.twice, network.gain) == (6, 12, 1 / 64)
    assert loaded.value(1) == result.policy.value(1)


def test_a_captured_write_to_a_tensor_that_is_not_kept_is_an_error_at_the_first_update():
    calls = torch.zeros(())

    class Leaky(Plain):
        def edit(self, features):
            calls.add_(self.training)
            return features

    with pytest.raises(UserError, match=r"not saved with the run \(.*test_keeping.py:\d+.*run.keep") as caught:
        train(Cue, None, Leaky)
    assert calls == 1 and "\n" not in str(caught.value)


class Shifted(Plain):
    """Its statistics are NumPy's, and it holds on to an activation and to a computed weight."""

    def __init__(self, *spaces_and_args):
        super().__init__(*spaces_and_args)
        self.shift, self.moments, self.gains = np.zeros(1), RunningMeanStd(), {"all": 1.0}
        nn.utils.spectral_norm(self.actor)

    def edit(self, features):
        self.features, self.spread = features, torch.distributions.Normal(features, 1)
        return features * self.gains["all"] + float(self.shift[0] + self.moments.mean)


def test_a_networks_arrays_and_objects_are_resumed_evaluated_and_loaded():
    def move(run):
        run.agent.network.shift += 1
        run.agent.network.moments.update(np.full(1000, run.update))
        run.agent.network.gains["all"] /= 2
        return run.update % 2 == 0

    train(Cue, move, Shifted, run_dir="run", eval_episodes=1, eval_every=1)
    result = train(Cue, move, Shifted, resume="run", eval_episodes=1, eval_every=1)
    for policy in result.policy, a2c_vec.load("run", Shifted):
        network = policy.agent.network
        assert (*network.shift, network.moments.mean, network.gains["all"]) == pytest.approx((4, 2.5, 1 / 16))
        assert policy.value(1) == result.policy.value(1)


@dataclass
class Visit:
    counts: np.ndarray


def test_what_a_container_gains_comes_back_as_what_it_was():
    for _ in range(2):
        with started() as run:
            recent, dice = run.keep(recent=deque(maxlen=3), dice=np.random.default_rng(0))
            for _ in updates(run, 2):
                recent.append((rt.Stored((torch.ones(1),)), Visit(np.array([run.update])), dice.random()))
    assert [visit.counts.item() for _, visit, _ in recent] == [1, 2, 3] and type(recent[0][1].counts) is np.ndarray
    assert recent[0][0].parts[0] == 1 and recent[-1][2] == np.random.default_rng(0).random(4)[-1]


def test_a_module_that_a_container_gained_is_refused_by_name():
    with started() as run:
        run.keep(league=[]).append(nn.Linear(1, 1))
        list(updates(run, 1))
    with pytest.raises(UserError, match="league .*a Linear"), started() as run:
        run.keep(league=[])


def test_an_optimizer_keeps_the_parameters_that_it_trains():
    for _ in range(2):
        with started() as run:
            temperature = torch.zeros((), requires_grad=True)
            optimizer = run.keep(optimizer=torch.optim.SGD([temperature], 1.0))
            step = run.capture(lambda x=temperature, sgd=optimizer: (x.backward(), sgd.step(), sgd.zero_grad())[0])
            for _ in updates(run, 2):
                step()
    assert temperature == -4
