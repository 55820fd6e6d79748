"""Every operation that is compiled, with its gradient, against PyTorch on PyTorch's own samples and at the extremes."""

import math
import random
import re
import warnings
from contextlib import suppress
from functools import cache
from itertools import islice

import pytest
import torch
from compiling import Compiled, compiled, recorded
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from a2c_runtime.capture.compiler.code import TYPES
from a2c_runtime.capture.compiler.rules import RULES
from a2c_runtime.capture.compiler.translation import DECOMPOSED, Translation, _base_name, dtype_name
from a2c_runtime.capture.program import NotCapturable

POINTWISE = """abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
bitwise_or bitwise_xor ceil clamp clamp_max clamp_min copysign cos cosh digamma div eq erf erfc erfinv exp exp2 expm1
floor floor_divide fmax fmin fmod frac ge gt hypot isfinite isinf isnan isneginf isposinf le lerp lgamma log log10 log1p
log2 logaddexp logical_and logical_not logical_or logical_xor logit lt maximum minimum mul nan_to_num ne neg polygamma
pow reciprocal remainder round rsqrt rsub sgn sigmoid sign sin sinh sqrt square sub tan tanh trunc xlogy""".split()
OTHERS = """addmm all amax amin any arange argmax argmin baddbmm bmm cat clone constant_pad_nd cumprod cumsum diag
diag_embed diagonal dot expand eye fill flip full full_like gather index_add index_copy index_fill index_put
index_select linalg.vector_norm linspace log_softmax logsumexp masked_fill matmul max mean min mm mv native_batch_norm
native_layer_norm new_full new_ones new_zeros ones ones_like permute prod repeat reshape roll scalar_tensor scatter
scatter_add select select_scatter slice slice_scatter softmax split split_with_sizes squeeze stack std std_mean sum t
transpose tril triu unbind unfold unsafe_split unsqueeze var var_mean view where zero_ zeros zeros_like __getitem__
double long bool torch.ops.aten._safe_softmax.default""".split()
LAYERS = """batch_norm binary_cross_entropy binary_cross_entropy_with_logits cross_entropy embedding glu layer_norm
linear nll_loss prelu""".split()
ACTIVATIONS = """celu elu gelu hardsigmoid hardswish hardtanh huber_loss leaky_relu logsigmoid mish mse_loss relu selu
silu smooth_l1_loss softplus threshold""".split()
NAMES = {*POINTWISE, *OTHERS, *(f"nn.functional.{name}" for name in LAYERS + ACTIVATIONS)}
NOT_FOR_REAL_CPU = "complex", "without_cudnn"
OPERATIONS = {op.full_name: op for op in op_db if op.name in NAMES and op.variant_test_name not in NOT_FOR_REAL_CPU}

DECLINES = re.compile(
    "an empty tensor|rounding to decimals|polygamma beyond the first|a norm of order .*"
    "|(erfinv|digamma|trigamma|hypot) of float64|pow of int64|a product of integers|a large batched product"
    "|a range with tensors for ends|a scatter with a reduction|indexing by a mask|no rule for nll_loss2d_.*"
)
EXTREMES = [0.0, -0.0, 1e-30, -1e-8, 0.1, 0.5, 1, -1, 2, -3, 18, -18, 100, -100, 1e10, -1e30]
EXTREMES += [math.inf, -math.inf, math.nan]
LARGEST_SAMPLE = 20_000
UNRELIABLE = {  # the inputs at which torch's own kernels disagree with each other, or with exact arithmetic
    **dict.fromkeys(("elu", "celu", "selu", "hardtanh", "hardswish"), torch.isnan),
    **dict.fromkeys(("fmod", "remainder"), lambda x: x.abs() > 1e8),
    **dict.fromkeys(("digamma", "polygamma"), lambda x: (x < 0) & ((x < -10) | ((x - x.round()).abs() < 0.1))),
    "gelu": lambda x: x.abs() > 1e38,
    "logit": lambda x: x == 0,
}
WORK_ON_EACH = {*(x for x in POINTWISE if "bitwise" not in x), *(f"nn.functional.{name}" for name in ACTIVATIONS)}
SHOW_ONE_EXTREME = """amax amin argmax argmin cumsum linalg.vector_norm log_softmax logsumexp max mean min mm softmax
std sum var""".split()


