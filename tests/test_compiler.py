"""The machine code against PyTorch, on shapes that leave every kind of remainder, and at float32's edges."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from a2c_runtime.capture.compiler import machine_code
from a2c_runtime.capture.onnx_runner import OnnxGraph
from a2c_runtime.capture.recording import record
from a2c_runtime.trees import leaves


def compiled(function, *arguments):
    """Outputs lie between guard values, so that a store past their ends shows."""
    program, _, expected = record(function, arguments)
    graph = OnnxGraph(program)
    assert graph.is_compiled
    padded = [torch.ones(result.numel() + 128, dtype=result.dtype) for result in expected]
    outputs = [memory[64:-64].view(result.shape) for memory, result in zip(padded, expected, strict=True)]
    graph.bind([tensor.detach() for tensor in program.operands(leaves(arguments))], outputs, [])()
    assert all((memory[:64] == 1).all() and (memory[-64:] == 1).all() for memory in padded)
    return outputs, expected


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

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine_code, "lanes", lambda: lanes)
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


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid])
def test_exponentials_are_as_exact_as_float32(function):
    x = torch.cat([torch.linspace(-87, 88, 20_001), torch.logspace(-30, 0, 5000), -torch.logspace(-30, 0, 5000)])
    (got,), _ = compiled(function, x)
    torch.testing.assert_close(got.double(), function(x.double()), rtol=1e-6, atol=0)


def test_infinities_and_nan_come_through():
    def function(x):
        return x.exp(), x.tanh(), x.clamp(-1, 1), x.relu(), torch.minimum(x, x.flip(0)), x.amax(), x != x, -x, x.log()

    x = torch.tensor([-torch.inf, -1e9, -0.0, 1.0, torch.nan, 1e9, torch.inf, 0.5])
    torch.testing.assert_close(*compiled(function, x), equal_nan=True)


def test_casts():
    dtypes = torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
    for source in dtypes:
        x = torch.tensor([0, 0.7, 1, 2.5, 200, 255]).to(source)
        torch.testing.assert_close(*compiled(lambda x: [x.to(dtype, copy=True) for dtype in dtypes], x), rtol=0, atol=0)


def test_runs_that_differ_in_a_coefficient_share_machine_code(monkeypatch):
    compiled(lambda x: 0.3 * x.tanh(), torch.ones(5))
    monkeypatch.setattr(machine_code, "_object_file", None)
    torch.testing.assert_close(*compiled(lambda x: 0.7 * x.tanh(), torch.ones(5)))
