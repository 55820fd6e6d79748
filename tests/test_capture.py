"""Each way in which a replay could silently differ from the Python that it stands for."""

import math
import os
import random
import subprocess
import sys
import time
import weakref
from math import cos
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from a2c_runtime.base.machine import cache_dir
from a2c_runtime.capture import Capturer, agreement, results
from a2c_runtime.capture.calls import cache, helpers
from a2c_runtime.capture.captured import StaleReplay
from a2c_runtime.capture.compiler.plan import Loops
from a2c_runtime.capture.cpu_runner import CpuRunner
from a2c_runtime.capture.effects import Effect

SCALE = 2.0


@pytest.fixture(params=["onnx", pytest.param("cuda-graph", marks=pytest.mark.gpu)])
def capture(request, gpu):
    said = []
    device = torch.device(gpu, 0) if request.param == "cuda-graph" else None
    capturer = Capturer(request.param, threads=2, say=said.append, device=device or torch.device("cpu"))
    capturer.said = said
    torch.set_default_device(device)
    yield capturer
    torch.set_default_device(None)
    capturer.close()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("A2C_VEC_CACHE", str(tmp_path / "cache"))


def is_compiled(captured, recordings=1):
    return captured.recordings <= recordings and captured.report().get("torch_operations") == []


def tiles(captured):
    return max(step.tiles for step in captured.replays[0].runner.plan.steps if isinstance(step, Loops))


cpu_only = pytest.mark.parametrize("capture", ["onnx"], indirect=True)


@cpu_only
@pytest.mark.parametrize("rows", [3, 2048])
def test_empty_tensors_are_taken_made_and_written(capture, rows):
    kept = torch.zeros(rows, 0)

    def function(x, nothing):
        kept.add_(nothing)
        return x[:, :0], x[:, :0].long(), nothing, torch.cat([nothing, x], 1) + nothing.sum(1, keepdim=True)

    captured = capture(function)
    for nothing in torch.zeros(rows, 0), torch.zeros(0, rows).T, torch.from_numpy(np.zeros((rows, 0), np.float32)):
        x = torch.randn(rows, 2)
        torch.testing.assert_close(captured(x, nothing), (kept, kept.long(), kept, x))
    assert captured.recordings == 1 and captured.report()["engine"] == "compiled"


def test_a_replay_runs_no_python(capture):
    def double(x):
        return 2 * x

    captured, x, entered = capture(double), torch.ones(3), []
    captured(x)
    x += 1
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code))
    result = captured(x)
    sys.setprofile(None)
    assert result.tolist() == [4, 4, 4] and entered and double.__code__ not in entered


def test_a_changed_constant_that_the_first_batch_hides_is_not_served_from_the_cache(capture):
    for clip in (0.2, 0.1):
        captured = capture(lambda ratio, clip=clip: ratio.clamp(1 - clip, 1 + clip))
        assert captured(torch.ones(1)).item() == 1
        assert captured(torch.full((1,), 2.0)).item() == pytest.approx(1 + clip)
    assert capture.said == []


@pytest.mark.parametrize("where", ["attribute", "dict", "closure", "global", "layer", "rebound tensor"])
def test_python_state_changed_between_calls_takes_effect_at_once(capture, where, monkeypatch):
    options, table, local, layer = SimpleNamespace(gain=1.0, bias=torch.zeros(1)), {"gain": 1.0}, 1.0, nn.LeakyReLU(1.0)

    def helper(x):
        return layer(x) * table["gain"] * SCALE

    captured = capture(lambda options, x: helper(x) * options.gain * local + options.bias, options)
    x = -torch.ones(1)
    assert captured(x).item() == -2
    match where:
        case "attribute":
            options.gain = 3.0
        case "dict":
            table["gain"] = 3.0
        case "closure":
            local = 3.0
        case "global":
            monkeypatch.setitem(globals(), "SCALE", 6.0)
        case "layer":
            layer.negative_slope = 3.0
        case "rebound tensor":
            options.bias = torch.full((1,), -4.0)
    assert captured(x).item() == -6 and capture.said == []


