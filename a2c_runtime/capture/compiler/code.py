"""Write LLVM IR: vector values, loops, and loads and stores through strided views."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Index = str | int  # a register or a constant
TYPES = {"float32": "float", "float64": "double", "int64": "i64", "int32": "i32", "bool": "i1"}
TYPES |= {"int8": "i8", "uint8": "i8"}


class Unsupported(Exception):
    """The graph is left to ONNX Runtime."""


class Vector(NamedTuple):
    name: str
    lanes: int
    dtype: str

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {TYPES[self.dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: str
    size: int
    lines: list[int] = field(default_factory=list)  # the statements that use it
    follows: list["Buffer"] = field(default_factory=list)  # its elements were made from the same ones of these
    lies_in: "Buffer | None" = None  # an output that serves as this scratch
    product: Any = None  # the loops.Product that will fill it, if that is still to be written

    def __post_init__(self) -> None:
        # Never read: one byte an element, so that NumPy works out the offsets and strides of views.
        self.elements = np.empty(self.size, np.int8)


class View(NamedTuple):
    buffer: Buffer
    layout: np.ndarray  # a view of buffer.elements

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def is_whole(self) -> bool:
        """Whether it is the buffer's elements, in order."""
        return self.layout.size == self.buffer.size and self.layout.flags.c_contiguous


