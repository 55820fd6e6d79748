"""The loop over time that is recorded once, against a plain Python loop over the same sequences."""

import pytest
import torch
from torch import nn

from a2c_runtime.capture import Capturer
from a2c_runtime.capture.compiler.plan import Loops
from a2c_runtime.capture.recurrence import unroll

WIDTH = 24


class Lstm(nn.LSTMCell):
    def forward(self, x, memory):
        return torch.cat(super().forward(x, memory.chunk(2, 1)), 1)


class MinimalGatedUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.candidate = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, memory):
        gate = self.gate(torch.cat([x, memory], 1)).sigmoid()
        return memory.lerp(self.candidate(torch.cat([x, gate * memory], 1)).tanh(), gate)


class Around(nn.GRUCell):
    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__(WIDTH, WIDTH)
        self.before, self.after = before, after

    def forward(self, x, memory):
        return self.after(super().forward(self.before(x), memory))


WEIGHT = torch.zeros(())  # 0 while the function is recorded
TIED = {
    "gru": lambda: nn.GRUCell(WIDTH, WIDTH),
    "lstm": lambda: Lstm(WIDTH, WIDTH // 2),
    "minimal gated unit": MinimalGatedUnit,
    "layer norm": lambda: Around(after=nn.LayerNorm(WIDTH)),
    "dropout": lambda: Around(nn.Dropout(0.3), nn.Dropout(0.1)),
}
STEP_BY_STEP = {
    "batch norm": lambda: Around(nn.BatchNorm1d(WIDTH)),
    "a mean over the rows": lambda: Around(lambda x: x - WEIGHT * x.mean(0)),
    "the number of rows": lambda: Around(lambda x: x + WEIGHT * x / len(x)),
    "rows that swap": lambda: Around(after=lambda x: x + WEIGHT * x.flip(0)),
    "an operation in torch": lambda: Around(after=lambda x: x.sort(1).values),
}


def plain_loop(step, memory, inputs):
    outputs = []
    for start in range(0, len(inputs[0]), len(memory)):
        memory, output = step(memory, [x[start : start + len(memory)] for x in inputs])
        outputs.append(output)
    return torch.cat(outputs)


def gradients(make_cell, loop, capturer, steps, rows):
    torch.manual_seed(0)
    network = nn.ModuleList([nn.Linear(5, WIDTH), make_cell(), nn.Linear(WIDTH, 3)])
    learned_start, gain = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.ones(()))
    parameters = [learned_start, gain, *network.parameters()]

    def step(memory, inputs):
        memory = network[1](network[0](inputs[0]).tanh(), memory)
        return torch.where(inputs[1][:, None], 0, memory), network[2](memory)

    def function(obs, ends, memory):
        outputs = loop(step, memory + learned_start, (obs, ends))
        (gain * (outputs - outputs.mean(0)).sin().mean()).backward()
        found = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        return outputs.detach(), found

    captured = capturer(function)
    for weight in (0.0, 1.0):
        WEIGHT.fill_(weight)
        result = captured(torch.randn(steps * rows, 5), torch.rand(steps * rows) < 0.2, torch.randn(rows, WIDTH))
    return captured, (result, network.state_dict())


def assert_same_as_a_plain_loop(make_cell, steps, rows):
    captured, got = gradients(make_cell, unroll, Capturer("onnx", 2, pytest.fail), steps, rows)
    torch.testing.assert_close(
        got, gradients(make_cell, plain_loop, Capturer("eager"), steps, rows)[1], rtol=1e-3, atol=2e-5
    )
    assert captured.recordings == 1
    return captured.replays[0]


def is_tied(replay):
    return any(isinstance(step, Loops) and step.backwards for step in replay.runner.plan.steps)


@pytest.mark.parametrize(
    "name, steps, rows", [*((name, 7, 4) for name in TIED), ("gru", 1, 3), ("dropout", 9, 1), ("lstm", 20, 16)]
)
def test_values_and_gradients_across_episode_ends(name, steps, rows):
    replay = assert_same_as_a_plain_loop(TIED[name], steps, rows)
    assert is_tied(replay) and not replay.runner.torch_calls


@pytest.mark.parametrize("name", STEP_BY_STEP)
def test_a_step_whose_rows_are_not_independent_is_recorded_step_by_step(name):
    assert not is_tied(assert_same_as_a_plain_loop(STEP_BY_STEP[name], 4, 6))


def test_the_recording_does_not_grow_with_the_length():
    short, long = (assert_same_as_a_plain_loop(TIED["gru"], steps, 2) for steps in (20, 200))
    assert len(short.program.nodes) == len(long.program.nodes) and long.still_holds()
