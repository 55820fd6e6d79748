"""Give every stage the memory that it reads and writes, and make a plan of them."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch

from a2c_runtime.capture.calls.objects import object_file
from a2c_runtime.capture.compiler.code import Code, element_layout, neutral, offset_in, scratch_strides
from a2c_runtime.capture.compiler.graph import Graph, Primitive, resized
from a2c_runtime.capture.compiler.lowering import lower
from a2c_runtime.capture.compiler.plan import (
    CONSTANTS,
    FIRST_ARGUMENT,
    EffectCall,
    Location,
    Loops,
    Operand,
    Plan,
    TorchCall,
)
from a2c_runtime.capture.compiler.recurrences import Recurrence, cycle, with_weights_turned
from a2c_runtime.capture.compiler.stages import TORCH, Stage, Staging, depth_first
from a2c_runtime.capture.compiler.tiles import (
    Rows,
    Tiled,
    combination,
    find_tiles,
    in_tile,
    is_row_wise,
    tile_size,
    with_totals,
    work,
)
from a2c_runtime.capture.compiler.translation import Translation
from a2c_runtime.capture.memories import contiguous_strides
from a2c_runtime.capture.program import Program, Value, needed

STRANDS = 16  # the most threads that can help; each strand combines its own tiles' parts
WORTH_THREADS = 100_000  # multiplications in a stage


def make_plan(program: Program, arguments: int, aliases: Sequence[Sequence[int]], width: int) -> Plan:
    """`aliases` has, for each input that is written to, the other inputs that may share its memory."""
    return _Planner(program, arguments, aliases, width).plan()


class _Planner:
    def __init__(self, program: Program, arguments: int, aliases: Sequence[Sequence[int]], width: int) -> None:
        self.program, self.width = program, width
        first_result = FIRST_ARGUMENT + arguments
        self.slots = first_result + len(program.results)
        inputs = {
            value: Location(FIRST_ARGUMENT + source if isinstance(source, int) else self._slot(), value.strides)
            for value, source in program.inputs.items()
        }
        translation = Translation(program, list(inputs.values()))
        self.keys, self.direct = translation.keys, translation.direct
        roots = self._roots(translation, first_result, inputs)
        self.has_checks = any(x.kind == "check" for x in roots)

        primitives = needed(translation.graph.primitives, roots, lambda x: x.operands)
        self.given = [x for x in primitives if x.kind == "input" and FIRST_ARGUMENT <= x.setting.slot < first_result]
        self.given += [x for x in primitives if x.kind == "result" and x.operands[0].setting in self.direct]
        self.loops = list(translation.loops.values())
        self.row_wise = (
            _feeds_back_row_by_row(primitives, self.given, first_result + arguments) if self.direct else False
        )
        self.tiles = find_tiles(
            primitives, self.given, {x: loop.rows for loop in self.loops for x in (loop.carried, *loop.inputs)}
        )
        cycles = [(loop, cycle(loop, primitives, self.tiles)) for loop in self.loops]
        primitives = with_totals(with_weights_turned(primitives, self.tiles) if self.loops else primitives, self.tiles)
        self.sizes = {count: self._tile_size(count) for count in {tiled.batch for tiled in self.tiles.values()}}
        self.staging = Staging(primitives, roots, self.tiles, self._layout, cycles)
        self.stage_of = {x: n for n, stage in enumerate(self.staging.stages) for x in stage.members}

        self.constants, self.buffers = bytearray(), dict[int, int]()
        self.places: dict[Primitive, Location] = {}
        for loop in self.loops:
            self._place_memories(loop)
        from_torch = [self.place(x).slot for x in primitives if x.kind == "result"]  # any may be a view
        slots = [place.slot for place in inputs.values()]
        self.aliases = {
            inputs[value].slot: [*(slots[n] for n in others), *from_torch]
            for value, others in zip(program.writes, aliases, strict=True)
        }
        self.code: list[str] = []
        self.declarations: dict[str, None] = {}
        self.scratch_bytes = 0

    def plan(self) -> Plan:
        steps: list[Loops | TorchCall | EffectCall] = []
        for stage in self.staging.stages:
            if stage.kind == TORCH:
                calls = (x for x in stage.members if x.kind == "torch")
                steps += [self._effect_call(x) if x.setting in self.direct else self._torch_call(x) for x in calls]
            else:
                steps += [self._tiled(stage)] if stage.kind else self._whole(stage)
        ir = "\n".join([*self.declarations, *self.code])
        code = object_file(ir, lambda: ir) if self.code else b""
        facts = self.keys, self._keeps_rows_apart(steps), self.row_wise, self.scratch_bytes
        return Plan(steps, self.slots, self.buffers, bytes(self.constants), *facts, code)

    def _roots(self, translation: Translation, first_result: int, inputs: dict[Value, Location]) -> list[Primitive]:
        graph, results = translation.graph, enumerate(self.program.results, first_result)
        targets = [("output", Location(slot, contiguous_strides(value.shape))) for slot, value in results]
        targets += [("write", inputs[value]) for value in self.program.writes]
        pairs = zip(translation.outputs, targets, strict=True)
        return graph.roots + [graph.add(kind, [x], x.shape, x.dtype, place) for x, (kind, place) in pairs if x.size]

    def _tile_size(self, count: int) -> int:
        with_rows = [x for x, tiled in self.tiles.items() if tiled.batch == count and tiled.rows]
        return tile_size(count, with_rows or self.given)

    def _keeps_rows_apart(self, steps: Sequence[Loops | TorchCall | EffectCall]) -> bool:
        counts = {stage.kind for stage in self.staging.stages if stage.kind != TORCH}
        counts |= {0 for step in steps if isinstance(step, TorchCall)}
        if len(counts) != 1 or 0 in counts or any(map(self.is_in_parts, self.tiles)):
            return False
        rows, readers = Rows(counts.pop(), 0), self.staging.readers
        outputs = [x for x in self.stage_of if x.kind == "output"]
        tiled = [x for x in self.stage_of if x in self.tiles and x.kind not in ("output", "check")]
        return (
            all(x.shape[0] == rows.batch and need == rows for x in self.given for _, need in readers[x])
            and all(x.shape[0] == rows.batch and self.tiles[x].rows == rows for x in outputs)
            and all(map(self.is_kept_in_tiles, tiled))
        )

    def strands(self, count: int) -> int:
        return min(STRANDS, math.ceil(count / self.sizes[count]))

    def is_handed_on(self, x: Primitive) -> bool:
        return any(self.stage_of[reader] != self.stage_of[x] for reader, _ in self.staging.readers[x])

    def is_kept_in_tiles(self, x: Primitive) -> bool:
        """Then it is stored as tiles have it, with the rows last."""
        return (
            not self.loops
            and x in self.stage_of
            and all(self.staging.stays_in_tile(x, rows) for _, rows in self.staging.readers[x])
        )

    def is_in_parts(self, x: Primitive) -> bool:
        return x in self.tiles and self.tiles[x].rows is None

    def place(self, x: Primitive) -> Location:
        if x.kind in ("input", "output", "write") and isinstance(x.setting, Location):
            return x.setting
        if x not in self.places:
            self.places[x] = self._new_place(x)
        return self.places[x]

    def _new_place(self, x: Primitive) -> Location:
        strides, itemsize = self._layout(x).strides, getattr(torch, x.dtype).itemsize
        if x.kind == "constant":
            self.constants += bytes(-len(self.constants) % 8) + x.setting
            return Location(CONSTANTS, strides, len(self.constants) // itemsize - x.size)
        place, size = Location(self._slot(), strides), x.size
        if self.is_in_parts(x):
            step = x.size + -x.size % 64  # no two threads write to one cache line
            place, size = place._replace(strides=(1,), strand_step=step), step * self.strands(self.tiles[x].batch)
        elif x.kind != "output" and self.is_kept_in_tiles(x) and (rows := self.tiles[x].rows):
            step = scratch_strides(rows.in_tile(x.shape, self.sizes[rows.batch]), 0)[1]
            place, size = place._replace(tile_step=step), step * math.ceil(rows.batch / self.sizes[rows.batch])
        if x.kind not in ("result", "output"):
            self.buffers[self.slots - 1] = size * itemsize
        return place

    def _place_memories(self, loop: Recurrence) -> None:
        whole, step, slot = loop.carried.size, loop.start.size, self._slot()
        self.buffers[slot] = (whole + step) * getattr(torch, loop.carried.dtype).itemsize
        offsets = (whole, step, 0) if loop.backwards else (0, 0, step)
        for x, offset in zip((loop.start, loop.carried, loop.store), offsets, strict=True):
            self.places[x] = Location(slot, contiguous_strides(x.shape), offset)

    def _slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _layout(self, x: Primitive) -> np.ndarray:
        if x.kind == "result":
            value = self.program.nodes[x.operands[0].setting].outputs[x.setting]
            assert value
            return element_layout(x.shape, value.strides)
        return element_layout(x.shape, x.setting.strides if x.kind == "input" else contiguous_strides(x.shape))

    def _effect_call(self, call: Primitive) -> EffectCall:
        node = self.program.nodes[call.setting]
        results = {x.setting: x for x, _ in self.staging.readers[call] if x.kind == "result"}
        own = [*call.operands[: len(node.operands)], *map(results.get, range(len(node.outputs)))]
        return EffectCall(call.setting, [(self.place(x).slot or 0) if x else self._slot() for x in own])

    def _torch_call(self, call: Primitive) -> TorchCall:
        operands, last_uses = [], []
        for x in call.operands[: len(self.program.nodes[call.setting].operands)]:
            base, layout = self.staging.located(x)
            place = self.place(base)
            assert place.slot is not None
            own = x is base and x.kind == "result"
            view = None if own else (x.shape, layout.strides, place.offset + offset_in(layout))
            operands.append(Operand(place.slot, x.dtype, view))
            is_temporary = base.kind == "result" and base.operands[0].setting not in self.direct  # an effect's stay
            if is_temporary and call is self._last_reader(base):
                last_uses.append(place.slot)
        results = []
        for x, _ in self.staging.readers[call]:
            if x.kind == "result":
                by_strides = any(y.kind != "torch" or self._reads_a_view(y, x) for y, _ in self.staging.readers[x])
                results.append((x.setting, self.place(x).slot or 0, by_strides))
        return TorchCall(call.setting, operands, results, last_uses)

    def _last_reader(self, x: Primitive) -> Primitive:
        readers = (reader for reader, _ in self.staging.readers[x])
        return max(readers, key=lambda reader: (self.stage_of[reader], reader.kind == "torch" and reader.setting))

    def _reads_a_view(self, call: Primitive, base: Primitive) -> bool:
        return any(x is not base and self.staging.located(x)[0] is base for x in call.operands)

    def _whole(self, stage: Stage) -> list[Loops]:
        code = self._lowered(stage, 0)
        if len(code.sections) == 1:
            return [Loops((self._function(code),) * 2)]
        (scratch, size), slot, steps = code.lay_out_scratch(), self._slot(), []
        self.buffers[slot] = size
        for section in (section for section in code.sections if section.lines):
            self.code.append(code.function(name := f"kernel{len(self.code)}", section, scratch, slot))
            steps.append(Loops((name, name), section.parts, 1, section.parts, section.parts > 1))
        return steps

    def _tiled(self, stage: Stage) -> Loops:
        if loop := stage.loop:
            size = loop.start.shape[0] // loop.strands
            return Loops((self._kernel(stage, size),) * 2, stage.kind, size, loop.strands, True, loop.backwards)
        size = self.sizes[stage.kind]
        full, rest = self._kernel(stage, size), stage.kind % size
        kernels = full, self._kernel(stage, rest) if rest else full
        return Loops(
            kernels, stage.kind, size, self.strands(stage.kind), sum(map(work, stage.members)) >= WORTH_THREADS
        )

    def _kernel(self, stage: Stage, size: int) -> str:
        return self._function(self._lowered(stage, size))

    def _lowered(self, stage: Stage, size: int) -> Code:
        code = Code(self.width, may_share=not stage.kind)
        lower(_Kernel(self, stage, size).graph, code, self.aliases, self.has_checks, along_columns=bool(self.loops))
        self.declarations |= code.declarations
        return code

    def _function(self, code: Code) -> str:
        name, (scratch, size) = f"kernel{len(self.code)}", code.lay_out_scratch()
        self.code.append(code.function(name, code.sections[0], scratch))
        self.scratch_bytes = max(self.scratch_bytes, size)
        return name


def _feeds_back_row_by_row(primitives: Sequence[Primitive], given: Sequence[Primitive], end: int) -> bool:
    """Whether what a step hands on, to effects and in the slots before `end`, keeps the effects' rows apart."""
    outputs = (x for x in primitives if x.kind == "output")
    handed_on = [x for x in outputs if not isinstance(x.setting, Location) or (x.setting.slot or 0) < end]
    counts = {x.shape[:1] for x in handed_on if not isinstance(x.setting, Location)}
    if len(counts) != 1 or not (count := counts.pop()):
        return False
    seeds = {x: Rows(count[0], 0) for x in given if x.shape[:1] == count}
    return is_row_wise(needed(primitives, handed_on, lambda x: () if x in seeds else x.operands), seeds)


