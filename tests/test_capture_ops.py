"""What people write in networks and losses is compiled, with its gradient, and agrees with PyTorch."""

import pytest
import torch
from compiling import Compiled, compiled
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from a2c_runtime.capture import Capturer
from a2c_runtime.capture.draws import Draws


def assigned(x):
    y = x.clone()
    early_view = y[:, :2]
    y[:, 1] = 3 * x[:, 0]
    y[2:] += 1
    return y * early_view.sum(1, keepdim=True)


def index(x):
    return x.detach().argmax(1)


def everything(policy, other):
    action = policy.sample()
    total = policy.log_prob(action) + policy.entropy() + D.kl_divergence(policy, other) + action
    return total + policy.rsample() if policy.has_rsample else total


def squashed(x):
    policy = D.TransformedDistribution(D.Normal(x / 3, x.sigmoid() / 2), D.TanhTransform())
    return policy.log_prob(policy.rsample()) + policy.log_prob(policy.sample())


EXPRESSIONS = {
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(1, keepdim=True),
    "reductions": lambda x: x.mean() + x.sum(0) + x.amax(1, keepdim=True) + x.min(0).values + x.max(),
    "spread": lambda x: x.std() + x.var(0) + x.var(1, correction=0, keepdim=True) + x.norm(dim=0) + x.norm(p=1),
    "clamps": lambda x: x.clamp(-0.5, 0.5) + x.clamp(min=0.1) + torch.min(x, x.flip(0)) + torch.maximum(x, -x),
    "logic": lambda x: torch.where(((x > 0) & ~(x >= 1)) | (x != x), x, 0.5) * (x < 0).any(1, keepdim=True),
    "masked_fill": lambda x: x.masked_fill(x > 0.3, -1e9).softmax(1) + (x > -9).all(),
    "shapes": lambda x: torch.stack(x.T.unbind(1))[::2, 1:].unsqueeze(0).expand(2, -1, -1).permute(2, 0, 1).flatten(1),
    "pieces": lambda x: torch.cat([*reversed(x.chunk(3, 1)), x.repeat(1, 2), F.pad(x, (1, 2)), x.roll(1, 0)], 1),
    "indexing": lambda x: x[torch.arange(len(x)), index(x)] + x.gather(1, index(x)[:, None])[:, 0] + x[index(x)].sum(1),
    "one_hot": lambda x: x * F.one_hot(index(x), 6) + x.cumsum(1),
    "assignment": assigned,
    "in_place": lambda x: (x * 2).unsqueeze_(0).relu_() + x.clone().mul_(3).clamp_(-1, 1),
    "products": lambda x: torch.einsum("bi,bj->bij", x, x).bmm(x[:, :, None])[..., 0] + (x @ x[0])[:, None],
    "losses": lambda x: F.mse_loss(x, x.detach() * 2) + F.smooth_l1_loss(x, -x.detach()) + F.huber_loss(x, 0 * x),
    "cross_entropy": lambda x: F.cross_entropy(x, index(-x)) + F.binary_cross_entropy_with_logits(x, (x > 0).float()),
    "normalize": lambda x: F.normalize(x) + F.softsign(x),
    "dropout": lambda x: F.dropout(x, 0.3),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, 0.7) + F.gumbel_softmax(x, hard=True),
    "categorical": lambda x: everything(D.Categorical(logits=x), D.Categorical(probs=x.sigmoid())),
    "normal": lambda x: everything(D.Normal(x, x.exp()), D.Normal(0 * x, 1.0)),
    "bernoulli": lambda x: everything(D.Bernoulli(logits=x), D.Bernoulli(probs=x.cos() / 3 + 0.5)),
    "uniform": lambda x: everything(D.Uniform(x - 1, x + x.exp()), D.Uniform(x - 2, x + 2 * x.exp())),
    "squashed": squashed,
    "beta": lambda x: (beta := D.Beta(1 + F.softplus(x), 1 + x * x)).log_prob(x.sigmoid()) + beta.entropy(),
    "float64": lambda x: (x.double() * 3).sum(0).float() + torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.eye(6)[0],
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu", batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        tokens = self.block(self.embedding((x.abs() * 2).long().clamp(max=3)) + x[..., None])
        return self.attention(tokens, tokens, tokens)[0] + F.scaled_dot_product_attention(*[tokens] * 3, is_causal=True)


MODULES = {
    "layer_norm": lambda: nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 2)),
    "rms_norm": lambda: nn.Sequential(nn.RMSNorm(6), nn.PReLU(), nn.Linear(6, 3, bias=False)),
    "sequence": lambda: nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Flatten()),
    "gru_cell": lambda: nn.GRUCell(6, 4),
    "lstm_cell": lambda: nn.LSTMCell(6, 4),
    "lstm": lambda: nn.Sequential(nn.Unflatten(1, (3, 2)), nn.LSTM(2, 4, batch_first=True)),
    "batch_norm": lambda: nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8)),
    "attention": Attention,
}


@pytest.mark.parametrize("rows", [8, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*EXPRESSIONS, *MODULES])
def test_value_and_gradient(name, rows):
    torch.manual_seed(0)
    forward = EXPRESSIONS.get(name) or MODULES[name]()
    first = nn.Linear(32, 6)
    parameters = [*first.parameters(), *(forward.parameters() if name in MODULES else [])]

    def function(x):
        y = forward(first(x))
        y = y[0] if isinstance(y, tuple) else y
        return y.detach(), *torch.autograd.grad(y.sin().sum(), parameters)

    replay = Compiled(function, torch.randn(rows, 32))
    assert replay.torch_calls == []
    x = torch.randn(rows, 32)
    first.weight.detach().mul_(1.1)
    torch.manual_seed(1)
    got = replay(x)
    torch.manual_seed(1)
    with Draws():
        torch.testing.assert_close(got, list(function(x)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters, **options: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, nesterov=True, **options),
        lambda parameters, **options: torch.optim.RMSprop(parameters, momentum=0.5, centered=True, **options),
        lambda parameters, **options: torch.optim.AdamW(parameters, 0.01, amsgrad=True, **options),
    ],
    ids=["SGD", "RMSprop", "AdamW"],
)
def test_clipping_and_optimizers(make, foreach):
    def trained(runner):
        torch.manual_seed(0)
        network, capturer = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)), Capturer(runner)
        optimizer = make(network.parameters(), foreach=foreach)

        @capturer
        def update(x):
            optimizer.zero_grad()
            network(x).square().sum().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5, foreach=foreach)
            optimizer.step()

        for _ in range(6):
            update(torch.randn(40, 5))
        return network.state_dict(), capturer.report()["update"]

    weights, report = trained("onnx")
    assert report == {"engine": "compiled", "torch_operations": []}
    torch.testing.assert_close(weights, trained("eager")[0], atol=1e-4, rtol=1e-4)


def test_a_convolution_is_compiled_for_acting():
    layer = nn.Conv2d(3, 4, 3, stride=2, padding=1).requires_grad_(False)
    x = torch.randint(256, (8, 3, 9, 9), dtype=torch.uint8)
    torch.testing.assert_close(*compiled(lambda x: layer(x / 255).relu(), x))


def test_an_operation_without_a_rule_is_left_to_torch():
    replay, x = Compiled(lambda x: (2 * x).sort().values + 1, torch.randn(5)), torch.randn(5)
    assert replay.torch_calls == ["sort"]
    assert torch.equal(replay(x)[0], (2 * x).sort().values + 1)
