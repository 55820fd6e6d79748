"""The machine code against PyTorch, on shapes that leave every kind of remainder, and at float32's edges."""

from contextlib import contextmanager

import pytest
import torch
from compiling import Compiled, compiled
from hypothesis import given, settings
from hypothesis import strategies as st

from a2c_runtime.base import machine_code
from a2c_runtime.capture import cpu_runner
from a2c_runtime.capture.calls import objects


@contextmanager
def registers_of(lanes):
    with pytest.MonkeyPatch.context() as patch:
        for module in (machine_code, cpu_runner):
            patch.setattr(module, "lanes", lambda: lanes)
        yield


sizes = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 31, 48, 64, 65, 83, 128, 150])
quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("lanes", [8, 16])
@quick
@given(sizes, sizes, sizes, sizes)
def test_a_network_and_its_gradient(lanes, rows, inputs, hidden, outputs):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(inputs, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, outputs))

    def function(x, weights):
        y = network(x)
        return y.detach(), torch.autograd.grad((y * weights).sum(), list(network.parameters()))

    with registers_of(lanes):
        got, expected = compiled(function, torch.randn(rows, inputs), torch.randn(rows, outputs))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@quick
@given(sizes, st.integers(1, 5), sizes, st.integers(0, 2), st.sampled_from([torch.float32, torch.float64, torch.int64]))
def test_reductions_and_rearrangements(a, b, c, axis, dtype):
    def function(x):
        turned = x.permute(2, 0, 1)
        joined = torch.cat([x.flip(axis), 2 * x], axis)
        shifted = torch.nn.functional.pad(turned, (1, 0, -1, 2))
        others = [dim for dim in range(3) if dim != axis]
        reduced = x.sum(axis), x.amax(axis), turned.amin(others), turned.sum(), joined.argmax(axis)
        return reduced, joined.split(1 + joined.shape[axis] // 2, axis), shifted.flatten(), x[..., ::2] > 0, x[-1] - x

    torch.manual_seed(0)
    torch.testing.assert_close(*compiled(function, (9 * torch.randn(a, b, c)).round().to(dtype)), rtol=0, atol=0)


@quick
@given(sizes, st.integers(1, 5), sizes, st.integers(0, 2), st.sampled_from([torch.float32, torch.int64, torch.bool]))
def test_gathering(a, b, count, axis, dtype):
    def function(x, picks):
        return x.index_select(axis, picks), x.transpose(0, axis)[torch.stack([picks, -1 - picks])]

    torch.manual_seed(0)
    x = torch.randint(-1, 3, (a, b, 20)).to(dtype)
    torch.testing.assert_close(*compiled(function, x, torch.randint(x.shape[axis], (count,))), rtol=0, atol=0)


@quick
@given(st.integers(8, 40), st.integers(1, 4), st.integers(1, 3), st.integers(1, 13), st.integers(9, 14), st.booleans())
def test_convolutions(rows, kernel, stride, filters, width, narrow_registers):
    torch.manual_seed(0)
    first, second = torch.nn.Conv2d(3, filters, kernel, (stride, 1)), torch.nn.Conv2d(filters, 5, (2, 3), 2, bias=False)
    with registers_of(8 if narrow_registers else 16), torch.no_grad():
        got, expected = compiled(lambda x: second(first(x).relu()).flatten(1), torch.randn(rows, 3, 11, width))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@quick
@given(sizes.filter(lambda rows: rows >= 8), *[st.integers(1, 4)] * 3, st.integers(0, 2), st.sampled_from([3, 16, 70]))
def test_gradients_of_convolutions(rows, high, wide, stride, padding, filters):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 5, 3, 2), torch.nn.Conv2d(5, filters, (high, wide), (stride, 2), (padding, 1))
    network = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])

    def function(x):
        return torch.autograd.grad(network(x).sin().mean(), list(network.parameters()))

    with registers_of(8 if padding else 16):
        torch.testing.assert_close(*compiled(function, torch.randn(rows, 2, 13, 16)), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: (a.mul_(2).add_(b), b.add_(a)),
        lambda a, b: a.add_(a.flip(0)),
        lambda a, b: a.copy_(a + a.T),
        lambda a, b: a.copy_(a - a[0]),
        lambda a, b: a.copy_(a @ b),
        lambda a, b: a.copy_(torch.cat([b[:3], a[:-3]])),
        lambda a, b: (old := a.clone(), a.copy_(b + 1), b.copy_(old * a)),
        lambda a, b: (total := a + b, a.copy_(total), b.copy_(total)),
    ],
)
def test_a_tensor_is_not_overwritten_while_it_is_still_needed(change):
    a, b = (torch.randint(9, (40, 40)).float() for _ in range(2))

    def function():
        change(a, b)

    replay, expected = Compiled(function), (a.clone(), b.clone())
    change(*expected)
    assert replay.torch_calls == [] and replay() == []
    torch.testing.assert_close((a, b), expected, rtol=0, atol=0)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid])
