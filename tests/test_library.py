"""A later run takes over an earlier one's recording only where it would have made the same one."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from training import train, weights

from a2c_runtime.capture import Capturer
from a2c_runtime.capture.library import keeping_recordings

SHARED = SimpleNamespace(gain=1.0, extra=None)
X = torch.arange(6.0).view(2, 3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.squash = nn.Linear(3, 3), nn.Linear(3, 3), nn.LeakyReLU()
        self.count, self.table, self.options = nn.Buffer(torch.zeros(())), np.ones(2), {"shifts": [0.0, 2.0]}


@torch.no_grad()
def forward(model, x):
    model.count.add_(1)
    y = model.squash(model.second(model.first(x))) * float(model.table.sum()) * SHARED.gain + model.count
    y = y + (SHARED.extra[0](x) if SHARED.extra else 0) + getattr(model, "bonus", 0) + (model.first is model.second)
    return y + model.options["shifts"][1] + (x[:1] * 0 + 1).copysign(model.options["shifts"][0])


def called(model, x=X):
    captured = Capturer("onnx")(forward, model)
    for _ in range(2):
        result = captured(x)
    assert captured.replays and model.count == 2
    model.count -= 1
    torch.testing.assert_close(result, forward(model, x))
    return captured


@pytest.fixture(autouse=True)
def library(monkeypatch):
    monkeypatch.setitem(globals(), "SHARED", SimpleNamespace(gain=1.0, extra=None))
    with keeping_recordings():
        yield


def test_like_objects_take_a_recording_over_and_are_then_watched():
    earlier, later = Model(), Model()
    called(earlier)
    captured = called(later)
    assert (captured.recordings, captured.taken_over, earlier.count) == (0, 1, 2)
    later.table[0] = 5
    result = captured(X)
    later.count -= 1
    torch.testing.assert_close(result, forward(later, X))


UNLIKE = {
    "a layer's setting": lambda model: setattr(model.squash, "negative_slope", 0.5),
    "another layer": lambda model: setattr(model, "squash", nn.Tanh()),
    "one layer twice": lambda model: setattr(model, "second", model.first),
    "a tied weight": lambda model: setattr(model.second, "weight", model.first.weight),
    "a view of a weight": lambda model: setattr(model.second.bias, "data", model.first.weight.data[0]),
    "an array's contents": lambda model: model.table.fill(3),
    "a nested number": lambda model: model.options["shifts"].__setitem__(1, 7.0),
    "the sign of a zero": lambda model: model.options["shifts"].__setitem__(0, -0.0),
    "an attribute that was absent": lambda model: setattr(model, "bonus", 4),
    "a hook": lambda model: model.first.register_forward_hook(lambda *args: args[-1] * 2),
    "a global": lambda model: setattr(SHARED, "gain", 3.0),
}


@pytest.mark.parametrize("change", UNLIKE.values(), ids=UNLIKE)
def test_unlike_objects_are_recorded_anew(change):
    called(Model())
    change(later := Model())
    assert called(later).taken_over == 0


def test_a_global_that_leads_to_the_earlier_objects_still_does():
    earlier = Model()
    SHARED.extra = (earlier.first,)
    called(earlier)
    assert called(Model()).taken_over == 0


def test_other_shapes_are_recorded_anew():
    called(Model())
    assert called(Model(), X[:1]).taken_over == 0


def test_a_run_that_takes_recordings_over_keeps_its_bits_and_its_own_settings():
    def run(**settings):
        recordings = {}
        note = lambda run: recordings.update({f.name: f.recordings for f in run.capture.functions})  # noqa: E731
        result = train(None, note, vector="native", total_timesteps=1000, eval_episodes=2, **settings)
        return result, {name for name, count in recordings.items() if count}

    run(seed=1)
    for settings, recorded in [({"seed": 2}, set()), ({"seed": 2, "vf_coef": 0.1}, {"learn"})]:
        ours, ours_recorded = run(**settings)
        with keeping_recordings():
            alone, alone_recorded = run(**settings)
        assert ours_recorded == recorded and len(alone_recorded) == 4
        assert ours.policy._greedy.taken_over == 1 and torch.equal(weights(ours), weights(alone))
        assert ours.summary["eval_return_mean"] == alone.summary["eval_return_mean"]
