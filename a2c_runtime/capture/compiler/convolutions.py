"""2D convolutions and their gradients, as products over sliding windows."""

import math
from collections.abc import Sequence
from typing import Any

from a2c_runtime.capture.compiler.code import Unsupported
from a2c_runtime.capture.compiler.graph import Primitive
from a2c_runtime.capture.compiler.indexing import padded
from a2c_runtime.capture.compiler.loops import SHORTEST_BATCH
from a2c_runtime.capture.compiler.rules import Out, rule

Pair = tuple[int, ...]


def _strides_and_padding(x: Primitive, settings: Sequence[Any]) -> tuple[Pair, Pair]:
    stride, padding, dilation, transposed, _, groups = settings[:6]
    plain = x.ndim == 4 and x.is_float and groups == 1 and set(dilation) == {1} and not transposed
    if not plain or x.shape[0] < SHORTEST_BATCH:
        raise Unsupported("a grouped, dilated or transposed convolution, or one of few images")
    return tuple(stride * 2)[:2], tuple(padding * 2)[:2]


def _windows(x: Primitive, kernel: Pair, strides: Pair, padding: Pair) -> Primitive:
    """[images, channels, *kernel, *places]."""
    for axis, width in zip((2, 3), padding, strict=True):
        x = padded(x, axis, width, width)
    places = [(size - taps) // step + 1 for size, taps, step in zip(x.shape[2:], kernel, strides, strict=True)]
    return x.graph.add("windows", [x], (*x.shape[:2], *kernel, *places), x.dtype, (kernel, strides))


def _filtered(windows: Primitive, filters: Primitive, bias: Primitive | None = None) -> Primitive:
    """`filters` are [channels, *kernel, count]."""
    shape = (windows.shape[0], filters.shape[-1], *windows.shape[4:])
    biases = [] if bias is None else [bias.reshape((bias.size, 1, 1)).broadcast(shape)]
    return windows.graph.add("product", [windows, filters, *biases], shape, windows.dtype)


@rule("convolution")
def _convolution(out: Out, x: Primitive, weight: Primitive, bias: Primitive | None, *settings: Any) -> Primitive:
    return _filtered(_windows(x, weight.shape[2:], *_strides_and_padding(x, settings)), weight.moved(0, 3), bias)


@rule("convolution_backward")
def _convolution_backward(outs: Any, grad: Primitive, x: Primitive, weight: Primitive, _: Any, *settings: Any) -> list:
    strides, padding = _strides_and_padding(x, settings)
    windows = _windows(x, weight.shape[2:], strides, padding)
    by_weight = x.graph.add("correlation", [windows, grad], (*weight.shape[1:], weight.shape[0]), x.dtype)
    by_x = _spread_back(grad, weight, strides)
    for axis, width in zip((2, 3), padding, strict=True):
        by_x = padded(by_x, axis, -width, x.shape[axis] + width - by_x.shape[axis])
    return [by_x, by_weight.moved(3, 0), grad.reduce("add", (0, 2, 3)).reshape(weight.shape[:1])]


def _spread_back(grad: Primitive, weight: Primitive, strides: Pair) -> Primitive:
    """A pixel meets only every stride-th tap, so each of the stride's phases is a convolution with those taps."""
    (count, channels, *kernel), (down, across) = weight.shape, strides
    high, wide = taps = tuple(math.ceil(size / step) for size, step in zip(kernel, strides, strict=True))
    weight = padded(padded(weight, 2, 0, high * down - kernel[0]), 3, 0, wide * across - kernel[1])
    phases = weight.reshape((count, channels, high, down, wide, across)).permute((0, 2, 4, 1, 3, 5))
    filters = phases.slice(1, None, None, -1).slice(2, None, None, -1).reshape((count, *taps, channels * down * across))
    result = _filtered(_windows(grad, taps, (1, 1), (high - 1, wide - 1)), filters)
    images, _, height, width = result.shape
    interleaved = result.reshape((images, channels, down, across, height, width)).permute((0, 1, 4, 2, 5, 3))
    return interleaved.reshape((images, channels, height * down, width * across))