SCHEDULES = {
    "arithmetic": lambda x, c: x * c + (1 - c) / 2 - x / (c + 1) + c**2 + 2**-c + (c // 3) * (c % 3),
    "bounds": lambda x, c: x.clamp(1 - c, 1 + c) + x.clamp(0, c) + torch.where(x > c, x, c) + x.masked_fill(x < 0, c),
    "factors": lambda x, c: x.add(x, alpha=c) + x.addcmul(x, x, value=-c) + x.lerp(-x, c) + x.abs() ** c,
    "tensors": lambda x, c: torch.tensor(c) + torch.full_like(x, c) + Normal(x, c + 1).log_prob(2 * x),
    "functions": lambda x, c: x * math.exp(-c) + cos(math.pi * c) + np.sqrt(c) + np.float64(2) * c,
    "branches": lambda x, c: x * max(0.0, min(1.0, c / 9)) if c else -x,
    "types": lambda x, c: (x.long() * c, x.sum() * c, x.double() + c, x if isinstance(c, int | float) else -x),
}


@cpu_only
@pytest.mark.parametrize("step", [0.37, 1])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_number_that_changes_at_every_call_stays_compiled(capture, name, step):
    options, x, formula = SimpleNamespace(gain=0 * step), torch.tensor([-1.5, 0.5, 2.0]), SCHEDULES[name]
    as_state, as_argument = capture(lambda x: formula(x, options.gain)), capture(formula)
    for update in range(40):
        options.gain = gain = step * (update % 13)
        for got in (as_state(x), as_argument(x, gain)):
            torch.testing.assert_close(got, formula(x, gain))
    assert capture.said == [] and as_state.recordings <= 5 and as_argument.recordings <= 5


@cpu_only
def test_dropout_with_a_rate_that_changes(capture):
    def draws(runner):
        layer = nn.Dropout()
        function = runner(lambda x: layer(x))
        torch.manual_seed(0)
        return [(setattr(layer, "p", n % 10 / 10), function(torch.ones(50)))[1] for n in range(30)]

    torch.testing.assert_close(draws(capture), draws(Capturer("eager")))
    assert is_compiled(capture.functions[0], recordings=3)


def test_a_tensor_that_is_replaced_at_every_call_stays_captured(capture):
    state, x = SimpleNamespace(gain=torch.ones(2)), torch.ones(2)
    captured = capture(lambda x: x * state.gain)
    for update in range(30):
        state.gain = torch.full((2,), float(update))
        assert captured(x).tolist() == [update] * 2
    assert captured.recordings == 2


@cpu_only
def test_a_changing_number_that_python_needs_bare_is_followed_and_ends_up_eager(capture):
    options, x = SimpleNamespace(gain=0.0), torch.ones(1)
    captured = capture(lambda x: x * float(options.gain) ** 0.5)
    for update in range(20):
        options.gain = float(update**2)
        assert captured(x).item() == update
    assert (
        len(capture.said) == 1 and "gain` keeps changing" in capture.said[0] and "test_capture.py:" in capture.said[0]
    )


@cpu_only
def test_dividing_by_a_changing_number_raises_as_python_does(capture):
    captured = capture(lambda x, divisor: x * (1 / divisor))
    assert [captured(torch.ones(1), divisor).item() for divisor in (1.0, 2.0, 4.0)] == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        captured(torch.ones(1), 0.0)


def test_a_python_counter_counts_as_it_would_eagerly(capture):
    calls, seen = 0, []

    def counting(x):
        nonlocal calls
        calls += 1
        seen.append(calls)
        return x * (1 if calls < 3 else 5)

    captured = capture(counting)
    assert [captured(torch.ones(1)).item() for _ in range(4)] == [1, 1, 5, 5]
    assert seen == [1, 2, 3, 4] and "it changes `" in capture.said[0]


def test_an_environment_variable_is_watched(capture, monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    captured, x = capture(lambda x: x.clamp(max=float(os.getenv("GAIN")))), torch.full((1,), 9.0)
    assert captured(x).item() == 1
    monkeypatch.setenv("GAIN", "7")
    assert captured(x).item() == 7


def test_the_audit_finds_what_the_watch_missed_even_while_it_is_idle(capture):
    options, total = SimpleNamespace(limit=5.0), torch.zeros(1)
    captured = capture(lambda x: total.add_(x.clamp(max=options.limit)) * torch.rand(()))
    captured(torch.ones(1))
    captured.replays[0].changed = lambda: False
    state, capture.updates = torch.get_rng_state(), 10
    capture.audit(update=110, seconds=2)
    assert total.item() == 1 and torch.equal(torch.get_rng_state(), state)
    options.limit, capture.updates = 7.0, 25
    capture.audit(update=125, seconds=3.9)
    with pytest.raises(StaleReplay, match="<lambda> no longer does what was recorded, so updates 111 to 125"):
        capture.audit(update=125, seconds=4)


def test_buffers_and_weights_are_read_where_they_lie(capture):
    norm, x = nn.BatchNorm1d(2).eval().requires_grad_(False), torch.ones(3, 2)
    captured = capture(lambda x: norm(x))
    captured(x)
    norm.running_mean += 5
    norm.weight *= 2
    torch.testing.assert_close(captured(x), norm(x))
    assert capture.said == []


def test_changes_in_place_happen_once_a_call(capture):
    total, history = torch.zeros(2), torch.zeros(3)

    def accumulate(x):
        before = total.clone()
        total.add_(x)
        history[1:] = history[:-1].clone()
        history[0] = total.sum()
        return before

    captured = capture(accumulate)
    assert [captured(torch.ones(2)).tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    assert total.tolist() == [3, 3] and history.tolist() == [6, 4, 2] and capture.said == []


def test_batch_norm_keeps_its_statistics(capture):
    ours, theirs = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    captured = capture(lambda x: ours(x).detach())
    for x in torch.randn(3, 2000, 2):
        torch.testing.assert_close(captured(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert is_compiled(captured)


DRAWS = {
    "uniform": (torch.rand_like, 1 / 2, 1 / 12),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(2, 8), 5, 3),
    "normal": (lambda x: torch.randn(x.shape), 0, 1),
    "Normal": (lambda x: Normal(x, 2 * x).sample(), 1, 4),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), 1 / 4, 3 / 16),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 1 / 2, 1 / 4),
    "categorical": (lambda x: Categorical(x[..., None] * torch.tensor([1.0, 0, 3])).sample().float(), 3 / 2, 3 / 4),
    "dropout": (lambda x: nn.functional.dropout(x, 0.2), 1, 1 / 4),
}


@cpu_only
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_compiled_follow_their_distribution_and_match_eager(capture, name):
    def draws(function):
        torch.manual_seed(0)
        return torch.stack([function(torch.ones(700, 30)) for _ in range(4)]), torch.rand(1)

    draw, mean, variance = DRAWS[name]
    got = draws(captured := capture(draw))
    torch.testing.assert_close(got, draws(Capturer("eager")(draw)), rtol=1e-4, atol=1e-4)
    assert is_compiled(captured)
    standard = (got[0] - mean) / variance**0.5
    assert abs(standard.mean()) < 0.015 and abs(standard.var() - 1) < 0.04
    for axis in range(3):  # between calls, rows and columns
        assert abs((standard * standard.roll(1, axis)).mean()) < 0.015


@cpu_only
def test_draws_that_torch_makes_keep_their_turn(capture):
    def draws(runner):
        own, x = torch.Generator().manual_seed(1), torch.ones(5)

        def draw(x):
            torch.poisson(x)  # unused, but it moves the generator on
            return torch.rand_like(x) + torch.randperm(5) + torch.randn(5, generator=own) + torch.rand(5)

        torch.manual_seed(0)
        return [function(x) for function in [runner(draw)] * 4]

    torch.testing.assert_close(draws(capture), draws(Capturer("eager")))
    assert capture.report()["draw"]["torch_operations"] == ["poisson", "randn", "random_", "randperm"]


def test_a_checkpointed_dropout_gets_the_gradient_of_the_mask_that_it_drew():
    def function(x):
        x = x.detach().requires_grad_()
        y = torch.utils.checkpoint.checkpoint(nn.functional.dropout, x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    import torch.utils.checkpoint

    assert torch.equal(*Capturer("eager")(function)(torch.ones(100)))


GENERATOR = np.random.default_rng(0)


class Peeks(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0].tolist()[0] ** 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(x.sum()),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.cpu().numpy()[0]),
        lambda x: x * round(x.item()),
        lambda x: x[x > 0] * x[x > 0],
        lambda x: torch.autograd.grad(Peeks.apply(leaf := x.detach().requires_grad_()).sum(), leaf)[0],
    ],
)
def test_values_read_in_python_are_not_frozen(capture, function):
    captured = capture(function)
    assert [captured(torch.full((1,), value)).item() for value in (1.0, 2.0)] == [1, 4]
    assert len(capture.said) == 1 and "test_capture.py:" in capture.said[0]


