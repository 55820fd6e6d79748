"""What compiling gives: machine code, and the steps that run it. Every tensor lies at the address in some slot."""

from typing import NamedTuple

CONSTANTS, FAULT, KEYS, FIRST_ARGUMENT = range(4)  # slots; then come the results, the outside tensors and the buffers


class Location(NamedTuple):
    """Counted in elements."""

    slot: int | None  # None for an iota, whose elements are their own offsets
    strides: tuple[int, ...]
    offset: int = 0
    tile_step: int = 0
    strand_step: int = 0


class Loops(NamedTuple):
    """A stage in machine code. Tile n belongs to strand n % strands, and a strand's tiles run in turn."""

    kernels: tuple[str, str]  # for a full tile, and for the last one
    rows: int = 0  # 0 if it is not tiled; or the parts of one shared loop
    tile_size: int = 1
    strands: int = 1
    is_worth_threads: bool = False
    backwards: bool = False  # a strand's tiles run from the last to the first

    @property
    def tiles(self) -> int:
        return max(1, -(-self.rows // self.tile_size))


class Operand(NamedTuple):
    slot: int
    dtype: str
    view: tuple[tuple, tuple, int] | None  # shape, strides and offset; None for the slot's own tensor


class TorchCall(NamedTuple):
    node: int
    operands: list[Operand]
    results: list[tuple[int, int, bool]]  # which output, its slot, and whether its strides must be as recorded
    last_uses: list[int]  # slots of earlier results that can be let go


class EffectCall(NamedTuple):
    node: int
    slots: list[int]  # of its own inputs, then its own outputs


class Plan(NamedTuple):
    steps: list[Loops | TorchCall | EffectCall]
    slots: int
    buffers: dict[int, int]  # bytes, by slot
    constants: bytes
    keys: int  # random words to draw before the first step
    keeps_rows_apart: bool  # row n of every result and effect depends on row n of the arguments and effects alone
    feeds_back_row_by_row: (
        bool  # the same, of the effects and of as many results as there are arguments: a scan's carry
    )
    scratch_bytes: int
    code: bytes
