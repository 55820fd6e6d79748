"""What each instruction of a function reads or writes, as an expression such as `self.table["gain"]`.

A tracer cannot see the interpreter's stack, so the expression is worked out beforehand, as far as it is simple.
"""

import dis
import re
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any


@dataclass(slots=True)
class Expression:
    kind: str  # the method of Evaluator that evaluates it
    operands: tuple = ()
    escapes: bool = True  # False if the value is only used to look something up in it


_UNKNOWN = Expression("unknown")
_WITHOUT_EFFECT = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
_WITH_ONE_RESULT = ("BINARY_", "BUILD_", "COMPARE_OP", "CONVERT_VALUE", "FORMAT_", "UNARY_")
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
BY_NAME = {"getattr": (2, 3), "hasattr": (2,), "setattr": (3,), "delattr": (2,)}  # and their numbers of arguments
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{\w*\.[a-zA-Z_]")  # for str.format
_NAME_POSITION = {"__getattribute__": -1, "__delattr__": -1, "__setattr__": -2}


@lru_cache(maxsize=2048)
def steps_by_name(code: CodeType) -> dict[int, Expression]:
    """Only the calls of getattr and its kin on a variable, or on an attribute of one."""

    def is_local(holder: Expression) -> bool:
        return is_local(holder.operands[0]) if holder.kind == "attribute" else holder.kind in ("local", "free")

    return {at: step for at, step in steps_of(code).items() if step.kind == "by_name" and is_local(step.operands[1])}


@lru_cache(maxsize=2048)
def steps_of(code: CodeType) -> dict[int, Expression]:
    """By the offset of the instruction, which has yet to run when its expression is evaluated."""
    steps: dict[int, Expression] = {}
    stack: list[Expression] = []  # the top of the real one
    previous, start, module = "", 0, ""

    def pop(count: int) -> list[Expression]:
        return [stack.pop() if stack else _UNKNOWN for _ in range(count)][::-1]

    def step(kind: str, *operands: Any) -> Expression:
        steps[start] = steps[instruction.offset] = Expression(kind, operands)
        return steps[start]

    def holder(expression: Expression) -> Expression:
        expression.escapes = False
        return expression

    def call(callee: Expression, *arguments: Expression) -> Expression:
        builtin = callee.operands[0] if callee.kind == "global_" else None
        method = callee.operands[1] if callee.kind == "attribute" else None
        if len(arguments) in BY_NAME.get(builtin or "", ()):
            return step("by_name", holder(callee), holder(arguments[0]), arguments[1])
        if builtin == "vars" and len(arguments) == 1:
            return step("vars", holder(callee), holder(arguments[0]))
        if method == "get" and len(arguments) in (1, 2):
            callee.kind = "unknown"  # naming a dict's method would have it watched whole
            return step("get", callee.operands[0], arguments[0])
        if arguments and {builtin, method} & {"__import__", "import_module"}:
            step("imported_by_name", arguments[0])
        if method in _NAME_POSITION and len(arguments) >= -_NAME_POSITION[method]:
            step("special_access", arguments[_NAME_POSITION[method]])
        return _UNKNOWN

    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if previous != "EXTENDED_ARG":  # some versions report the prefix in place of the instruction
            start = instruction.offset
        if instruction.is_jump_target:
            stack.clear()
        if name in _WITHOUT_EFFECT:
            pass
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Expression("constant", (value,)))
            if type(value) is str and _FIELD_WITH_ATTRIBUTE.search(value):
                step("anything")
        elif name in _LOCAL_LOADS or (name == "LOAD_DEREF" and value not in code.co_freevars):
            stack.append(Expression("local", (value,)))
        elif name in ("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"):
            stack += [Expression("local", (variable,)) for variable in value]
        elif name == "STORE_FAST_LOAD_FAST":
            stack[:] = [Expression("local", (value[1],))]
        elif name in ("LOAD_DEREF", "LOAD_GLOBAL"):
            stack.append(step("free" if name == "LOAD_DEREF" else "global_", value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(step("attribute", holder(*pop(1)), value))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            container, key = pop(2)
            stack.append(step("item", holder(container), key))
        elif name == "CALL":
            stack.append(call(*pop(value + 1)))
        elif name == "COPY" and value == 1 and stack:
            stack.append(Expression(stack[-1].kind, stack[-1].operands))
        elif name in ("BUILD_STRING", "FORMAT_SIMPLE") or (name == "FORMAT_VALUE" and not instruction.arg):
            stack.append(Expression("text", tuple(pop(value if name == "BUILD_STRING" else 1))))
        elif name.startswith(_WITH_ONE_RESULT):
            pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
            stack.append(_UNKNOWN)
        else:
            if name in ("STORE_ATTR", "DELETE_ATTR") and previous != "SWAP":  # `a.b += 1` has just read a.b
                step("store", holder(*pop(1)), value)
            elif name == "LOAD_SUPER_ATTR":
                step("attribute", _UNKNOWN, value)
            elif name in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                step("global_", value)
            elif name.endswith("DEREF") and value in code.co_freevars:
                step("free", value)
            elif name == "IMPORT_NAME":
                module = value
                step("imported", module)
            elif name == "IMPORT_FROM":
                step("imported", module, value)
            elif name == "MATCH_CLASS":
                step("anything")
            stack.clear()
        previous = name
    return steps
