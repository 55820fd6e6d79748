"""Run a program on the CPU: compiled stages, with torch's own kernels between them for what the compiler lacks."""

import ctypes
import pickle
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.base.machine_code import Call, Scratch, host, lanes, loaded
from a2c_runtime.capture.calls import joining
from a2c_runtime.capture.calls.cache import cached
from a2c_runtime.capture.calls.helpers import Helpers
from a2c_runtime.capture.compiler.plan import CONSTANTS, FAULT, FIRST_ARGUMENT, KEYS, EffectCall, Loops, Plan, TorchCall
from a2c_runtime.capture.effects import Effect, current
from a2c_runtime.capture.program import Program, decisions, overlapping

MOST_REMEMBERED = 4096  # sets of arguments that are known not to overlap what is written
address_of = Tensor.data_ptr


class _Abandoned(Exception):
    """A check has failed, so the call is not the one that was recorded."""


class CpuRunner:
    def __init__(self, program: Program, arguments: Sequence[Tensor], generators: Sequence[Any], helpers: Helpers):
        self.program, self.helpers = program, helpers
        self._aliases, self._apart = self._find_aliases(arguments), set[tuple]()
        self.plan = plan = _plan(program, len(arguments), self._aliases)
        self._engine, self._scratch = loaded(plan.code) if plan.code else None, Scratch(plan.scratch_bytes)
        self.fault, self.keys = bytearray(1), torch.zeros(plan.keys, dtype=torch.int32, device="cpu")
        self.generators = generators if decisions(program.nodes) else ()  # any other failure ends in an error
        self.effects_done: list[list[Tensor]] = []  # by a run that was abandoned
        self._done: list[list[Tensor]] = []

        self.tensors: list[Any] = [None] * plan.slots
        self.tensors[CONSTANTS] = torch.frombuffer(bytearray(plan.constants or bytes(8)), dtype=torch.uint8)
        self.tensors[FAULT], self.tensors[KEYS] = torch.frombuffer(self.fault, dtype=torch.bool), self.keys
        self.given = slice(FIRST_ARGUMENT, FIRST_ARGUMENT + len(arguments) + len(program.results))
        self.tensors[self.given.stop : self.given.stop + len(program.outside)] = program.outside
        for slot, size in plan.buffers.items():
            self.tensors[slot] = torch.empty(size + -size % 8, dtype=torch.uint8, device="cpu")
        self.effects = [program.nodes[step.node].op for step in plan.steps if isinstance(step, EffectCall)]
        for step, effect in zip((s for s in plan.steps if isinstance(s, EffectCall)), self.effects, strict=True):
            for slot, tensor in zip(step.slots, [*effect.inputs, *effect.outputs], strict=True):
                self.tensors[slot] = tensor
        self.slots = (ctypes.c_int64 * plan.slots)(*(0 if x is None else x.data_ptr() for x in self.tensors))
        self._set_given = self.setter(self.slots, self.given.stop - FIRST_ARGUMENT)
        self._given_slots = np.ctypeslib.as_array(self.slots)[self.given]
        self.torch_calls = [program.nodes[step.node] for step in plan.steps if isinstance(step, TorchCall)]
        self._steps = self._make_steps()

    def run(self, arguments: Sequence[Tensor], results: Sequence[Tensor], result_addresses: Sequence[int]) -> bool:
        """False if the call is abandoned. Then nothing has changed, except by the effects in `effects_done`."""
        addresses = tuple(map(address_of, arguments))
        if self._aliases and addresses not in self._apart and not self.takes(arguments):
            return False
        self._set_given(*addresses, *result_addresses)
        if not self.torch_calls:
            return self.attempt()
        self.tensors[self.given] = (*arguments, *results)
        try:
            return self.attempt()
        finally:
            self.tensors[self.given] = [None] * (len(arguments) + len(results))

    def takes(self, arguments: Sequence[Tensor]) -> bool:
        """Whether what is written shares memory with no more than it did in the recording."""
        if self._aliases and (addresses := tuple(map(address_of, arguments))) not in self._apart:
            if self._find_aliases(arguments) != self._aliases:
                return False
            if len(self._apart) > MOST_REMEMBERED:
                self._apart.clear()
            self._apart.add(addresses)
        return True

    def give(self, addresses: np.ndarray | None, tensors: Sequence[Any]) -> None:
        """Set the arguments and results for `attempt`. Only torch's kernels need the tensors themselves."""
        if addresses is not None:
            self._given_slots[:] = addresses
        if tensors:
            self.tensors[self.given] = tensors

    def attempt(self) -> bool:
        states = self.generators and [generator.get_state() for generator in self.generators]
        self._done = []
        try:
            if self.plan.keys:
                self.keys.random_()
            for step in self._steps:
                step()
            if not self.fault[0]:
                return True
        except _Abandoned:
            pass
        self.fault[0] = 0
        self.effects_done = [[tensor.clone() for tensor in results] for results in self._done]
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)
        return False

    @staticmethod
    def setter(slots: Any, count: int) -> Callable[..., None]:
        """Takes `count` addresses, for the slots from the first argument's on."""
        return partial(struct.Struct(f"{count}q").pack_into, slots, 8 * FIRST_ARGUMENT)

    def _make_steps(self) -> list[Callable[[], None]]:
        steps: list[Callable[[], None]] = []
        for kind, group in groupby(self.plan.steps, type):
            run: list[Any] = list(group)
            if kind is Loops:
                stages = [self.stage(loops, ctypes.addressof(self.slots)) for loops in run]
                wanted = max(loops.strands - 1 if loops.is_worth_threads else 0 for loops in run)
                steps.append(self.helpers.waking(joining.in_turn(stages), wanted))
            elif kind is EffectCall:
                steps += [partial(self._effect, self.program.nodes[step.node].op) for step in run]
            else:
                steps += map(self._torch_call, run)
        return steps

    def stage(self, loops: Loops, slots: int) -> Call:
        direction = -1 if loops.backwards else 1
        by_strand = [
            joining.in_turn(
                [self.tile(loops, slots, n) for n in range(strand, loops.tiles, loops.strands)[::direction]]
            )
            for strand in range(loops.strands)
        ]
        return self.helpers.share(by_strand) if loops.is_worth_threads else joining.in_turn(by_strand)

    def tile(self, loops: Loops, slots: int, number: int) -> Call:
        assert self._engine
        function = self._engine.get_function_address(loops.kernels[number == loops.tiles - 1])
        return Call(function, [slots, number, number % loops.strands], self._engine, self._scratch)

    def _find_aliases(self, arguments: Sequence[Tensor]) -> list[list[int]]:
        order = list(self.program.inputs)
        return list(overlapping(self.program.operands(arguments), map(order.index, self.program.writes)))

    def _effect(self, effect: Any) -> None:
        if self.fault[0]:
            raise _Abandoned
        if current.done:
            torch._foreach_copy_(effect.outputs, current.done.pop(0))
        else:
            effect.run()
        self._done.append(effect.outputs)

    def _torch_call(self, step: TorchCall) -> Callable[[], None]:
        node, tensors, slots, fault = self.program.nodes[step.node], self.tensors, self.slots, self.fault
        readers = [self._reader(*operand) for operand in step.operands]
        is_effect = isinstance(node.op, Effect)

        def call() -> None:
            if fault[0]:
                raise _Abandoned
            try:
                results = node.run([read() for read in readers])
            except Exception as error:
                if is_effect:
                    raise
                raise _Abandoned from error  # the eager call will raise it again, from the user's own line
            if is_effect:
                self._done.append(results)
            for slot in step.last_uses:
                tensors[slot] = None
            for position, slot, by_strides in step.results:
                result, value = results[position], node.outputs[position]
                if by_strides and value:
                    if result.shape != value.shape or result.dtype != value.dtype:
                        raise _Abandoned
                    is_plain = result.stride() == value.strides and not result._is_zerotensor() and not result.is_neg()
                    result = result if is_plain else _laid_out(result, value.strides)
                    slots[slot] = result.data_ptr()
                tensors[slot] = result

        return call

    def _reader(self, slot: int, dtype: str, view: Any) -> Callable[[], Tensor]:
        tensors = self.tensors
        if view is None:
            return lambda: tensors[slot]

        def read() -> Tensor:
            return tensors[slot].as_strided(*view[:2], tensors[slot].storage_offset() + view[2])

        if tensors[slot] is None:
            return read
        fixed = tensors[slot].detach().view(getattr(torch, dtype))
        fixed = fixed.as_strided(*view[:2], fixed.storage_offset() + view[2])
        return lambda: fixed


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
    copy[distinct].copy_(tensor[distinct])
    return copy


def _plan(program: Program, arguments: int, aliases: list[list[int]]) -> Plan:
    def make() -> bytes:
        from a2c_runtime.capture.compiler.kernels import make_plan  # a warm start does without the compiler

        return pickle.dumps(make_plan(program, arguments, aliases, lanes()))

    return pickle.loads(cached(f"{host()} {program.fingerprint} {arguments} {aliases}", make))