@cpu_only
def test_item_and_a_branch_on_a_tensor_stay_compiled(capture):
    total = torch.zeros(1)

    def function(x):
        total.add_(torch.rand(1))
        return (x * 2 if x[0] > 1.5 else x) * x.sum().item(), x.long().item() + 1

    def history(function):
        torch.manual_seed(0)
        total.zero_()
        return [function(torch.full((1,), value)) for value in (1.0, 2.0) * 10], total.clone()

    got = history(captured := capture(function))
    assert got[0][-2:] == [(1, 2), (8, 3)] and is_compiled(captured, recordings=2)
    torch.testing.assert_close(got, history(Capturer("eager")(function)))


@cpu_only
def test_a_distribution_refuses_bad_arguments_as_it_does_eagerly(capture):
    total = torch.zeros(())
    captured = capture(lambda scale: total.add_(Normal(0 * scale, scale).entropy().sum()).clone())
    first = captured(torch.ones(3))
    with pytest.raises(ValueError, match="scale"):
        captured(-torch.ones(3))
    assert total == first and torch.distributions.Distribution._validate_args


@cpu_only
def test_an_effect_happens_once_a_call_whichever_branches_are_taken(capture):
    seen = []
    effect = Effect("note", lambda x: (seen.append(x.item()), [x + 1])[1])

    def function(x):
        (y,) = effect(x if x > 0 else -x)
        return y * 10 if y > 3 else y

    captured = capture(function)
    assert [captured(torch.tensor(x)).item() for x in (1.0, 1.0, 5.0, -1.0, 2.0, -7.0)] == [2, 2, 60, 2, 3, 80]
    assert seen == [1, 1, 5, 1, 2, 7] and capture.said == []


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random() < 0.1,
        lambda: np.random.rand() < 0.1,
        lambda: GENERATOR.random() < 0.05,
        time.perf_counter,
    ],
)
def test_python_random_numbers_are_not_frozen(capture, draw):
    random.seed(0)
    np.random.seed(0)
    captured = capture(lambda x: x * float(draw()))
    assert len({captured(torch.ones(1, dtype=torch.float64)).item() for _ in range(100)}) > 1


