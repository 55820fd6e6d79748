"""The machine code that joins calls together: making them in turn, and sharing them among threads.

Every function here takes `(table, scratch)`, as a compiled graph does. An *entry* is two words: such a function and
its table. Threads meet at a *board*, on which one of them posts a list of entries for all of them to take from.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

WORD, STATUS, BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)
CALL = ir.FunctionType(ir.VoidType(), [WORD, WORD])
NUMBA_CALL = ir.FunctionType(STATUS, [WORD, WORD, WORD])  # where to put the result and the exception; the argument

UNTAKEN, UNFINISHED, ENTRIES, YIELD, PATIENCE = range(5)  # the words of a board
SPINS_BEFORE_YIELDING = 1 << 20  # a helper that takes this long has lost its core


class _Body(ir.IRBuilder):
    def word(self, table: Any, index: Any) -> Any:
        return self.gep(self.inttoptr(table, WORD.as_pointer()), [WORD(index) if isinstance(index, int) else index])

    def read(self, table: Any, index: Any) -> Any:
        return self.load(self.word(table, index))

    def call_at(self, address: Any, kind: Any, *arguments: Any) -> Any:
        return self.call(self.inttoptr(address, kind.as_pointer()), arguments)

    def call_entry(self, entries: Any, index: Any, scratch: Any) -> None:
        entry = self.add(entries, self.mul(index, WORD(16)))
        self.call_at(self.read(entry, 0), CALL, self.read(entry, 1), scratch)

    def give_way(self, board: Any) -> None:
        self.call_at(self.read(board, YIELD), ir.FunctionType(STATUS, []))

    @contextmanager
    def repeat(self, holds: Callable[[Any], Any]) -> Iterator[Any]:
        """`while holds(count)`. The body gets the address of `count`, which goes up by one after each pass."""
        with self.goto_entry_block():
            count = self.alloca(WORD)
        self.store(WORD(0), count)
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(holds(self.load(count)), body, end)
        self.position_at_end(body)
        yield count
        self.store(self.add(self.load(count), WORD(1)), count)
        self.branch(test)
        self.position_at_end(end)

    def is_positive(self, board: Any, word: int) -> Any:
        return self.icmp_signed(">", self.load_atomic(self.word(board, word), "acquire", 8), WORD(0))

    def take_entries(self, board: Any, scratch: Callable[[], Any]) -> None:
        """Make calls from the board until none is left. A posting cannot end while one of its entries is held."""
        with self.repeat(lambda _: self.is_positive(board, UNTAKEN)):
            left = self.atomic_rmw("sub", self.word(board, UNTAKEN), WORD(1), "acq_rel")
            with self.if_then(self.icmp_signed(">", left, WORD(0))):
                self.call_entry(self.read(board, ENTRIES), self.sub(left, WORD(1)), scratch())
                self.atomic_rmw("sub", self.word(board, UNFINISHED), WORD(1), "release")


def in_turn(body: _Body, table: Any, scratch: Any) -> None:
    """Table: a count, and that many entries."""
    with body.repeat(lambda count: body.icmp_signed("<", count, body.read(table, 0))) as count:
        body.call_entry(body.add(table, WORD(8)), body.load(count), scratch)


def share(body: _Body, table: Any, scratch: Any) -> None:
    """Table: a board, a count, and that many entries, which are taken from the last. Returns when all are made."""
    board, others, entries = body.read(table, 0), body.sub(body.read(table, 1), WORD(1)), body.add(table, WORD(16))
    body.store(entries, body.word(board, ENTRIES))
    body.store_atomic(others, body.word(board, UNFINISHED), "monotonic", 8)
    body.store_atomic(others, body.word(board, UNTAKEN), "release", 8)
    body.call_entry(entries, others, scratch)
    body.take_entries(board, lambda: scratch)
    with (
        body.repeat(lambda _: body.is_positive(board, UNFINISHED)) as spins,
        body.if_then(body.icmp_signed(">", body.load(spins), WORD(SPINS_BEFORE_YIELDING))),
    ):
        body.give_way(board)


def serve(body: _Body, board: Any, scratch_slot: Any) -> None:
    """Help with what is posted, until the board stays empty for its patience. Scratch may move between postings."""
    with body.repeat(lambda idle: body.icmp_signed("<", idle, body.read(board, PATIENCE))) as idle:
        posted = body.is_positive(board, UNTAKEN)
        with body.if_then(posted):
            body.take_entries(board, lambda: body.read(scratch_slot, 0))
            body.store(WORD(0), idle)
        with body.if_then(body.not_(posted)):
            body.give_way(board)


def copy(body: _Body, table: Any, _: Any) -> None:
    """Table: the C library's memmove, and its three arguments."""
    body.call_at(body.read(table, 0), ir.FunctionType(WORD, [WORD] * 3), *(body.read(table, n) for n in (1, 2, 3)))


def from_numba(body: _Body, table: Any, _: Any) -> None:
    """Table: a Numba function of one word, the address of a byte, and that function's table.

    The function is skipped if the byte is set, and the byte is set if the function raises.
    """
    unused = [body.ptrtoint(body.alloca(WORD), WORD) for _ in range(2)]
    fault = body.inttoptr(body.read(table, 1), BYTE.as_pointer())
    with body.if_then(body.icmp_signed("==", body.load(fault), BYTE(0))):
        status = body.call_at(body.read(table, 0), NUMBA_CALL, *unused, body.add(table, WORD(16)))
        with body.if_then(body.icmp_signed("!=", status, STATUS(0))):
            body.store(BYTE(1), fault)


def compare(body: _Body, table: Any) -> None:
    """Table: a count, whether to renew, and that many pairs of an address and the word expected there.

    Unlike the others it takes no scratch, and returns 1 + the position of the last word that differs, or 0.
    """
    last = body.alloca(WORD)
    body.store(WORD(0), last)
    with body.repeat(lambda count: body.icmp_signed("<", count, body.read(table, 0))) as count:
        position = body.add(body.load(count), WORD(1))
        pair = body.add(table, body.mul(position, WORD(16)))
        word = body.read(body.read(pair, 0), 0)
        with body.if_then(body.icmp_signed("!=", word, body.read(pair, 1)), likely=False):
            body.store(position, last)
            with body.if_then(body.icmp_signed("!=", body.read(table, 1), WORD(0))):
                body.store(word, body.word(pair, 1))
    body.ret(body.load(last))


def module() -> str:
    glue = ir.Module()
    function = ir.Function(glue, ir.FunctionType(WORD, [WORD]), "compare")
    compare(_Body(function.append_basic_block()), *function.args)
    for write in (in_turn, share, serve, copy, from_numba):
        function = ir.Function(glue, CALL, write.__name__)
        body = _Body(function.append_basic_block())
        write(body, *function.args)
        body.ret_void()
    return str(glue)
