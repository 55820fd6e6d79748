"""The compiler's transcendental functions, against PyTorch in float64."""

import ctypes
import math
import sys
from functools import cache, partial

import pytest
import torch

from a2c_runtime.base import machine_code
from a2c_runtime.capture.calls import objects
from a2c_runtime.capture.compiler.code import Code, Vector
from a2c_runtime.capture.compiler.functions import FLOAT32_ONLY, FUNCTIONS


@cache
def kernel(name, arity, dtype, lanes):
    """An engine whose `run(count, result, *operands)` applies the function to `count` vectors."""
    code, like = Code(lanes), Vector("", lanes, dtype)
    start = code.emit(f"mul i64 %index, {lanes * getattr(torch, dtype).itemsize}")
    target, *sources = (code.emit(f"getelementptr i8, ptr %tensor{n}, i64 {start}") for n in range(1 + arity))
    operands = [like._replace(name=code.emit(f"load {like.type}, ptr {source}, align 1")) for source in sources]
    result = FUNCTIONS[name](code, *operands)
    lines = [
        *code.declarations,
        f"define void @run(i64 %count, {', '.join(f'ptr %tensor{n}' for n in range(1 + arity))}) {{",
        *["entry:", *code.entry, "br label %body"],
        *["body:", "%index = phi i64 [0, %entry], [%next, %latch]", *code.lines],
        *[f"store {result}, ptr {target}, align 1", "br label %latch"],
        *["latch:", "%next = add i64 %index, 1", "%again = icmp slt i64 %next, %count"],
        *["br i1 %again, label %body, label %end", "end:", "ret void", "}"],
    ]
    return machine_code.loaded(objects._object_file("\n".join(lines)))


def compiled(name, *tensors, lanes=16):
    size, dtype = len(tensors[0]), str(tensors[0].dtype).removeprefix("torch.")
    padded = [torch.cat([tensor, tensor.new_ones(-size % lanes)]) for tensor in tensors]
    result = torch.empty_like(padded[0])
    address = kernel(name, len(tensors), dtype, lanes).get_function_address("run")
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(tensors)))(address)
    run(len(result) // lanes, *(tensor.data_ptr() for tensor in [result, *padded]))
    return result[:size]


BINARY = {"atan2", "pow", "fmod"}
CASES = [(name, torch.float32) for name in FUNCTIONS]
CASES += [(name, torch.float64) for name in FUNCTIONS if name not in FLOAT32_ONLY]


def both_signs(*parts):
    values = torch.cat(parts)
    return torch.cat([values, -values])


def special_values(dtype):
    limits = torch.finfo(dtype)
    values = [0, limits.tiny * limits.eps, 1e-42, limits.tiny, 1e-8, 0.5, 1, 2, 3, 88.7, 100, limits.max, math.inf]
    return both_signs(torch.tensor([*values, math.nan], dtype=dtype))


@cache
def grid(dtype, points):
    dense = [torch.linspace(0, end, points, dtype=torch.float64) for end in (1, 10, 110, 7000)]
    spread = torch.logspace(-45, 38.5, points, dtype=torch.float64)
    gaps = torch.logspace(-8, 0, points // 10, dtype=torch.float64)
    return torch.cat([special_values(dtype), both_signs(*dense, spread, 1 - gaps, 1 + gaps).to(dtype)])


def inputs(name, dtype):
    if name in BINARY:
        return torch.cartesian_prod(grid(dtype, 30), grid(dtype, 30)).unbind(1)
    x = grid(dtype, 20_000)
    if name == "trigamma":  # at its negative poles, torch gives the rounding error of sin(pi x) instead of infinity
        x = x[(x >= 0) | (x.frac() != 0)]
    return (x,)


def exact(name, *tensors):
    function = partial(torch.polygamma, 1) if name == "trigamma" else getattr(torch, name)
    return function(*(tensor.double() for tensor in tensors))


def allowed_error(name, x, expected):
    limits, size = torch.finfo(x.dtype), expected.abs()
    if name in ("sin", "cos"):  # near their zeros
        size = size + 1e-6 * x.abs().clamp(max=1e4)
    if name == "digamma":  # near its zeros, where terms of the size of log |x| cancel
        size = size + 0.3 * (2 + x.abs()).log()
    if name == "lgamma" and x.dtype == torch.float64:  # two C libraries, near its zeros
        size = size + 0.1 + (sys.platform == "win32") * 1e11 * (x < 0)  # that one is rough near the poles
    # Like torch's, the sigmoid is 0 once exp(-x) overflows.
    underflow = limits.tiny if name == "sigmoid" else 2 * limits.tiny * limits.eps
    return (1e-6 if x.dtype == torch.float32 else 1e-14) * size + underflow


def assert_agrees(name, tensors, actual):
    expected = exact(name, *tensors)
    rounded = expected.to(actual.dtype)
    close = rounded.isfinite() & ((actual - expected).abs() <= allowed_error(name, tensors[0], expected))
    is_zero = (expected == 0) & (actual == 0)
    right = torch.where(is_zero, actual.signbit() == expected.signbit(), close)
    right |= (rounded.isinf() & (actual == rounded)) | (expected.isnan() & actual.isnan())
    if name == "fmod":  # torch's vector code gives NaN if the quotient overflows
        right |= (tensors[0] / tensors[1]).isinf() & (actual.abs() < tensors[1].abs())
    if name in ("sinh", "cosh"):  # torch's vector code overflows as soon as exp does
        right |= expected.isinf() & ((2 * actual) == expected)
    rows = torch.stack([*tensors, actual, rounded], 1)[~right]
    assert right.all(), f"operands, result and torch's result: {rows[:5].tolist()}"


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_agrees_with_torch(name, dtype):
    tensors = inputs(name, dtype)
    assert_agrees(name, tensors, compiled(name, *tensors))


@pytest.mark.parametrize("lanes", [1, 3, 8, 13])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in ("exp", "log", "cos", "atan2", "digamma", "pow")] + [("pow", torch.float64)],
    ids=str,
)
def test_result_depends_on_neither_width_nor_neighbours(name, dtype, lanes):
    tensors = inputs(name, dtype)
    picks = torch.randperm(len(tensors[0]), generator=torch.Generator().manual_seed(0))[:5000]
    actual = compiled(name, *(tensor[picks] for tensor in tensors), lanes=lanes)
    torch.testing.assert_close(actual, compiled(name, *tensors)[picks], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "low"), [("tanh", -1), ("erf", -1), ("sin", -1), ("cos", -1), ("sigmoid", 0)])
def test_stays_in_range(name, low):
    x = grid(torch.float32, 100_000)
    result = compiled(name, x[x.isfinite()])
    assert (result.min(), result.max()) == (low, 1)


@pytest.mark.parametrize(("name", "start"), [("tanh", 9.02), ("erf", 4)])
def test_saturates_at_exactly_one(name, start):
    x = grid(torch.float32, 20_000)
    x = x[x.abs() >= start]
    assert torch.equal(compiled(name, x), x.sign())


@pytest.mark.parametrize(("name", "value"), [("exp", 1), ("cos", 1), ("sigmoid", 0.5)])
def test_is_exact_at_zero(name, value):
    assert compiled(name, torch.tensor([0.0, -0.0])).tolist() == [value, value]


def test_trigamma_is_infinite_at_its_poles():
    assert compiled("trigamma", torch.tensor([0.0, -1, -2, -1e10])).isposinf().all()