def test_backward_accumulates_as_it_would_eagerly(capture):
    weight = nn.Parameter(torch.ones(1))
    captured = capture(lambda x: (weight * x).sum().backward())
    for _ in range(3):
        captured(torch.ones(1))
    assert weight.grad.item() == 3 and capture.said == []


OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-5, centered=True, momentum=0.5),
    "Adam": lambda p: torch.optim.Adam(p, 0.01, eps=1e-5, amsgrad=True),
    "AdamW": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-5),
    "Adam, foreach": lambda p: torch.optim.Adam(p, 0.01, eps=1e-5, foreach=True),
}


@cpu_only
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_as_people_write_it_with_a_rate_that_changes(capture, name, split):
    def history(runner):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 1))
        optimizer, grads = OPTIMIZERS[name](network.parameters()), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def differentiate(x):
            optimizer.zero_grad()
            (network(x)[:, 0] - x.sum(1)).square().mean().backward()

        def step():
            norm = nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
            return norm

        parts = [runner(differentiate), runner(step)] if split else [runner(lambda x: (differentiate(x), step()))]
        for x in torch.randn(20, 100, 3):
            parts[0](x)
            parts[-1]() if split else None
            schedule.step()
            grads.append(network[0].weight.grad)  # and so holds each
        return network.state_dict(), grads

    torch.testing.assert_close(history(capture), history(lambda function: function), rtol=1e-3, atol=1e-5)
    assert all(is_compiled(function, recordings=4) for function in capture.functions)


