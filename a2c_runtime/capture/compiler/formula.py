"""Write floating-point formulas with Python's operators, and call the C library for what they do not cover."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from a2c_runtime.capture.compiler.arithmetic import binary, cast, clip, compare, where
from a2c_runtime.capture.compiler.code import TYPES, Code, Vector


@dataclass(eq=False)
class Term:
    """A vector whose operators emit instructions. A number stands for a constant of the same type."""

    code: Code
    vector: Vector

    def _operand(self, other: "Term | float") -> Vector:
        return other.vector if isinstance(other, Term) else self.code.constant(other, self.vector)

    def _apply(self, operation: Callable[..., Vector], name: str, *operands: "Term | float") -> "Term":
        return Term(self.code, operation(name, self.code, *map(self._operand, operands)))

    def __add__(self, other: "Term | float") -> "Term":
        return self._apply(binary, "add", self, other)

    __radd__ = __add__

    def __sub__(self, other: "Term | float") -> "Term":
        return self._apply(binary, "sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return self._apply(binary, "sub", other, self)

    def __neg__(self) -> "Term":
        return -0.0 - self

    def __mul__(self, other: "Term | float") -> "Term":
        return self._apply(binary, "mul", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: "Term | float") -> "Term":
        return self._apply(binary, "div", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return self._apply(binary, "div", other, self)

    def __and__(self, other: "Term | int") -> "Term":
        return self._apply(binary, "and", self, other)

    def __xor__(self, other: "Term | int") -> "Term":
        return self._apply(binary, "xor", self, other)

    def __lshift__(self, count: int) -> "Term":
        return self._apply(binary, "shl", self, count)

    def __rshift__(self, count: int) -> "Term":
        return self._apply(binary, "ashr", self, count)

    def __lt__(self, other: "Term | float") -> "Term":
        return self._apply(compare, "lt", self, other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self._apply(compare, "gt", self, other)

    def equals(self, other: "Term | float") -> "Term":
        return self._apply(compare, "eq", self, other)

    def __abs__(self) -> "Term":
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: "Term | float") -> "Term":
        return Term(self.code, self.code.intrinsic(name, self.vector, *map(self._operand, others)))

    def times_plus(self, factor: "Term | float", addend: "Term | float") -> "Term":
        return self.intrinsic("fmuladd", factor, addend)

    def with_sign_of(self, other: "Term") -> "Term":
        """For a float32 that is not negative, which saves an instruction over copysign."""
        return (self.viewed_as("int32") ^ (other.viewed_as("int32") & -(2**31))).viewed_as("float32")

    def polynomial(self, coefficients: Sequence[float]) -> "Term":
        """The constant coefficient comes first."""
        total = self.times_plus(coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = total.times_plus(self, coefficient)
        return total

    def unless(self, condition: "Term", other: "Term | float") -> "Term":
        """`other` in the lanes where the condition holds."""
        return Term(self.code, where(self.code, condition.vector, self._operand(other), self.vector))

    def unless_rarely(self, condition: "Term", other: Callable[[], "Term"]) -> "Term":
        """Like `unless`, but `other` only runs if some lane needs it."""
        code, mask = self.code, f"i{self.vector.lanes}"
        result, lanes = code.keep(self.vector), code.emit(f"bitcast {condition.vector} to {mask}")
        needed = code.emit(f"icmp ne {mask} {lanes}, 0")
        label, unlikely = f"rare{needed[1:]}", '!prof !{!"branch_weights", i32 1, i32 2000}'
        code.lines += [f"br i1 {needed}, label %{label}, label %{label}end, {unlikely}", f"{label}:"]
        code.set(result, self.unless(condition, other()).vector)
        code.lines += [f"br label %{label}end", f"{label}end:"]
        return Term(code, code.get(result))

    def at_most(self, high: float) -> "Term":
        """NaN stays NaN."""
        return self.unless(self > high, high)

    def clipped(self, low: float, high: float) -> "Term":
        return Term(self.code, clip(self.code, self.vector, self._operand(low), self._operand(high)))

    def to(self, dtype: str) -> "Term":
        return self._apply(cast, dtype, self)

    def viewed_as(self, dtype: str) -> "Term":
        """The same bits."""
        result = self.vector._replace(dtype=dtype)
        return Term(self.code, result._replace(name=self.code.emit(f"bitcast {self.vector} to {result.type}")))


def from_c_library(name: str, *operands: Term) -> Term:
    """Calls a C99 function on each lane, in a loop so that the IR stays short."""
    code, first = operands[0].code, operands[0].vector
    element = TYPES[first.dtype]
    function = f"{element} @{name}{'f' if first.dtype == 'float32' else ''}"
    # Without nobuiltin, LLVM may substitute functions that not every C library has, such as exp10 for pow.
    code.declarations[f"declare {function}({', '.join([element] * len(operands))}) nobuiltin nounwind"] = None
    variables = [code.keep(operand.vector) for operand in operands]
    for lane in code.loop(first.lanes):
        places = [code.emit(f"getelementptr {element}, ptr {variable.name}, i64 {lane}") for variable in variables]
        arguments = ", ".join(f"{element} {code.emit(f'load {element}, ptr {place}')}" for place in places)
        result = code.emit(f"call {function}({arguments})")
        code.lines.append(f"store {element} {result}, ptr {places[0]}")
    return Term(code, code.get(variables[0]))
