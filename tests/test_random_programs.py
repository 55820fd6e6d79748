"""Random programs against PyTorch, on inputs that their recordings never saw."""

import itertools
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from compiling import Compiled, recorded

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture.compiler import kernels
from a2c_runtime.capture.draws import Draws

ROWS = 1, 2, 7, 16, 32, 32, 33, 40, 48, 48, 64, 64, 65, 100, 130, 257, 600, 4200, 9001
WIDTHS = 1, 2, 3, 4, 8, 12, 16, 17, 32, 48, 64
STEPS = []


class Build:
    """One program's choices and tensors. Each step takes a matrix, and gives one with as many rows."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.pick = self.random.choice
        self.rows = self.pick(ROWS)
        self.dtype = self.pick([torch.float32, torch.float64, torch.float64])  # in which rounding hides nothing
        self.parameters, self.state, self.switches = [], [], []
        self.width = self.inputs = self.pick(WIDTHS)
        self.steps = []
        for make in [layer, *self.random.choices(STEPS, k=self.random.randint(1, 6))]:
            self.steps.append((make.__name__, make(self)))
        self.loss, self.update = self.pick(LOSSES), self.pick(UPDATES)
        self.differentiates, self.shown = self.random.random() < 0.8, self.random.randrange(len(self.steps))

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=self.dtype)

    def parameter(self, *shape):
        self.parameters.append((self.randn(*shape) / shape[-1] ** 0.5).requires_grad_())
        return self.parameters[-1]

    def buffer(self, *shape):
        self.state.append(self.randn(*shape).abs())
        return self.state[-1]

    def divisor(self, number):
        return self.pick([n for n in range(1, 9) if number % n == 0])

    def arguments(self):
        picks = torch.randint(self.rows, (self.rows,), generator=self.generator)
        return self.randn(self.rows, self.inputs), picks

    def __call__(self, x, picks):
        self.picks, self.earlier = picks, []
        with torch.set_grad_enabled(self.differentiates):
            for _, apply in self.steps:
                self.earlier.append(x := apply(x))
            loss = self.loss(x, self.parameters)
        results = [y.detach().clone() for y in (self.earlier[self.shown], loss)]
        if not self.differentiates:
            return results, x
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        with torch.no_grad():
            self.update(self.parameters, gradients)
        return results, gradients


def step(make):
    STEPS.append(make)
    return make


@step
def layer(b):
    before, b.width = b.width, b.pick(WIDTHS)
    weight, bias = b.parameter(b.width, before), b.pick([True, True, False]) and b.parameter(b.width)
    linear = b.pick([F.linear, F.linear, lambda x, w, c: (w @ x.T).T + (0 if c is None else c)])
    activation = b.pick([torch.tanh, torch.tanh, F.silu, torch.sin, lambda x: x])
    return lambda x: activation(linear(x, weight, None if bias is False else bias))


@step
def elementwise(b):
    gain = b.parameter(b.width)
    return b.pick(
        [
            lambda x: x * gain + x.cos(),
            lambda x: F.softplus(x) - x.sigmoid() * gain.exp(),
            lambda x: torch.where(b.picks[:, None] % 2 == 0, x, gain),
            lambda x: x + b.earlier[0][:, :1] * b.earlier[-1].mean(1, keepdim=True),
            lambda x: x * torch.arange(len(x))[:, None].div(len(x)),
            lambda x: x + gain.square().sum().sqrt(),
            lambda x: gain.expand_as(x) + x[:1],
        ]
    )


@step
def within_rows(b):
    gain = b.parameter(b.width)
    return b.pick(
        [
            lambda x: x.softmax(1),
            lambda x: x.log_softmax(1),
            lambda x: F.layer_norm(x, gain.shape, gain, gain) if len(gain) > 3 else x,
            lambda x: x.cumsum(1) / len(gain),
            lambda x: x.flip(1) + x.roll(1, 1),
            lambda x: x - x.logsumexp(1, keepdim=True),
            lambda x: torch.cat([x[:, 1::2], x[:, ::2]], 1),
            lambda x: (x[:, :, None] * x[:, None, :4]).tanh().mean(2),
            lambda x: torch.stack([x, x * gain]).sum(0),
            lambda x: F.pad(x, (2, -1))[:, 1:],
        ]
    )


@step
def across_rows(b):
    shift = b.pick([1, -3, 16])
    return b.pick(
        [
            lambda x: x - x.mean(0),
            lambda x: (x - x.mean()) / (x.std(correction=0) + 1) if x.numel() > 1 else x,
            lambda x: x / (x.var(0, correction=0) + 1),
            lambda x: x.softmax(0) * len(x) ** 0.5,
            lambda x: x - x.logsumexp(0),
            lambda x: x.cumsum(0) / len(x),
            lambda x: x / len(x) + x,
            lambda x: x.flip(0) + x / 2,
            lambda x: x.roll(shift, 0) - x / 2,
            lambda x: torch.cat([x[1:] - x[:-1], x[:1]]),
            lambda x: torch.cat([x[1::2], x[::2]]),
            lambda x: x + x[-1] * x[len(x) // 2],
            lambda x: x @ (x.T @ x).tanh() / x.shape[1],
            lambda x: (x @ x.T).softmax(1) @ x if len(x) < 300 else x,
            lambda x: x + (x @ x.T).tanh().mean(0)[:, None] if len(x) < 300 else x,
            lambda x: x + x.T if len(x) == x.shape[1] else x.T.contiguous().sin().T,
            lambda x: (x @ x).tanh() if len(x) == x.shape[1] else x.T.reshape(x.shape),
            lambda x: x + x.mean(1) if len(x) == x.shape[1] else x.reshape(x.shape[::-1]).T,
        ]
    )


@step
def extremes(b):
    """In float32, rounding could choose another element."""
    choices = [
        lambda x: x - x.amax(0),
        lambda x: x + x.max(),
        lambda x: x * x.min(1, keepdim=True).values.tanh(),
        lambda x: x + x.max(0).values,
        lambda x: x.relu() + x.clamp(-0.3, 0.3),
        lambda x: x.sort(0).values,
        lambda x: x.sort(1).values + x,
        lambda x: x + x.topk(1, 1).values,
        lambda x: x.cummax(0).values,
        lambda x: x.T.cummax(0).values.T,
    ]
    choice, ties = b.pick(choices), b.randn(b.rows, b.width)
    return lambda x: choice(x + ties) if b.dtype is torch.float64 else x


@step
def reshaped(b):
    groups, parts = b.divisor(b.rows), b.divisor(b.width)
    small = b.parameter(b.width // parts, b.width // parts)
    return b.pick(
        [
            lambda x: (x.reshape(-1, len(small)) @ small).tanh().reshape(x.shape),
            lambda x: F.linear(x.unflatten(1, (parts, -1)), small, small[0]).flatten(1),
            lambda x: (x.unflatten(1, (parts, -1)).transpose(0, 1) @ small).transpose(0, 1).flatten(1),
            lambda x: (small @ x.reshape(-1, len(small)).T).T.reshape(x.shape),
            lambda x: x.reshape(groups, -1, x.shape[1]).softmax(0).flatten(0, 1),
            lambda x: x.reshape(-1, groups, x.shape[1]).cumsum(1).flatten(0, 1),
            lambda x: x.reshape(groups, -1, x.shape[1]).transpose(0, 1).reshape(x.shape),
            lambda x: x.flatten().sin().roll(1).view(x.shape),
            lambda x: x.repeat(2, 1).sin().view(2, *x.shape).mean(0),
            lambda x: x.repeat(2, 1).sin().view(len(x), 2, -1).mean(1),
            lambda x: x.repeat_interleave(3, 0).cos()[1::3],
            lambda x: torch.cat([x, -x]).exp().log1p().chunk(2)[1],
            lambda x: (y := x.unflatten(1, (parts, -1))).bmm(y.mT).softmax(2).bmm(y).flatten(1),
        ]
    )


@step
def indexed(b):
    table, width = b.parameter(b.pick([3, 20, b.rows]), b.width), b.width
    return b.pick(
        [
            lambda x: x[b.picks] + x,
            lambda x: x * x.gather(1, b.picks[:, None] % width).tanh(),
            lambda x: x + x[torch.arange(len(x)), b.picks % width][:, None],
            lambda x: x + F.embedding(b.picks % len(table), table),
            lambda x: x * table[b.picks % len(table)],
            lambda x: x.index_add(0, b.picks, x.sin()),
            lambda x: torch.zeros_like(x).index_add(0, b.picks, x),
            lambda x: x.scatter(1, b.picks[:, None] % width, 0.5),
            lambda x: x.gather(0, (b.picks[:, None] + torch.arange(width)) % len(x)),
            lambda x: x + x.T[b.picks % width, b.picks][:, None],
            lambda x: x * F.one_hot(b.picks % width, width),
            lambda x: x + table.T[:, b.picks % len(table)].T,
        ]
    )


@step
def batch_norm(b):
    tensors = b.buffer(b.width), b.buffer(b.width), b.parameter(b.width), b.parameter(b.width)
    training = b.rows > 2 and b.pick([True, True, False])
    return lambda x: F.batch_norm(x, *tensors, training=training, eps=0.1)


@step
def switched_on_later(b):
    b.switches.append(weight := torch.zeros((), dtype=b.dtype))
    term = b.pick([lambda x: x.mean(0), lambda x: x.flip(0), lambda x: x.square().mean()])
    return lambda x: x + weight * term(x)


@step
def assigned(b):
    rows, columns = (b.pick([slice(None), slice(1, None), slice(None, None, 2), slice(-1, None), 0]) for _ in range(2))

    def apply(x):
        y = x.clone()
        early_view = y.T[:1]
        y[rows, columns] = x[rows, columns].sin()
        y[:, -1].mul_(0.5)
        return y + early_view.T

    return apply


@step
def remembered(b):
    flat, kept = b.buffer(3 * b.width), b.buffer(b.rows, b.width)
    first, second, square = flat[: 2 * b.width], flat[b.width :], b.buffer(b.width, b.width)
    change = b.pick(
        [
            lambda x: kept.copy_(x),
            lambda x: kept.lerp_(x, 0.3),
            lambda x: kept.add_(kept.flip(0) * x),
            lambda x: kept[:, 0].copy_(x[:, -1]),
            lambda x: kept.copy_(kept @ square),
            lambda x: square.copy_(square.T + x.mean(0)),
            lambda x: square.addmm_(x.T, x, alpha=1 / len(x)),
            lambda x: (flat.mul_(0.5), first.add_(x.mean()), second.mul_(first.flip(0))),
            lambda x: flat.copy_(flat.roll(1)),
            lambda x: flat.view(3, -1)[1].copy_(x[0]),
        ]
    )

    def apply(x):
        old = kept * 1 + square[0] + flat[1 : 1 + x.shape[1]]
        change(x.detach())
        return x + (old - kept).tanh() + second[-x.shape[1] :].sin()

    return apply


@step
def in_torch(b):
    matrix = b.parameter(b.width, b.width)
    identity = torch.eye(b.width, dtype=b.dtype)
    return b.pick(
        [
            lambda x: x @ torch.linalg.inv(matrix @ matrix.T + identity),
            lambda x: torch.linalg.solve(x.T @ x / len(x) + identity, x.T).T,
            lambda x: x.logcumsumexp(1),
            lambda x: torch.special.i0e(x.T).T + x,
        ]
    )


@step
def drawn(b):
    return b.pick(
        [
            lambda x: x * F.dropout(torch.ones(x.shape), 0.3),
            lambda x: F.dropout(x, 0.3),
            lambda x: x + torch.randn(x.shape),
            lambda x: x * torch.rand(x.shape[1]) + torch.rand(len(x), 1),
            lambda x: x + torch.rand(x.shape[::-1]).T,
            lambda x: x[torch.randperm(len(x))] + torch.rand(()),
        ]
    )


LOSSES = [
    lambda x, parameters: x.sin().mean(),
    lambda x, parameters: x.sin().sum() + 0.1 * sum(p.square().sum() for p in parameters),
    lambda x, parameters: x.tanh().sum(1).square().mean(),
    lambda x, parameters: x.mean(0).cos().sum() + x[0, 0],
]
UPDATES = [
    lambda parameters, gradients: None,
    lambda parameters, gradients: [p.sub_(g.tanh(), alpha=0.1) for p, g in zip(parameters, gradients, strict=True)],
    lambda parameters, gradients: torch._foreach_add_(parameters, gradients, alpha=-1 / 64),
]


def check(seed):
    """Returns whether the program had tiles."""
    build = Build(seed)
    example = build.arguments()
    replays = [Compiled(build, *example, threads=threads) for threads in (1, 3)]
    for switch in build.switches:
        switch.fill_(1)
    state, arguments = [x.detach() for x in (*build.parameters, *build.state)], build.arguments()
    start, outcomes = [x * 1.1 for x in state], []
    for run in (*replays, lambda *given: eagerly(build, given)):
        torch._foreach_copy_(state, start)
        torch.manual_seed(seed)
        results = run(*arguments)
        assert results is not None
        outcomes.append([x.clone() for x in (*leaves(results), *state)])
    alone, threaded, expected = outcomes
    torch.testing.assert_close(threaded, alone, rtol=0, atol=0, equal_nan=True)
    names = [name for name, _ in build.steps]
    tolerance = 2e-3 if build.dtype is torch.float32 else 1e-4 if "drawn" in names else 1e-8
    for got, wanted in zip(alone, expected, strict=True):
        scale = 1 + wanted.abs().max().item()
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{names}: {text}")
    return replays[0].is_tiled


def eagerly(function, arguments):
    with Draws():
        return function(*arguments)


@pytest.mark.parametrize(
    "first", [*range(0, 60, 20), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 3000, 20))]
)
def test_random_programs_agree_with_pytorch(first):
    tiled = []
    for seed in range(first, first + 20):
        print("seed", seed)
        tiled.append(check(seed))
    assert sum(tiled) >= 8


def small_chain(depth):
    """A weight that any stage may work out for itself, through many views."""
    weight = torch.randn(6, 6)

    def function(x):
        w = weight
        for n in range(depth):
            w = w.flip(0).T.reshape(4, 9).flip(1).reshape(6, 6)
            w = w.sin() if n % 8 == 0 else w
        return x @ w

    return function


def long_formula(depth):
    def function(x):
        for _ in range(depth):
            x = x * 0.99 + 0.01
        return x

    return function


def many_stages(depth):
    def function(x):
        for _ in range(depth // 4):
            x = (x - x.mean(0) / 2).tanh() + 0.1
        return x

    return function


def many_heads(count):
    """The loss of a MultiDiscrete policy, and an update of each head."""
    heads = [torch.randn(2 + n % 3, 6).requires_grad_() for n in range(count // 4)]

    def function(x):
        picks = (x[:, :1] > 0).long()
        loss = sum(F.linear(x, head).log_softmax(1).gather(1, picks) for head in heads).mean()
        return torch.autograd.grad(loss, heads)

    return function


LONG_PROGRAMS = small_chain, long_formula, many_stages, many_heads


@pytest.mark.parametrize(
    "make", [small_chain, long_formula, *(pytest.param(x, marks=pytest.mark.slow) for x in (many_stages, many_heads))]
)
def test_long_programs(make):
    torch.manual_seed(0)
    function, x = make(800), torch.randn(64, 6)
    replay = Compiled(function, torch.randn(64, 6))
    assert replay.torch_calls == []
    torch.testing.assert_close(replay(x), leaves(function(x)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", LONG_PROGRAMS)
def test_planning_grows_no_faster_than_the_program(make, monkeypatch):
    monkeypatch.setattr(kernels, "object_file", lambda *_: b"")

    def python_calls(size):
        program, count = recorded(make(size), torch.randn(64, 6))[0], itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            kernels.make_plan(program, 1, [], 16)
        finally:
            sys.setprofile(None)
        return next(count)

    assert python_calls(128) < 4.5 * python_calls(32)


@pytest.mark.parametrize(
    "use", [lambda y: y @ y, lambda y: y @ y.T, lambda y: (y.T @ y, y.T + 1), lambda y: (y.T.T @ y.T, y.T @ y.T)]
)
@pytest.mark.parametrize("size", [12, 48])
def test_a_layers_output_on_both_sides_of_a_product(use, size):
    weight, x = torch.randn(size, size), torch.randn(size, size)

    def function(x):
        return use((x @ weight).tanh())

    torch.testing.assert_close(Compiled(function, x + 1)(x), leaves(function(x)), rtol=1e-4, atol=1e-4)


def test_a_draw_that_is_left_to_torch_fills_memory_in_the_recorded_order():
    def function(x):
        return F.dropout(x.T.sin(), 0.5)

    x = torch.randn(5, 7, dtype=torch.float64)
    replay = Compiled(function, x)
    torch.manual_seed(0)
    (got,) = replay(x)
    torch.manual_seed(0)
    torch.testing.assert_close(got, function(x))