HOLDERS = [lambda y: y, lambda y: y[1:], lambda y: y.detach(), lambda y: y.cpu().numpy(), lambda y: y.unsqueeze_(0)]


@pytest.mark.parametrize("by_words", [True, False])
@pytest.mark.parametrize("hold", HOLDERS)
def test_a_result_that_the_caller_holds_is_not_overwritten(capture, hold, by_words, monkeypatch):
    if not by_words:
        monkeypatch.setattr(results, "layout", lambda: None)
    captured = capture(lambda x: {"double": 2 * x})
    held = [hold(captured(torch.full((2,), float(n))).pop("double")) for n in range(9)]
    assert [float(y.flatten()[-1]) for y in held] == [2 * n for n in range(9)]
    del held
    addresses = {captured(torch.ones(2))["double"].data_ptr() for _ in range(9)}
    assert len(addresses) == 1 and captured(torch.ones(2))["double"].shape == (2,) and captured.recordings == 1


def test_a_dicts_keys_count_and_not_their_order(capture):
    captured, x, y = capture(lambda given: given["a"] - given["b"]), torch.ones(1), torch.zeros(1)
    assert [captured(given).item() for given in [{"a": x, "b": y}, {"b": x, "a": y}] * 2] == [1, -1, 1, -1]


def test_a_result_that_autograd_tracks_can_be_differentiated(capture):
    weight = nn.Parameter(torch.ones(1))
    captured = capture(lambda x: weight * x)
    for _ in range(3):
        captured(torch.ones(1)).backward()
    assert weight.grad.item() == 3 and "autograd still tracks" in capture.said[0]


@cpu_only
def test_an_argument_that_is_also_what_the_function_changes(capture):
    total = torch.ones(1)
    captured = capture(lambda x: total.add_(1) * x)
    assert [captured(x).item() for x in (torch.ones(1), torch.ones(1), total, total)] == [2, 3, 16, 25]


def test_one_captured_function_inside_another(capture):
    inner = capture(lambda x: x + 1)
    outer = capture(lambda x: 2 * inner(x))
    assert [outer(torch.full((1,), x)).item() for x in (1.0, 2.0, 3.0)] == [4, 6, 8]


def test_one_tensor_for_two_arguments_does_not_tie_them(capture):
    captured, x = capture(lambda a, b: a - 2 * b), torch.ones(2)
    assert captured(x, x).tolist() == [-1, -1]
    assert captured(x, torch.zeros(2)).tolist() == [1, 1] and capture.said == []


def test_inputs_that_are_not_contiguous(capture):
    base, weight = torch.arange(12.0).view(3, 4), torch.arange(6.0).view(2, 3).T
    captured, x = capture(lambda x: x @ weight), base.T[::2]
    for _ in range(2):
        assert torch.equal(captured(x), x @ weight)
        base += 1
        weight += 1
    assert capture.said == []


def test_a_result_fed_back_as_the_argument(capture):
    captured, x = capture(lambda x: x.flip(0) + x[0]), torch.tensor([1.0, 2.0])
    assert captured(captured(captured(x))).tolist() == [11, 10]


def test_changing_an_argument_reaches_the_caller(capture):
    captured, x = capture(lambda x: x.add_(1) * 2), torch.zeros(1)
    assert [captured(x).item() for _ in range(2)] == [2, 4] and x.item() == 2


