"""Transcendental functions on vectors, within a few ulp and with PyTorch's special values.

The C library takes one number at a time, so the common float32 functions are formulas here. Each tuple of
coefficients is a minimax fit (Lawson's reweighted least squares on Chebyshev nodes) to the function and on the
interval named beside it. They were rounded to float32 one by one, from the constant up, refitting the rest each time.
"""

import math
from collections.abc import Callable
from functools import partial

from a2c_runtime.capture.compiler.code import Code, Vector
from a2c_runtime.capture.compiler.formula import Term, from_c_library

# e^t and (e^t - 1) / t, |t| < ln 2 / 2
_EXP = (1, 1, 0.4999923, 0.16667116, 0.041890234, 0.008312453)
_EXPM1 = (1, 0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# log(1 + t) / t, sqrt(1/2) < 1 + t < sqrt(2)
_LOG = (1, -0.4999999, 0.33333948, -0.25001785, 0.19962157, -0.1657003, 0.14916763, -0.14309868, 0.087405376)
# sin(t) / t and cos(t) in t^2, |t| < pi / 4
_SIN = (1, -0.16666654, 0.008332106, -0.00019507848)
_COS = (1, -0.49999884, 0.0416557, -0.0013590707)
# atan(t) / t in t^2, |t| < 1
_ATAN = (1, -0.33333153, 0.19993769, -0.14211024, 0.10665892, -0.07551989, 0.04320933, -0.01636643, 0.0029203282)
# asin(t) / t in t^2, |t| < 1/2
_ASIN = (1, 0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)
# atanh(erf(t)) / t in t^2, |t| < 4, weighted by the error that it causes in erf
_ERF = (1.1283791, 0.10277061, -0.00019514296, -0.00061718497, 8.676554e-05, -5.5441733e-06, 1.358225e-07)
# erfinv(t) / t in sqrt(2 - log(1 - t^2)) - 3, for every float32 |t| < 1
_ERFINV = (
    *(2.4797716, 1.1234192, -0.022897238, -0.011198059, 0.019248879, -0.013840125, 0.0045744437),
    *(0.002363708, -0.0033049495, 0.0003070304, 0.0008632945, -0.00011448539, -0.00010364073),
)
# lgamma(t + 2) / (t (t + 1)), |t| < 1
_LGAMMA = (
    *(0.42278433, -0.10031768, 0.032965593, -0.0123767415, 0.0049917162, -0.0021484112),
    *(0.0009439765, -0.00031934102, 0.00013092993, -0.00015882366, 7.8073295e-05),
)
# lgamma(t) - (t - 1/2) (log t - 1) in 1 / t, t > 3
_STIRLING = (0.4189374, 0.083356634, -0.00015679345, -0.0024052833)
# digamma(t) - log t and t trigamma(t) in 1 / t, t > 1
_DIGAMMA = (0, -0.5000028, -0.08326389, -0.0005845795, 0.010667525, -0.004869686, 0.0008377305)
_TRIGAMMA = (1, 0.5000074, 0.16644633, 0.002208066, -0.043748464, 0.025487302, -0.0054666786)

# Sums whose leading parts have so few digits that their multiples are exact, even without a fused multiply-add.
# All parts are positive, which keeps the sign of sin(-0).
_LN2_PARTS = (2839 / 2**12, math.log(2) - 2839 / 2**12)
_HALF_PI_PARTS = (3216 / 2**11, 4058 / 2**23, math.pi / 2 - 3216 / 2**11 - 4058 / 2**23)
_LARGEST_REDUCIBLE_ANGLE = 2**12 * math.pi / 2

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_BITS_OF_SQRT_HALF = 0x3F3504F3


def _reduce(x: Term, step: tuple[float, ...], offset: int) -> tuple[Term, Term]:
    """(n + offset in the low bits of an int32, x - n * step), for the nearest multiple of the sum of `step`."""
    rounder = 1.5 * 2**_MANTISSA_BITS + offset  # floats of this size are whole numbers
    rounded = x.times_plus(1 / sum(step), rounder)
    n = rounded - rounder
    for part in step:
        x = n.times_plus(-part, x)
    return rounded.viewed_as("int32"), x


def _power_of_two(biased_exponent: Term) -> Term:
    return (biased_exponent << _MANTISSA_BITS).viewed_as("float32")


def _exp(x: Term) -> Term:
    exponents, rest = _reduce(x.clipped(-110, 89), _LN2_PARTS, 2 * _EXPONENT_BIAS)
    half = exponents >> 1  # two factors reach the denormals and the largest floats, which one cannot
    return rest.polynomial(_EXP) * _power_of_two(half) * _power_of_two(exponents - half)


def _expm1(x: Term) -> Term:
    exponent, rest = _reduce(x.clipped(-20, 89), _LN2_PARTS, _EXPONENT_BIAS - 1)
    half_power = _power_of_two(exponent)  # the whole power overflows before the result does
    half = half_power.times_plus(rest * rest.polynomial(_EXPM1), half_power - 0.5)
    return (half + half).unless(abs(x) < 2**-25, x)


def _sigmoid(x: Term) -> Term:
    return 1 / (1 + (_exp(-x) if x.vector.dtype == "float32" else from_c_library("exp", -x)))


def _tanh(x: Term) -> Term:
    """With |x| = n ln 2 / 2 + t and tanh t = q / p, it is m / (m + p - q), where m = (2^n - 1) (p + q) / 2 + q.

    Neither m nor p - q is negative, so no rounding takes the quotient above 1.
    """
    exponent, t = _reduce(abs(x).at_most(10), (math.log(2) / 2,), _EXPONENT_BIAS - 1)
    square = t * t
    p, q = square.times_plus(6, 15), t * (square + 15)  # Lambert's continued fraction
    m = (_power_of_two(exponent) - 0.5).times_plus(p + q, q)
    return (m / (m + (p - q))).with_sign_of(x)


def _log(x: Term, may_be_denormal: bool = True) -> Term:
    bits = x.viewed_as("int32")
    if may_be_denormal:
        scaled = (x * 2**_MANTISSA_BITS).viewed_as("int32") - (_MANTISSA_BITS << _MANTISSA_BITS)
        bits = bits.unless(x < 2**-126, scaled)
    bits -= _BITS_OF_SQRT_HALF  # so that the mantissa lies around 1
    t = ((bits & (2**_MANTISSA_BITS - 1)) + _BITS_OF_SQRT_HALF).viewed_as("float32") - 1
    result = (bits >> _MANTISSA_BITS).to("float32").times_plus(math.log(2), t * t.polynomial(_LOG))
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return special.unless((x > 0) & (x < math.inf), result)


def _log1p(x: Term) -> Term:
    """log(1 + x) / x varies so slowly that it can be taken where 1 + x was rounded to."""
    finite = x.at_most(2**30)
    rounded = (1 + finite) - 1
    return (_log(1 + x, may_be_denormal=False) * (finite / rounded)).unless(rounded.equals(0), x)


def _atanh(x: Term) -> Term:
    size = abs(x)
    return (0.5 * _log1p((size + size) / (1 - size))).with_sign_of(x)


def _sine(name: str, quarter_turns_ahead: int, x: Term) -> Term:
    quadrant, t = _reduce(x, _HALF_PI_PARTS, quarter_turns_ahead)
    square = t * t
    value = square.polynomial(_COS).unless((quadrant & 1).equals(0), t * square.polynomial(_SIN))
    signed = (value.viewed_as("int32") ^ ((quadrant & 2) << 30)).viewed_as("float32")
    return signed.unless_rarely(abs(x) > _LARGEST_REDUCIBLE_ANGLE, lambda: from_c_library(name, x))


def _first_quadrant_angle(slope_or_inverse: Term, is_inverse: Term) -> Term:
    angle = slope_or_inverse * (slope_or_inverse * slope_or_inverse).polynomial(_ATAN)
    return angle.unless(is_inverse, math.pi / 2 - angle)


def _atan(x: Term) -> Term:
    size = abs(x)
    steep = size > 1
    return _first_quadrant_angle(size.unless(steep, 1 / size), steep).with_sign_of(x)


def _atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = rise.unless(steep, run) / run.unless(steep, rise)
    slope = slope.unless(rise.equals(run), rise.unless(rise > 0, 1))  # 0 / 0 counts as 0, and inf / inf as 1
    angle = _first_quadrant_angle(slope, steep)
    return angle.unless(x.viewed_as("int32") < 0, math.pi - angle).with_sign_of(y)


def _small_arc(x: Term) -> tuple[Term, Term]:
    """(Whether |x| > 1/2, acos |x| / 2 if so and asin |x| if not)."""
    size = abs(x)
    outer = size > 0.5
    square = (x * x).unless(outer, size.times_plus(-0.5, 0.5))
    return outer, size.unless(outer, square.intrinsic("sqrt")) * square.polynomial(_ASIN)


def _asin(x: Term) -> Term:
    outer, arc = _small_arc(x)
    return arc.unless(outer, arc.times_plus(-2, math.pi / 2)).with_sign_of(x)


def _acos(x: Term) -> Term:
    outer, arc = _small_arc(x)
    return (math.pi / 2 - arc.with_sign_of(x)).unless(outer, (arc + arc).unless(x < 0, arc.times_plus(-2, math.pi)))


def _erf(x: Term) -> Term:
    return _tanh(x * (x * x).at_most(16).polynomial(_ERF))


def _erfinv(x: Term) -> Term:
    gap = (1 - x) * (1 + x)
    t = (2 - _log(gap, may_be_denormal=False)).intrinsic("sqrt") - 3
    return x * t.polynomial(_ERFINV).unless(gap.equals(0), math.inf)


def _lgamma(x: Term) -> Term:
    log, below_one = _log(x), x < 1  # there, lgamma(x) = lgamma(x + 1) - log x
    from_one = (x - 1).unless(below_one, x)
    from_two = from_one - 1
    small = from_one.times_plus(from_two * from_two.polynomial(_LGAMMA), 0)  # adding 0 turns -0 into 0
    large = (x - 0.5).times_plus(log - 1, (1 / x).polynomial(_STIRLING))
    result = small.unless(below_one, small - log).unless(x > 3, large)

    def reflected() -> Term:
        """Not the C library's own, which on Windows loses digits near the poles."""
        near = from_c_library("log", math.pi / abs(from_c_library("sin", _angle_from_pole(x))))
        whole = near - from_c_library("lgamma", 1 - x.to("float64"))
        return whole.to("float32").unless(x.equals(-math.inf), math.inf)

    return result.unless_rarely(x < 0, reflected)


def _angle_from_pole(x: Term) -> Term:
    """pi times the way from the nearest whole number, in float64 since the reflections below cancel digits."""
    return (x - x.intrinsic("rint")).to("float64") * math.pi


def _digamma(x: Term) -> Term:
    negative = x < 0
    positive = x.unless(negative, 1 - x)
    following = positive + 1
    result = _log(following, may_be_denormal=False) + ((1 / following).polynomial(_DIGAMMA) - 1 / positive)

    def reflected() -> Term:
        angle = _angle_from_pole(x)
        return result - (math.pi / from_c_library("tan", angle.unless(angle.equals(0), math.nan))).to("float32")

    return result.unless_rarely(negative, reflected)


def _trigamma(x: Term) -> Term:
    negative = x < 0
    positive = x.unless(negative, 1 - x)
    inverse, following_inverse = 1 / positive, 1 / (positive + 1)
    result = inverse.times_plus(inverse, following_inverse * following_inverse.polynomial(_TRIGAMMA))

    def reflected() -> Term:
        root = math.pi / from_c_library("sin", _angle_from_pole(x))
        return (root * root).to("float32") - result

    return result.unless_rarely(negative, reflected)


_FLOAT32_FORMULAS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "sin": partial(_sine, "sin", 0),
    "cos": partial(_sine, "cos", 1),
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
    "atan2": _atan2,
    "atanh": _atanh,
    "erf": _erf,
    "erfinv": _erfinv,
    "lgamma": _lgamma,
    "digamma": _digamma,
    "trigamma": _trigamma,
}
_FLOAT64_FORMULAS: dict[str, Callable[..., Term]] = {"sigmoid": _sigmoid}
_WITHOUT_FORMULA = ("tan", "sinh", "cosh", "asinh", "acosh", "erfc", "pow", "fmod")


def _emit(name: str, code: Code, *operands: Vector) -> Vector:
    formulas = _FLOAT32_FORMULAS if operands[0].dtype == "float32" else _FLOAT64_FORMULAS
    formula = formulas.get(name, partial(from_c_library, name))
    return formula(*(Term(code, operand) for operand in operands)).vector


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    name: partial(_emit, name) for name in (*_FLOAT32_FORMULAS, *_WITHOUT_FORMULA)
}
FLOAT32_ONLY: set[str] = {"erfinv", "digamma", "trigamma"}  # the C library has none of these