def test_exponentials_are_as_exact_as_float32(function):
    x = torch.cat([torch.linspace(-87, 88, 20_001), torch.logspace(-30, 0, 5000), -torch.logspace(-30, 0, 5000)])
    (got,), _ = compiled(function, x)
    torch.testing.assert_close(got.double(), function(x.double()), rtol=1e-6, atol=0)


def test_erf():
    x = torch.linspace(-12, 12, 20_001)
    torch.testing.assert_close(compiled(torch.erf, x)[0][0].double(), x.double().erf(), rtol=0, atol=1e-6)


def test_infinities_and_nan_come_through():
    def function(x):
        curves = x.exp(), x.tanh(), x.erf()
        return curves, x.clamp(-1, 1), x.relu(), torch.minimum(x, x.flip(0)), x.amax(), x != x, -x, x.log()

    x = torch.tensor([-torch.inf, -1e9, -0.0, 1.0, torch.nan, 1e9, torch.inf, 0.5])
    torch.testing.assert_close(*compiled(function, x), equal_nan=True)


def test_casts():
    dtypes = torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
    for source in dtypes:
        x = torch.tensor([0, 0.7, 1, 2.5, 200, 255]).to(source if source != torch.int8 else torch.uint8).to(source)
        torch.testing.assert_close(*compiled(lambda x: [x.to(dtype, copy=True) for dtype in dtypes], x), rtol=0, atol=0)


def test_runs_that_differ_in_a_coefficient_share_machine_code(monkeypatch):
    compiled(lambda x: 0.3 * x.tanh(), torch.ones(5))
    monkeypatch.setattr(objects, "_object_file", None)
    torch.testing.assert_close(*compiled(lambda x: 0.7 * x.tanh(), torch.ones(5)))


@pytest.mark.parametrize("rows", [9, 80])
def test_threads_share_the_long_loops_of_a_batch_too_small_for_tiles(rows):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 24, 5, 2), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(24 * 11 * 11, 100)
    network, images = torch.nn.Sequential(*layers), torch.randn(rows, 3, 26, 26)
    weights, picks = list(network.parameters()), torch.arange(rows)

    def descend(images, picks):
        gradients = torch.autograd.grad(network(images[picks]).square().mean(), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data.sub_(gradient)

    def weights_after(step, picks):
        before = [weight.detach().clone() for weight in weights]
        step(images, picks)
        after = [weight.detach().clone() for weight in weights]
        torch._foreach_copy_([weight.data for weight in weights], before)
        return after

    alone, shared = (Compiled(descend, images, picks, threads=threads) for threads in (1, 3))
    assert sum(step.is_worth_threads and step.tile_size == 1 for step in shared.runner.plan.steps) >= 5
    torch.testing.assert_close(weights_after(alone, picks), weights_after(descend, picks), rtol=1e-4, atol=1e-5)
    for _ in range(6):  # helpers wake once calls have come in a row
        torch.testing.assert_close(weights_after(shared, picks), weights_after(alone, picks), rtol=0, atol=0)
    torch.testing.assert_close(weights_after(shared, picks + 1), [w.detach() for w in weights], rtol=0, atol=0)