def test_short_lived_arguments_are_let_go_and_never_confused(capture):
    captured = capture(lambda x: x + 1)
    for value in range(50):
        x = torch.full((2,), float(value))
        assert captured(x)[0] == value + 1
        reference = weakref.ref(x)
        del x
        assert reference() is None
    assert captured.recordings == 1


@cpu_only
def test_a_replay_that_disagrees_is_not_used(capture, monkeypatch, own_cache):
    from a2c_runtime.capture.compiler.rules import RULES

    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    captured = capture(lambda x: x.sin())
    assert [captured(torch.zeros(1)).item() for _ in range(2)] == [0, 0] and "disagrees" in capture.said[0]


@cpu_only
@pytest.mark.parametrize("share", [0.0, -1.0])
def test_a_replay_whose_small_step_is_missing_or_reversed_is_not_used(capture, monkeypatch, share):
    weights, run = torch.randn(10_000), CpuRunner.run

    def spoilt(self, *args):
        before = weights.clone()
        return run(self, *args), weights.copy_(before + share * (weights - before))

    monkeypatch.setattr(CpuRunner, "run", spoilt)
    capture(lambda gradient: weights.sub_(5e-4 * gradient.sign()).sum())(torch.randn(10_000))
    assert "disagrees" in capture.said[0]


def test_rounding_in_a_sum_that_cancels_is_no_disagreement():
    x = torch.randn(1000)
    x -= x.mean()
    one, other = x.sum(), x.flip(0).cumsum(0)[-1] + 1e-5
    assert agreement.agree([one], [other], [x], [], lambda: [x.sum()])
    assert not agreement.agree([one + 0.1], [other], [x], [], lambda: [x.sum() + 0.1])


@pytest.mark.parametrize("rows", [33, 700, 2048, 9001])
def test_tiles_give_the_whole_result_with_the_same_bits_on_any_thread_count(rows):
    def function(x):
        y = (x @ weight).tanh()
        return y, {"gram": x.T @ y, "sum": y.sum()}

    x, weight, got = torch.randn(rows, 16), torch.randn(16, 16), []
    for threads in (1, 3):
        capture = Capturer("onnx", threads, pytest.fail)
        captured = capture(function)
        got.append([captured(x), captured(x)][1])
        assert tiles(captured) > 1
        capture.close()
    torch.testing.assert_close(got[0], got[1], rtol=0, atol=0)
    torch.testing.assert_close(got[0], function(x), rtol=1e-4, atol=1e-3)


@cpu_only
@pytest.mark.parametrize(
    "term",
    [
        lambda y, layer: 512 * y.square().mean(),
        lambda y, layer: layer.weight.square().sum(),
        lambda y, layer: (y - y.mean(0)).square().sum() / len(y),
        lambda y, layer: (y * y.flip(0)).sum() + y.view(32, -1)[-1].sum(),
    ],
)
def test_a_term_across_the_batch_counts_once_though_its_weight_was_0_and_the_rest_is_tiled(capture, term):
    layer, weight = nn.Linear(16, 16), torch.zeros(())

    def gradient(x):
        y = layer(x).tanh()
        return torch.autograd.grad(y.sum() + weight * term(y, layer), layer.weight)

    captured, x = capture(gradient), torch.randn(2048, 16)
    captured(torch.zeros_like(x))
    weight += 1
    torch.testing.assert_close(captured(x), gradient(x), rtol=1e-4, atol=1e-2)
    assert is_compiled(captured) and tiles(captured) == 8


@cpu_only
def test_an_operation_that_the_compiler_lacks_costs_only_itself(capture):
    first, second = torch.randn(2, 16, 16)
    captured, x = capture(lambda x: ((x @ first).sort(1).values @ second).tanh()), torch.randn(600, 16)
    captured(torch.randn(600, 16))
    torch.testing.assert_close(captured(x), ((x @ first).sort(1).values @ second).tanh(), rtol=1e-4, atol=1e-4)
    assert captured.report() == {"engine": "compiled", "torch_operations": ["sort"]}
    assert [getattr(step, "tiles", "torch") for step in captured.replays[0].runner.plan.steps] == [3, "torch", 3]


