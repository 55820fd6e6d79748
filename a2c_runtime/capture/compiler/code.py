"""Write LLVM IR: vector values, loops, and loads and stores through strided views."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from a2c_runtime.capture.compiler.plan import Location

Index = str | int  # a register or a constant
TYPES = {"float32": "float", "float64": "double", "int64": "i64", "int32": "i32", "bool": "i1"}
TYPES |= {"int8": "i8", "uint8": "i8"}
WORTH_SHARING, MOST_PARTS = 1 << 20, 16  # multiplications in a statement; the pieces that its outer loop is cut into
_NAMES = re.compile(r"%(?:operand|variable|scratch)\d+")


class Unsupported(Exception):
    """The operation is left to torch's own kernel."""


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
    size: int  # with any gaps between its elements
    count: int = 0  # of its elements, if it is scratch
    slot: int | None = None
    is_iota: bool = False  # then there is no memory, and `name` is the number that it starts from
    literal: Any = None  # the value of every element, with no memory either
    lines: list[int] = field(default_factory=list)  # the statements that use it
    follows: list["Buffer"] = field(default_factory=list)  # its elements were made from the same ones of these
    lies_in: "Buffer | None" = None  # an output that serves as this scratch
    product: Any = None  # the loops.Product that will fill it, if that is still to be written

    def __post_init__(self) -> None:
        self.elements = element_layout((self.size,), (1,))

    @property
    def is_scratch(self) -> bool:
        return self.count > 0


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
    def is_virtual(self) -> bool:
        return self.buffer.is_iota or self.buffer.literal is not None

    @property
    def is_whole(self) -> bool:
        """Whether it is the buffer's elements, in order."""
        return self.layout.size == self.buffer.size and self.layout.flags.c_contiguous


class Section(NamedTuple):
    """A function of its own. It is called once for each part, in any order and on any thread."""

    lines: list[str]
    parts: int = 1


