"""Exact draws from the common distributions, with NumPy's parameters, in scalar code for Python, Numba and CUDA."""

import math

import numpy as np

from a2c_runtime.envs.native.rng import integer, normal, uniform

FEW_TRIALS = 16  # which are quicker to flip one by one
SMALL_MEAN = 10.0  # of a Poisson count; transformed rejection holds only from here up


def bernoulli(rng: np.ndarray, p: float) -> bool:
    return uniform(rng, 0.0, 1.0) < p


def exponential(rng: np.ndarray, scale: float) -> float:
    """`scale` is the mean."""
    return -scale * math.log(1.0 - uniform(rng, 0.0, 1.0))


def lognormal(rng: np.ndarray, mean: float, sigma: float) -> float:
    """`mean` and `sigma` are those of its logarithm."""
    return math.exp(normal(rng, mean, sigma))


def weibull(rng: np.ndarray, shape: float) -> float:
    return exponential(rng, 1.0) ** (1.0 / shape)


def triangular(rng: np.ndarray, left: float, mode: float, right: float) -> float:
    along = uniform(rng, 0.0, right - left)
    if along < mode - left:
        return left + math.sqrt(along * (mode - left))
    return right - math.sqrt((right - left - along) * (right - mode))


def gamma(rng: np.ndarray, shape: float, scale: float) -> float:
    return scale * math.exp(_log_gamma(rng, shape))


def beta(rng: np.ndarray, a: float, b: float) -> float:
    log_odds = _log_gamma(rng, a) - _log_gamma(rng, b)
    odds = math.exp(-abs(log_odds))
    return (1.0 if log_odds > 0.0 else odds) / (1.0 + odds)


def _log_gamma(rng: np.ndarray, shape: float) -> float:
    """Marsaglia and Tsang's method. The logarithm, since a draw with a small shape can underflow."""
    if not 0.0 < shape < math.inf:
        raise ValueError("gamma, beta and negative_binomial need shapes above 0")
    boost = -exponential(rng, 1.0 / shape) if shape < 1.0 else 0.0
    d = shape + (2.0 / 3.0 if shape < 1.0 else -1.0 / 3.0)
    while True:
        x = normal(rng, 0.0, 1.0)
        v = (1.0 + x / math.sqrt(9.0 * d)) ** 3
        if v > 0.0 and -exponential(rng, 1.0) < 0.5 * x * x + d * (1.0 - v + math.log(v)):
            return math.log(d * v) + boost


def poisson(rng: np.ndarray, mean: float) -> int:
    if not 0.0 <= mean < 1e15:
        raise ValueError("poisson needs a mean between 0 and 1e15")
    if mean < SMALL_MEAN:
        count, chance, left = 0, math.exp(-float(mean)), uniform(rng, 0.0, 1.0)
        while left >= chance > 0.0:
            left -= chance
            count += 1
            chance *= mean / count
        return count
    b = 0.931 + 2.53 * math.sqrt(float(mean))  # Hörmann's transformed rejection
    a = -0.059 + 0.02483 * b
    while True:
        u, v = uniform(rng, -0.5, 0.5), 1.0 - uniform(rng, 0.0, 1.0)
        edge = max(0.5 - abs(u), 1e-9)
        count = int(math.floor((2.0 * a / edge + b) * u + mean + 0.43))  # noqa: RUF046  a float on CUDA
        if edge >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2.0):
            return count
        if count >= 0 and (edge >= 0.013 or v <= edge):
            height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
            if math.log(height) <= count * math.log(float(mean)) - mean - math.lgamma(count + 1.0):
                return count


def binomial(rng: np.ndarray, n: int, p: float) -> int:
    if not (n >= 0 and 0.0 <= p <= 1.0):
        raise ValueError("binomial needs n of 0 or more, and p between 0 and 1")
    count, trials, chance = 0, int(n), p * 1.0
    while trials > FEW_TRIALS:  # the median of so many uniform draws is a beta draw, and settles half of them
        rank = (trials + 1) // 2
        median = beta(rng, rank * 1.0, trials + 1.0 - rank)
        if median < chance:
            count, trials, chance = count + rank, trials - rank, (chance - median) / (1.0 - median)
        else:
            trials, chance = rank - 1, chance / median
    for _ in range(trials):
        count += 1 if bernoulli(rng, chance) else 0
    return count


def geometric(rng: np.ndarray, p: float) -> int:
    """The trials up to and including the first success."""
    if not 0.0 < p <= 1.0:
        raise ValueError("geometric needs p above 0 and at most 1")
    return 1 if p == 1.0 else 1 + int(exponential(rng, -1.0 / math.log1p(-float(p))))


def negative_binomial(rng: np.ndarray, n: float, p: float) -> int:
    """The failures before the nth success."""
    return poisson(rng, gamma(rng, n, (1.0 - p) / p))


def choice(rng: np.ndarray, weights: np.ndarray) -> int:
    """An index, with a chance in proportion to its weight."""
    total, last = 0.0, -1
    for i in range(len(weights)):
        if not weights[i] >= 0:
            raise ValueError("choice needs weights of 0 or more")
        if weights[i] > 0:
            total, last = total + weights[i], i
    if last < 0:
        raise ValueError("choice needs a weight above 0")
    left = uniform(rng, 0.0, total)
    for i in range(last):
        left -= weights[i]
        if left < 0.0:
            return i
    return last


def shuffle(rng: np.ndarray, values: np.ndarray) -> None:
    """In place, for an array with one axis."""
    for i in range(len(values) - 1, 0, -1):
        other = integer(rng, 0, i + 1)
        values[i], values[other] = values[other], values[i]