class _Kernel:
    """The graph of one stage, for one tile of `size` rows or for the whole."""

    def __init__(self, planner: _Planner, stage: Stage, size: int) -> None:
        self.planner, self.staging, self.size, self.graph = planner, planner.staging, size, Graph()
        self.full_size = size if stage.loop else planner.sizes.get(stage.kind, 0)
        self.values: dict[tuple[Primitive, Rows | None], Primitive] = {}
        for x in stage.members:
            tiled = planner.tiles.get(x)
            rows = tiled and tiled.rows
            if x.kind == "carried":
                self.values[x, rows] = self._input(x, planner.place(x), rows)
                continue
            operands = self._operands(x)
            if x.kind == "check":
                operands[0].check()
            elif x.kind in ("output", "write"):
                self._store(x.kind, operands[0], x.shape, planner.place(x), rows)
            elif tiled and not rows:
                self._store_part(x, in_tile(self.graph, x, tiled, size, operands))
            else:
                value = self.values[x, rows] = self._computed(x, rows, operands)
                if planner.is_kept_in_tiles(x) and planner.is_handed_on(x):
                    self._store("output", value, value.shape, self._tile_place(x, value.shape), None)
                elif planner.is_handed_on(x):
                    self._store("output", value, x.shape, planner.place(x), rows)

    def _operands(self, x: Primitive) -> list[Primitive]:
        wanted, values = list(zip(x.operands, self.staging.needs(x), strict=True)), self.values
        for read in depth_first(wanted, self.staging.derived_from, values):
            if self.staging.derivation(*read) is None:
                values[read] = self._loaded(*read)
            else:
                values[read] = self._computed(*read, [values[part] for part in self.staging.derived_from(read)])
        return [values[read] for read in wanted]

    def _computed(self, x: Primitive, rows: Rows | None, operands: list[Primitive]) -> Primitive:
        if x.kind == "iota":
            return self._input(x, Location(None, contiguous_strides(x.shape)), rows)
        if x.kind in ("reshape", "total"):
            return operands[0].reshape(rows.in_tile(x.shape, self.size) if rows else x.shape)
        if rows:
            return in_tile(self.graph, x, Tiled(rows.batch, rows, []), self.size, operands)
        return self.graph.add(x.kind, operands, x.shape, x.dtype, x.setting)

    def _loaded(self, x: Primitive, rows: Rows | None) -> Primitive:
        planner = self.planner
        if planner.is_in_parts(x):
            place = planner.place(x)
            strands = (
                Location(place.slot, (1,), n * place.strand_step)
                for n in range(planner.strands(planner.tiles[x].batch))
            )
            parts = [self.graph.add("input", [], (x.size,), x.dtype, strand) for strand in strands]
            return reduce(lambda a, b: a.map(combination(x), b), parts).reshape(x.shape)
        if rows and planner.is_kept_in_tiles(x):
            shape = rows.in_tile(x.shape, self.size)
            return self.graph.add("input", [], shape, x.dtype, self._tile_place(x, shape))
        base, layout = self.staging.located(x)
        place = planner.place(base)
        return self._input(x, Location(place.slot, layout.strides, place.offset + offset_in(layout)), rows)

    def _tile_place(self, x: Primitive, shape: Sequence[int]) -> Location:
        return self.planner.place(x)._replace(strides=scratch_strides(shape, 0)[0])

    def _input(self, x: Primitive, place: Location, rows: Rows | None) -> Primitive:
        shape, place = self._sliced(x.shape, place, rows)
        value = self.graph.add("input", [], shape, x.dtype, place)
        return value.reshape(rows.in_tile(x.shape, self.size)) if rows else value

    def _sliced(self, shape: tuple[int, ...], place: Location, rows: Rows | None) -> tuple[tuple[int, ...], Location]:
        """Where a tile lies in the whole, with the axes outside and inside the rows kept apart."""
        if not rows:
            return shape, place
        axis, strides = rows.axis, place.strides
        step = strides[axis] * rows.inner
        strides = (step, *strides[:axis], step * rows.batch, *strides[axis:])
        shape = (self.size, *shape[:axis], rows.outer(shape), *resized(shape, axis, rows.inner)[axis:])
        return shape, place._replace(strides=strides, tile_step=step * self.full_size)

    def _store(self, kind: str, value: Primitive, shape: tuple[int, ...], place: Location, rows: Rows | None) -> None:
        shape, place = self._sliced(shape, place, rows)
        self.graph.roots.append(self.graph.add(kind, [value.reshape(shape)], shape, value.dtype, place))

    def _store_part(self, x: Primitive, part: Primitive) -> None:
        count, place, part = self.planner.tiles[x].batch, self.planner.place(x), part.reshape([x.size])
        if count > self.planner.strands(count) * self.planner.sizes[count]:
            tile = self.graph.add("input", [], (), "int32", Location(None, (), tile_step=1))
            earlier = self.graph.add("input", [], part.shape, x.dtype, place)
            is_first = tile < self.planner.strands(count)
            part = is_first.where(neutral(combination(x), x.dtype), earlier).map(combination(x), part)
        self._store("output", part, part.shape, place, None)