class Code:
    def __init__(self, lanes: int, may_share: bool = False) -> None:
        """With `may_share`, threads share each long statement's outer loop."""
        self.lanes = lanes  # float32 values in a register
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.sections = [Section(self.lines)]
        self._may_share, self._shares, self._depth = may_share, False, 0
        self._stop: View | None = None
        self.declarations: dict[str, None] = {}
        self.scratch: list[Buffer] = []
        self.operands: list[Buffer] = []
        self.statement = 0
        self._numbers = itertools.count()

    def emit(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def begin_statement(self, work: int = 0) -> None:
        """Give `work` only if passes of its loops depend on each other through `keep` alone."""
        self.statement += 1
        self._shares = self._may_share and work >= WORTH_SHARING

    def _begin_section(self, parts: int = 1) -> None:
        self.lines = []
        self.sections.append(Section(self.lines, parts))
        if self._stop:
            self.stop_if(self._stop)

    def stop_if(self, flag: View) -> None:
        """Nothing from here on is done if this is set, in this section or in a later one."""
        self._stop, label = flag, f"stop{next(self._numbers)}"
        is_set = self.emit(f"extractelement {self.load(flag, {}, 0, 1)}, i32 0")
        self.lines += [f"br i1 {is_set}, label %{label}, label %{label}end", f"{label}:", "ret void", f"{label}end:"]

    def allocate(self, shape: Sequence[int], dtype: str, along: int = -1) -> View:
        """Scratch memory that is contiguous along one axis."""
        strides, size = scratch_strides(shape, along)
        self.scratch.append(buffer := Buffer(f"%scratch{len(self.scratch)}", dtype, size, math.prod(shape)))
        return View(buffer, as_strided(buffer.elements, shape, strides))

    def operand(self, place: Location, shape: Sequence[int], dtype: str) -> View:
        name, element = f"%operand{next(self._numbers)}", "i8" if dtype == "bool" else TYPES[dtype]
        self.entry += [
            f"{name}.tile = mul nsw i64 %tile, {place.tile_step}",
            f"{name}.strand = mul nsw i64 %strand, {place.strand_step}",
            f"{name}.steps = add nsw i64 {name}.tile, {name}.strand",
            f"{name}{'' if place.slot is None else '.offset'} = add nsw i64 {name}.steps, {place.offset}",
        ]
        if place.slot is not None:
            self.entry += [
                f"{name}.slot = getelementptr ptr, ptr %slots, i64 {place.slot}",
                f"{name}.base = load ptr, ptr {name}.slot",
                f"{name} = getelementptr {element}, ptr {name}.base, i64 {name}.offset",
            ]
        buffer = Buffer(name, dtype, _span(shape, place.strides), slot=place.slot, is_iota=place.slot is None)
        self.operands.append(buffer)
        return View(buffer, as_strided(buffer.elements, shape, place.strides))

    # Loops are generators: the caller's `for` body writes the loop's body.

    def loop(self, count: int, step: int = 1) -> Iterator[Index]:
        if count <= 1:
            yield from [0] * count
            return
        first, stop, is_shared = "0", str(count * step), self._shares and not self._depth
        if is_shared:
            self._begin_section(parts := min(count, MOST_PARTS))
            scaled = (self.emit(f"mul i64 {part}, {count}") for part in ("%tile", self.plus("%tile", 1)))
            first, stop = (self.emit(f"mul i64 {self.emit(f'udiv i64 {x}, {parts}')}, {step}") for x in scaled)
        counter, label = self.variable("i64", first), f"loop{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        index = self.emit(f"load i64, ptr {counter}")
        self._depth += 1
        yield index
        self._depth -= 1
        following = self.emit(f"add nsw i64 {index}, {step}")
        self.lines.append(f"store i64 {following}, ptr {counter}")
        again = self.emit(f"icmp slt i64 {following}, {stop}")
        self.lines += [f"br i1 {again}, label %{label}, label %{label}end", f"{label}end:"]
        if is_shared:
            self._begin_section()

    def when(self, condition: Vector) -> Iterator[None]:
        """For a condition of one lane."""
        holds, label = self.emit(f"extractelement {condition}, i32 0"), f"when{next(self._numbers)}"
        self.lines += [f"br i1 {holds}, label %{label}, label %{label}end", f"{label}:"]
        self._depth += 1
        yield
        self._depth -= 1
        self.lines += [f"br label %{label}end", f"{label}end:"]

    def blocks(self, size: int, width: int) -> Iterator[tuple[Index, int]]:
        """(start, width) of the whole blocks in a loop, then of what is left."""
        for start in self.loop(size // width, width):
            yield start, width
        rest = size % width
        whole = rest - rest % self.lanes if width > self.lanes else 0  # registers that are full
        if whole:
            yield size - rest, whole
        if rest > whole:
            yield size - rest + whole, rest - whole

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
        self._shares &= self._depth > 0
        return value._replace(name=self.variable(value.type, value.name))

    def get(self, variable: Vector) -> Vector:
        return variable._replace(name=self.emit(f"load {variable.type}, ptr {variable.name}"))

    def set(self, variable: Vector, value: Vector) -> None:
        self.lines.append(f"store {value}, ptr {variable.name}")

    # Values

    def constant(self, value: float, like: Vector) -> Vector:
        if like.dtype.startswith("float"):  # LLVM takes the bits of a double, rounded to the type
            text = f"0x{np.float64(np.dtype(like.dtype).type(value)).view(np.uint64):016X}"
        else:
            text = str(int(value))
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

    def load(self, view: View, at: dict[int, Index], axis: int, lanes: int, shifts: Vector | None = None) -> Vector:
        """`lanes` elements along `axis`, starting at `at`, each moved on by its own number of elements in `shifts`."""
        if view.buffer.literal is not None:
            return self.constant(view.buffer.literal, Vector("", lanes, view.dtype))
        if view.buffer.is_iota:
            return self._offsets(view, at, axis, lanes)
        stride, dtype = _stride(view, axis, lanes), "uint8" if view.dtype == "bool" else view.dtype
        pointer, value = self._pointer(view, at), Vector("poison", lanes, dtype)
        if stride in (0, 1) and not shifts:
            value = value._replace(lanes=lanes if stride else 1)
            value = value._replace(name=self.emit(f"load {value.type}, ptr {pointer}, align 1"))
            value = self.shuffle(value, value, [0] * lanes) if stride == 0 else value
        else:
            for lane in range(lanes):
                source = self._step(pointer, dtype, lane * stride)
                source = self._step(source, dtype, self.emit(f"extractelement {shifts}, i32 {lane}") if shifts else 0)
                element = self.emit(f"load {TYPES[dtype]}, ptr {source}")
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
            element = self.emit(f"extractelement {value}, i32 {lane}")
            target = self._step(pointer, value.dtype, lane * stride)
            self.lines.append(f"store {TYPES[value.dtype]} {element}, ptr {target}")

    def _offsets(self, view: View, at: dict[int, Index], axis: int, lanes: int) -> Vector:
        first, kind = self.plus(view.buffer.name, offset_in(view.layout)), TYPES[view.dtype]
        for along, stride in enumerate(view.layout.strides):
            first = self.emit(f"add i64 {first}, {self.emit(f'mul i64 {at.get(along, 0)}, {stride}')}")
        first = first if kind == "i64" else self.emit(f"trunc i64 {first} to {kind}")
        one = Vector(self.emit(f"insertelement <1 x {kind}> poison, {kind} {first}, i32 0"), 1, view.dtype)
        steps = ", ".join(f"{kind} {lane * _stride(view, axis, lanes)}" for lane in range(lanes))
        return Vector(self.emit(f"add {self.shuffle(one, one, [0] * lanes)}, <{steps}>"), lanes, view.dtype)

    def _pointer(self, view: View, at: dict[int, Index]) -> str:
        view.buffer.lines.append(self.statement)
        pointer, offset = view.buffer.name, offset_in(view.layout)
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

    def function(self, name: str, section: Section, scratch: list[str], scratch_slot: int | None = None) -> str:
        """IR for `name(table, scratch)`. Table: the slots' address, a tile, its strand.

        `scratch` is from `lay_out_scratch`. Sections hand values on through it, so theirs lies at a slot.
        """
        entry = ["%slots = load ptr, ptr %table"]
        for n, word in enumerate(("%tile", "%strand"), 1):
            entry += [f"{word}.at = getelementptr i64, ptr %table, i64 {n}", f"{word} = load i64, ptr {word}.at"]
        if scratch_slot is None:
            entry += ["%scratch = getelementptr i8, ptr %own, i64 0", *self.entry, *scratch]
        else:
            entry += [
                f"%common = getelementptr ptr, ptr %slots, i64 {scratch_slot}",
                "%scratch = load ptr, ptr %common",
            ]
            used = set(_NAMES.findall("\n".join(section.lines)))
            used |= {buffer.lies_in.name for buffer in self.scratch if buffer.lies_in and buffer.name in used}
            entry += [line for line in (*self.entry, *scratch) if _NAMES.findall(line)[0] in used]
        header = f"define void @{name}(ptr %table, ptr %own) nounwind {{"
        return "\n".join([header, *entry, *section.lines, "ret void", "}"])

    def lay_out_scratch(self) -> tuple[list[str], int]:
        """Lines that find each buffer of scratch, and its bytes in all."""
        entry = []
        in_use: list[tuple[int, int, int]] = []  # first byte, end, last statement
        scratch_bytes = 0
        for buffer in sorted((buffer for buffer in self.scratch if buffer.lines), key=lambda buffer: buffer.lines[0]):
            if buffer.lies_in:
                entry.append(f"{buffer.name} = getelementptr i8, ptr {buffer.lies_in.name}, i64 0")
                continue
            start, size = 0, -(-buffer.size * np.dtype(buffer.dtype).itemsize // 64) * 64
            # The lowest gap between buffers that are still in use: less memory stays in cache better.
            in_use = sorted(place for place in in_use if place[2] >= buffer.lines[0])
            for low, high, _ in in_use:
                if start + size > low:
                    start = max(start, high)
            in_use.append((start, start + size, buffer.lines[-1]))
            scratch_bytes = max(scratch_bytes, start + size)
            entry.append(f"{buffer.name} = getelementptr i8, ptr %scratch, i64 {start}")
        return entry, scratch_bytes


def _stride(view: View, axis: int, lanes: int) -> int:
    return view.layout.strides[axis] if lanes > 1 else 1


def scratch_strides(shape: Sequence[int], along: int) -> tuple[tuple[int, ...], int]:
    """The strides of scratch that is contiguous along one axis, and its size."""
    if not shape:
        return (), 1
    strides, size = [1] * len(shape), shape[along]
    if along != -1 and math.prod(shape) > 8 * size and size > 16:
        size += -size % 16  # each row starts a cache line
        size += 16 * (size % 128 == 0)  # rows a power of two apart would compete for the same cache sets
    for axis in reversed(range(len(shape))):
        if axis != along % len(shape):
            strides[axis], size = size, size * shape[axis]
    return tuple(strides), size


def element_layout(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Never read: one byte an element, so that NumPy works out the offsets and strides of views."""
    return as_strided(np.empty(_span(shape, strides), np.int8), shape, strides)


def offset_in(layout: np.ndarray) -> int:
    """From the start of the memory that it is a view of."""
    base: Any = layout
    while getattr(base, "base", None) is not None:
        base = base.base
    return layout.ctypes.data - base.ctypes.data


def neutral(operation: str, dtype: str) -> Any:
    if operation not in ("max", "min"):
        return int(operation in ("mul", "and"))
    limits = (-math.inf, math.inf) if dtype.startswith("float") else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[operation == "min"]


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return max(1, 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