@pytest.mark.parametrize("threads", [2, 5])
def test_no_tile_is_lost_or_repeated_as_helpers_wake_and_sleep(threads, monkeypatch):
    monkeypatch.setattr(helpers, "PATIENCE", 20)
    monkeypatch.setattr(helpers, "SOON", 1.0)
    capture = Capturer("onnx", threads)
    batches = [torch.zeros(rows, 64) for rows in (40, 9000, 700)]
    identity = torch.eye(64)
    total = capture(lambda x: (x @ identity).sum(0))
    for value in range(900):
        x = batches[value % 3].fill_(value % 7)
        assert total(x).tolist() == [len(x) * (value % 7)] * 64
    assert all(replay.runner.plan.steps[0].is_worth_threads for replay in total.replays)
    capture.close()


def test_a_long_lived_argument_keeps_nothing_of_the_calls_that_it_was_in(capture):
    captured, kept = capture(lambda a, b: a + b), torch.ones(2)
    for _ in range(50):
        captured(kept, torch.ones(2))
    assert weakref.getweakrefcount(kept) == 0


@cpu_only
def test_an_index_that_leaves_its_range_is_an_error(capture):
    captured, table, rows = capture(lambda table, rows: table[rows]), torch.arange(6.0).view(3, 2), torch.tensor([2, 0])
    captured(table, rows)
    for index in (3, -4, 2**40):
        rows[1] = index
        with pytest.raises(IndexError):
            captured(table, rows)
    rows[1] = -2
    assert captured(table, rows).tolist() == [[4, 5], [2, 3]] and capture.said == []


def triple(x):
    return 3 * x


@cpu_only
def test_a_warm_cache_is_used(capture, monkeypatch, own_cache):
    capture(triple)(torch.ones(1))
    monkeypatch.setattr("a2c_runtime.capture.compiler.kernels.make_plan", None)
    assert capture(triple)(torch.ones(1)).item() == 3 and capture.said == []


@cpu_only
@pytest.mark.parametrize("damage", ["truncated", "flipped", "swapped", "a folder", "no folder"])
def test_a_damaged_or_unwritable_cache_does_no_harm(capture, damage, monkeypatch, own_cache):
    capture(lambda x: 5 + x)(torch.zeros(1))
    others = set((cache_dir() / "graphs").iterdir())
    capture(triple)(torch.zeros(1))
    entries = set((cache_dir() / "graphs").iterdir()) - others
    assert entries
    for entry in entries:
        content = entry.read_bytes()
        match damage:
            case "truncated":
                entry.write_bytes(content[:40])
            case "flipped":
                entry.write_bytes(content.replace(np.float32(3).tobytes(), np.float32(4).tobytes()))
            case "swapped":
                entry.write_bytes(min(others).read_bytes())
            case "a folder":
                entry.unlink()
                entry.mkdir()
            case "no folder":
                monkeypatch.setenv("A2C_VEC_CACHE", str(entry))
    captured = capture(triple)
    assert [captured(torch.full((1,), value)).item() for value in (0.0, 1.0)] == [0, 3] and capture.said == []


@cpu_only
def test_the_cache_is_bounded(capture, monkeypatch, own_cache):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 4)
    for size in range(1, 10):
        capture(triple)(torch.ones(size))
    assert len(list((cache_dir() / "graphs").iterdir())) <= 4


def test_cold_runs_sharing_a_cache_and_a_warm_one_agree_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("A2C_VEC_CACHE", str(tmp_path / "cache"))
    script = Path(__file__).parents[1] / "a2c_vec.py"
    flags = ["--vector", "sync", "--total-timesteps", "6000", "--eval-episodes", "0", "--run-dir"]
    cold = [subprocess.Popen([sys.executable, script, *flags, name]) for name in "ab"]
    assert [process.wait() for process in cold] == [0, 0]
    command = [sys.executable, "-X", "importtime", script, *flags, "c"]
    imported = {
        line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "torch" in imported and not imported & {"torch._dynamo", "onnx", "wandb", "numba"}
    first, *others = (torch.load(f"{name}/checkpoint.pt")["agent"] for name in "abc")
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