class Case:
    """One sample, as a function of its tensors that gives the results and their gradients."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.form = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        self.tracked = [x.requires_grad for x in tensors]
        self.tensors = self.where_torch_is_reliable([x.detach() for x in tensors])

    def __call__(self, tensors):
        tensors = [x.clone().requires_grad_(tracked) for x, tracked in zip(tensors, self.tracked, strict=True)]
        remaining = iter(tensors)
        given = [next(remaining) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = tree_unflatten(given, self.form)
        results = tree_flatten(self.op.op(first, *args, **kwargs))[0]
        smooth, sources = ([x for x in group if x.requires_grad] for group in (results, tensors))
        weights = [torch.linspace(0.5, 1.5, x.numel(), dtype=x.dtype).view(x.shape) for x in smooth]
        gradients = torch.autograd.grad(smooth, sources, weights, materialize_grads=True) if smooth else []
        return [x.detach() for x in (*results, *gradients)]

    def where_torch_is_reliable(self, tensors):
        is_unreliable = UNRELIABLE.get(self.op.name.removeprefix("nn.functional."))
        if not is_unreliable or not tensors[0].is_floating_point():
            return tensors
        return [tensors[0].masked_fill(is_unreliable(tensors[0]), 0.25), *tensors[1:]]

    def is_usable(self):
        if any(x.numel() > LARGEST_SAMPLE or dtype_name(x.dtype) not in TYPES for x in self.tensors):
            return False
        try:
            plain = all(x.layout is torch.strided and dtype_name(x.dtype) in TYPES for x in self(self.tensors))
            return plain and bool(recorded(self, self.tensors))
        except (NotCapturable, RuntimeError):  # such as a mask for an index, or a gradient that is not implemented
            return False


def cases(name, dtype, count):
    op = OPERATIONS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        tracks = dtype.is_floating_point and op.supports_autograd
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=tracks))
        if count > 10:
            with suppress(ValueError):  # some ask for the gradient of an integer
                samples += islice(op.reference_inputs("cpu", dtype, requires_grad=tracks), 300)
        random.Random(0).shuffle(samples)
        samples.sort(key=lambda x: isinstance(x.input, torch.Tensor) and x.input.numel() < 2 and count < 10)
        return list(islice(filter(Case.is_usable, (Case(op, sample) for sample in samples)), count))


def declines(program):
    return set(Translation(program, range(len(program.inputs))).declined.values())


def assert_agree(got, expected):
    assert got is not None
    for n, (x, y) in enumerate(zip(got, expected, strict=True)):
        tolerance = {torch.float32: 1e-4, torch.float64: 1e-6}.get(y.dtype, 0)
        torch.testing.assert_close(
            x, y, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text, n=n: f"result {n}: {text}"
        )


def check_together(group):
    def function(arguments):
        return [x for case, tensors in zip(group, arguments, strict=True) for x in case(tensors)]

    arguments = [case.tensors for case in group]
    with warnings.catch_warnings(action="ignore"):
        replay = Compiled(function, arguments)
        assert [reason for reason in declines(replay.program) if not DECLINES.fullmatch(reason)] == []
        assert_agree(replay(arguments), function(arguments))


@cache
def quick_cases(name):
    whole = cases(name, torch.int64, 1)
    return [*cases(name, torch.float32, 2), *whole]


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_few_samples(name):
    assert quick_cases(name)
    check_together(quick_cases(name))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_many_samples(name, dtype):
    found = cases(name, dtype, 60 if dtype is torch.float32 else 12)
    for start in range(0, len(found), 12):
        check_together(found[start : start + 12])


@pytest.mark.parametrize("name", [name for name, op in OPERATIONS.items() if op.name in WORK_ON_EACH])
def test_every_combination_of_extremes(name):
    case = next(case for case in cases(name, torch.float32, 6) if all(x.is_floating_point() for x in case.tensors))
    values = torch.tensor(EXTREMES if len(case.tensors) < 3 else EXTREMES[::3])
    grid = torch.meshgrid([values] * len(case.tensors), indexing="ij")
    case.tensors = case.where_torch_is_reliable([x.flatten().clone() for x in grid])
    check_together([case])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, op in OPERATIONS.items() if op.name in SHOW_ONE_EXTREME])
def test_one_extreme_among_ordinary_values(name):
    for case in cases(name, torch.float32, 4):
        replay = Compiled(case, case.tensors)
        for extreme in (math.nan, math.inf, -math.inf, 0):
            first = case.tensors[0].clone()
            first[(slice(1),) * first.ndim] = extreme
            assert_agree(replay([first, *case.tensors[1:]]), case([first, *case.tensors[1:]]))


def assigned(x):
    y = x.clone()
    early_view = y[0]
    y[:, 1] = 3
    y[1, :2] = x[:1, 2:]
    return y + early_view


aten = torch.ops.aten
UNSTRIDED = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
WITHOUT_SAMPLES = {
    "shifts": lambda x: (x.mul(99).long() << 3, x.mul(99).long() >> 2),
    "checks": lambda x: (torch._assert_async(x.sum() < 99), x + 1 if (x < 99).all() else x)[1],
    "truth": lambda x: (aten._is_all_true(x > 0), aten._is_any_true(x > 0)),
    "assignment": assigned,
    "views": lambda x: (aten._reshape_alias(x, [12], [1]), *x.unsafe_split_with_sizes([1, 2])),
    "copies": lambda x: (aten.lift_fresh_copy(x), torch.zeros(3, 4).copy_(x[0])),
    "blanks": lambda x: [
        blank.fill_(2) * x
        for blank in (torch.empty(4), torch.empty_like(x), x.new_empty(4), x.new_empty_strided([4], [1]))
    ],
    "strided_blank": lambda x: torch.empty_strided([3, 4], [1, 3]).copy_(x),
    "eye": lambda x: x + torch.eye(3, 4),
    "index_put": lambda x: aten._index_put_impl_(x.clone(), [x.argmax(0) % 3], x[0], True),
    "foreach": lambda x: [*torch._foreach_norm([x, x[0]]), *torch._foreach_addcdiv([x, x], [x, x], [x, x], [2, 3])],
    "convolution": lambda x: torch.conv2d(x.repeat(8, 2, 2, 2), x.view(3, 2, 2, 1), x[:, 0], padding=1),
    "convolution_gradient": lambda x: aten.convolution_backward(
        x.repeat(8, 3, 1, 1), x.repeat(8, 2, 1, 1), x.view(3, 2, 2, 1)[:, :, :1], [3], *UNSTRIDED, [True] * 3
    ),
}


@pytest.mark.parametrize("name", WITHOUT_SAMPLES)
def test_what_torch_has_no_samples_of(name):
    torch.manual_seed(0)
    assert_agree(*compiled(WITHOUT_SAMPLES[name], torch.randn(3, 4)))


def test_every_rule_is_tested(monkeypatch):
    used = set()
    translate = Translation._compiled

    def noting(self, node, operands):
        results = translate(self, node, operands)
        used.add(_base_name(node))
        return results

    monkeypatch.setattr(Translation, "_compiled", noting)
    for name in OPERATIONS:
        for case in quick_cases(name):
            declines(recorded(case, case.tensors)[0])
    for function in WITHOUT_SAMPLES.values():
        declines(recorded(function, torch.randn(3, 4))[0])
    assert {*RULES, *DECOMPOSED} - used == set()


def gradient_of_root(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.relu().sqrt().sum(), x)


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda x: x // 0.1, [1.0], [9.0]),
        (lambda x: torch.div(x, 0.0, rounding_mode="trunc"), [1.0], [math.inf]),
        (torch.log1p, [1e-8], [1e-8]),
        (lambda x: x.amax(0, keepdim=True), [1.0, math.nan, 2.0], [math.nan]),
        (lambda x: torch.nn.functional.softplus(x).log(), [-18.0], [-18.0]),
        (gradient_of_root, [-1.0, 0.0, 4.0], [0.0, 0.0, 0.25]),
    ],
)
def test_known_values(function, given, expected):
    (got,), _ = compiled(function, torch.tensor(given))
    torch.testing.assert_close(got, torch.tensor(expected), rtol=1e-6, atol=0, equal_nan=True)


def test_tanh_stays_within_one():
    (got,), _ = compiled(torch.tanh, torch.linspace(-30, 30, 200_001))
    assert got.abs().max() == 1
