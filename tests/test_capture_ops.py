"""What people write in networks and losses is captured, with its gradient, and agrees with PyTorch."""

import pytest
import torch
from torch import nn
from torch.distributions import Beta, Categorical, Normal, kl_divergence
from torch.nn import functional as F

from a2c_runtime.capture import Capturer
from a2c_runtime.capture.cuda_runner import run_program
from a2c_runtime.capture.recording import record


def assigned(x):
    y = x.clone()
    early_view = y[:, :2]
    y[:, 1] = 3 * x[:, 0]
    y[2:] += 1
    return y * early_view.sum(1, keepdim=True)


def index(x):
    return x.detach().argmax(1)


EXPRESSIONS = {
    **{name: getattr(F, name) for name in "relu silu gelu elu selu softplus leaky_relu mish hardtanh".split()},
    **{name: getattr(F, name) for name in "logsigmoid softsign hardswish glu normalize".split()},
    **{name: getattr(torch, name) for name in "sigmoid tanh exp abs sin cos erf square expm1 tril atan".split()},
    "positive": lambda x: (x.abs() + 1).log() + (x.abs() + 1).rsqrt() + x.abs().log1p() + (x.abs() + 1) ** 1.5,
    "arithmetic": lambda x: (1 - x) / (2 + x.abs()) + 2 / (x * x + 1) + torch.add(x, x, alpha=3) + 2**x,
    "rounding": lambda x: x * (x.floor() + x.round() + x.sign() + index(x)[:, None] // 2 + (-index(x))[:, None] % 3),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(1, keepdim=True),
    "reductions": lambda x: x.mean() + x.sum(0) + x.amax(1, keepdim=True) + x.min(0).values + x.max(),
    "spread": lambda x: x.std() + x.var(0) + x.var(1, correction=0, keepdim=True) + x.norm(dim=0) + x.norm(p=1),
    "clamps": lambda x: x.clamp(-0.5, 0.5) + x.clamp(min=0.1) + torch.min(x, x.flip(0)) + torch.maximum(x, -x),
    "logic": lambda x: torch.where(((x > 0) & ~(x >= 1)) | (x != x), x, 0.5) * (x < 0).any(1, keepdim=True),
    "masked_fill": lambda x: x.masked_fill(x > 0.3, -1e9).softmax(1) + (x > -9).all(),
    "shapes": lambda x: torch.stack(x.T.unbind(1))[::2, 1:].unsqueeze(0).expand(2, -1, -1).permute(2, 0, 1).flatten(1),
    "pieces": lambda x: torch.cat([*reversed(x.chunk(3, 1)), x.repeat(1, 2), F.pad(x, (1, 2)), x.roll(1, 0)], 1),
    "indexing": lambda x: x[torch.arange(8), index(x)] + x.gather(1, index(x)[:, None])[:, 0] + x[index(x)].sum(1),
    "one_hot": lambda x: x * F.one_hot(index(x), 6) + x.cumsum(1) + x.topk(2).values.sum(),
    "assignment": assigned,
    "in_place": lambda x: (x * 2).unsqueeze_(0).relu_() + x.clone().mul_(3).clamp_(-1, 1),
    "products": lambda x: torch.einsum("bi,bj->bij", x, x).bmm(x[:, :, None])[..., 0] + (x @ x[0])[:, None],
    "losses": lambda x: F.mse_loss(x, x.detach() * 2) + F.smooth_l1_loss(x, -x.detach()) + F.huber_loss(x, 0 * x),
    "cross_entropy": lambda x: F.cross_entropy(x, index(-x)) + F.binary_cross_entropy_with_logits(x, (x > 0).float()),
    "categorical": lambda x: Categorical(logits=x).log_prob(index(x)) + Categorical(logits=x).entropy(),
    "normal": lambda x: Normal(x, x.exp()).log_prob(x * 2) + kl_divergence(Normal(x, x.exp()), Normal(0 * x, 1.0)),
    "float64": lambda x: (x.double() * 3).sum(0).float() + torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.eye(6)[0],
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        tokens = self.block(self.embedding((x.abs() * 2).long().clamp(max=3)) + x[..., None])
        return self.attention(tokens, tokens, tokens)[0] + F.scaled_dot_product_attention(*[tokens] * 3, is_causal=True)


MODULES = {
    "layer_norm": lambda: nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 2)),
    "rms_norm": lambda: nn.Sequential(nn.RMSNorm(6), nn.PReLU(), nn.Linear(6, 3, bias=False)),
    "sequence": lambda: nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Flatten()),
    "gru_cell": lambda: nn.GRUCell(6, 4),
    "attention": Attention,
}


@pytest.mark.parametrize("engine", ["compiled where possible", "ONNX Runtime"])
@pytest.mark.parametrize("name", [*EXPRESSIONS, *MODULES])
def test_value_and_gradient(name, engine, monkeypatch):
    if engine == "ONNX Runtime":
        monkeypatch.setattr("a2c_runtime.capture.onnx_runner.compiled", lambda *_: None)
    torch.manual_seed(0)
    forward = EXPRESSIONS.get(name) or MODULES[name]()
    gain = nn.Parameter(torch.rand(6) + 0.5)
    parameters = [gain, *(forward.parameters() if name in MODULES else [])]

    def function(x):
        y = forward(x * gain)
        return y.detach(), torch.autograd.grad(y.sin().sum(), parameters)

    said = []
    captured = Capturer("onnx", say=said.append)(function)
    captured(torch.randn(8, 6))
    x = torch.randn(8, 6)
    gain.detach().mul_(1.1)
    torch.testing.assert_close(captured(x), function(x), atol=2e-4, rtol=2e-4)
    assert said == []

    # A CUDA graph holds these same torch calls.
    program, (y, gradients), _ = record(function, (torch.randn(8, 6),))
    results = [torch.empty_like(tensor) for tensor in (y, *gradients)]
    run_program(program, program.operands([x]), results)
    torch.testing.assert_close((results[0], tuple(results[1:])), function(x), atol=2e-4, rtol=2e-4)


def test_a_convolution_is_captured_for_acting():
    layer, said = nn.Conv2d(3, 4, 3, stride=2, padding=1).requires_grad_(False), []
    x = torch.randint(256, (2, 3, 9, 9), dtype=torch.uint8)
    captured = Capturer("onnx", say=said.append)(lambda x: F.max_pool2d(layer(x / 255), 2))
    torch.testing.assert_close(captured(x), F.max_pool2d(layer(x / 255), 2))
    assert said == []


def test_an_operation_with_no_onnx_form_runs_eagerly_and_says_so():
    def beta_entropy(x):
        return Beta(x, x + 1).entropy()

    said, x = [], torch.rand(5) + 1
    assert torch.equal(Capturer("onnx", say=said.append)(beta_entropy)(x), beta_entropy(x))
    assert len(said) == 1 and said[0].startswith("beta_entropy runs eagerly: aten.") and "no ONNX form" in said[0]