class Code:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes  # float32 values in a register
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.scratch: list[Buffer] = []
        self.statement = 0
        self._numbers = itertools.count()

    def emit(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def allocate(self, shape: Sequence[int], dtype: str, along: int = -1) -> View:
        """Scratch memory that is contiguous along one axis."""
        moved = np.moveaxis(np.broadcast_to(0, shape), along, -1).shape if shape else (1,)
        length = moved[-1]
        if along != -1 and math.prod(moved[:-1]) > 8 and length > 16:
            length += -length % 16  # each row starts a cache line
            length += 16 * (length % 128 == 0)  # rows a power of two apart would compete for the same cache sets
        padded = (*moved[:-1], length)
        buffer = Buffer(f"%scratch{len(self.scratch)}", dtype, math.prod(padded))
        self.scratch.append(buffer)
        layout = buffer.elements.reshape(padded)[..., : moved[-1]]
        return View(buffer, np.moveaxis(layout, -1, along) if shape else layout.reshape(()))

    # Loops are generators: the caller's `for` body writes the loop's body.

    def loop(self, count: int, step: int = 1) -> Iterator[Index]:
        if count <= 1:
            yield from [0] * count
            return
        counter, label = self.variable("i64", "0"), f"loop{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        index = self.emit(f"load i64, ptr {counter}")
        yield index
        following = self.emit(f"add nsw i64 {index}, {step}")
        self.lines.append(f"store i64 {following}, ptr {counter}")
        again = self.emit(f"icmp slt i64 {following}, {count * step}")
        self.lines += [f"br i1 {again}, label %{label}, label %{label}end", f"{label}end:"]

    def blocks(self, size: int, width: int) -> Iterator[tuple[Index, int]]:
        """(start, width) of the whole blocks in a loop, then of what is left."""
        for start in self.loop(size // width, width):
            yield start, width
        rest = size % width
        whole = rest - rest % self.lanes if width > self.lanes else 0  # registers that are full
        yield from (
            (start, count) for start, count in [(size - rest, whole), (size - rest + whole, rest - whole)] if count
        )

    def nest(self, sizes: dict[int, int]) -> Iterator[dict[int, Index]]:
        """An index for each axis in `sizes`."""
        if not sizes:
            yield {}
            return
        (axis, size), *rest = sizes.items()
        for index in self.loop(size):
            for others in self.nest(dict(rest)):
                yield {axis: index, **others}

    def plus(self, index: Index, step: int) -> Index:
        return index + step if isinstance(index, int) else self.emit(f"add nsw i64 {index}, {step}")

    def variable(self, kind: str, value: str) -> str:
        name = f"%variable{next(self._numbers)}"
        self.entry.append(f"{name} = alloca {kind}")
        self.lines.append(f"store {kind} {value}, ptr {name}")
        return name

    def keep(self, value: Vector) -> Vector:
        """A variable that carries `value` from one pass of a loop to the next."""
        return value._replace(name=self.variable(value.type, value.name))

    def get(self, variable: Vector) -> Vector:
        return variable._replace(name=self.emit(f"load {variable.type}, ptr {variable.name}"))

    def set(self, variable: Vector, value: Vector) -> None:
        self.lines.append(f"store {value}, ptr {variable.name}")

    # Values

    def constant(self, value: float, like: Vector) -> Vector:
        text = (
            str(int(value))
            if like.dtype[0] != "f"
            else f"0x{np.float64(np.dtype(like.dtype).type(value)).view(np.uint64):016X}"
        )
        return like._replace(name="<" + ", ".join([f"{TYPES[like.dtype]} {text}"] * like.lanes) + ">")

    def shuffle(self, first: Vector, second: Vector, picks: Sequence[int]) -> Vector:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return Vector(self.emit(f"shufflevector {first}, {second}, {mask}"), len(picks), first.dtype)

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        first = operands[0]
        element = {"float": "f32", "double": "f64"}.get(TYPES[first.dtype], TYPES[first.dtype])
        function = f"{first.type} @llvm.{name}.v{first.lanes}{element}"
        self.declarations[f"declare {function}({', '.join(x.type for x in operands)})"] = None
        return first._replace(name=self.emit(f"call {function}({', '.join(map(str, operands))})"))

    def load(self, view: View, at: dict[int, Index], axis: int, lanes: int) -> Vector:
        """`lanes` elements along `axis`, starting at `at`."""
        stride, dtype = _stride(view, axis, lanes), "uint8" if view.dtype == "bool" else view.dtype
        pointer, value = self._pointer(view, at), Vector("poison", 1 if stride == 0 else lanes, dtype)
        if stride in (0, 1):
            value = value._replace(name=self.emit(f"load {value.type}, ptr {pointer}, align 1"))
            value = self.shuffle(value, value, [0] * lanes) if stride == 0 else value
        else:
            for lane in range(lanes):
                element = self.emit(f"load {TYPES[dtype]}, ptr {self._step(pointer, dtype, lane * stride)}")
                value = value._replace(name=self.emit(f"insertelement {value}, {TYPES[dtype]} {element}, i32 {lane}"))
        return Vector(self.emit(f"icmp ne {value}, zeroinitializer"), lanes, "bool") if view.dtype == "bool" else value

    def store(self, view: View, at: dict[int, Index], axis: int, value: Vector) -> None:
        if value.dtype == "bool":
            value = Vector(self.emit(f"zext {value} to <{value.lanes} x i8>"), value.lanes, "uint8")
        stride, pointer = _stride(view, axis, value.lanes), self._pointer(view, at)
        if stride == 1:
            self.lines.append(f"store {value}, ptr {pointer}, align 1")
            return
        for lane in range(value.lanes):
            element, target = (
                self.emit(f"extractelement {value}, i32 {lane}"),
                self._step(pointer, value.dtype, lane * stride),
            )
            self.lines.append(f"store {TYPES[value.dtype]} {element}, ptr {target}")

    def _pointer(self, view: View, at: dict[int, Index]) -> str:
        view.buffer.lines.append(self.statement)
        pointer, offset = view.buffer.name, view.layout.ctypes.data - view.buffer.elements.ctypes.data
        for axis, stride in enumerate(view.layout.strides):
            index = at.get(axis, 0)
            if isinstance(index, int):
                offset += index * stride
            elif stride:
                pointer = self._step(pointer, view.dtype, self.emit(f"mul nsw i64 {index}, {stride}"))
        return self._step(pointer, view.dtype, offset)

    def _step(self, pointer: str, dtype: str, count: Index) -> str:
        element = "i8" if dtype == "bool" else TYPES[dtype]
        return self.emit(f"getelementptr {element}, ptr {pointer}, i64 {count}") if count else pointer

    def module(self, operands: Sequence[Buffer]) -> tuple[str, int]:
        """IR for `run(table of the operands' addresses, scratch)`, and the bytes of scratch that it needs."""
        entry = list(self.entry)
        placed: list[tuple[int, int, int]] = []  # first byte, end, last statement
        for n, buffer in enumerate(operands):
            entry += [f"%slot{n} = getelementptr ptr, ptr %table, i64 {n}", f"{buffer.name} = load ptr, ptr %slot{n}"]
        for buffer in sorted((buffer for buffer in self.scratch if buffer.lines), key=lambda buffer: buffer.lines[0]):
            if buffer.lies_in:
                entry.append(f"{buffer.name} = getelementptr i8, ptr {buffer.lies_in.name}, i64 0")
                continue
            start, size = 0, -(-buffer.size * np.dtype(buffer.dtype).itemsize // 64) * 64
            # The lowest gap between buffers that are still in use: less memory stays in cache better.
            for low, high, _ in sorted(place for place in placed if place[2] >= buffer.lines[0]):
                if start + size > low:
                    start = max(start, high)
            placed.append((start, start + size, buffer.lines[-1]))
            entry.append(f"{buffer.name} = getelementptr i8, ptr %scratch, i64 {start}")
        body = ["define void @run(ptr %table, ptr %scratch) nounwind {", *entry, *self.lines, "ret void", "}"]
        return "\n".join([*self.declarations, *body]), max((high for _, high, _ in placed), default=0)


def _stride(view: View, axis: int, lanes: int) -> int:
    return view.layout.strides[axis] if lanes > 1 else 1
