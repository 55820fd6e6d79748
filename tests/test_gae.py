import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gae


@pytest.fixture(autouse=True, params=["compiled loop", "tensor operations"], scope="module")
def _both_forms(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "tensor operations":
            patch.setattr(gae, "_compiled_loop", lambda: None)
        yield


def column(*values):
    return torch.tensor(values)[:, None]


# An episode is truncated at step 1 and the next terminates at step 3; the last is unfinished.
WORKED = {
    "rewards": column(1.0, 2.0, 3.0, 4.0, 5.0),
    "values": column(10.0, 20.0, 30.0, 40.0, 50.0),
    "next_values": column(20.0, 8.0, 40.0, 99.0, 60.0),
    "terminated": column(False, False, False, True, False),
    "truncated": column(False, True, False, False, False),
}


def test_hand_worked_values():
    assert gae.td(**WORKED, gamma=0.5).flatten().tolist() == [1, -14, -7, -36, -15]
    assert gae.gae(**WORKED, gamma=0.5, lam=0.5).flatten().tolist() == [-2.5, -14, -16, -36, -15]
    returns = gae.monte_carlo(**WORKED, gamma=0.5) + WORKED["values"]
    assert returns.flatten().tolist() == [1 + 0.5 * 2 + 0.25 * 8, 2 + 0.5 * 8, 3 + 0.5 * 4, 4, 5 + 0.5 * 60]


def test_termination_wins_over_truncation_and_ignores_the_next_value():
    both = column(True)
    assert gae.gae(column(1.0), column(0.25), column(float("nan")), both, both).item() == 0.75


@st.composite
def rollouts(draw):
    steps, envs = draw(st.integers(1, 40)), draw(st.integers(1, 3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    rewards, values, finals = torch.randn(3, steps, envs, generator=generator, dtype=torch.float64)
    terminated, truncated = torch.rand(2, steps, envs, generator=generator) < draw(st.sampled_from([0, 0.1, 0.6]))
    next_values = torch.where(terminated | truncated, finals, torch.cat([values[1:], finals[-1:]]))
    return rewards, values, next_values, terminated, truncated


def slow_n_step(rewards, values, next_values, terminated, truncated, gamma, n):
    result = -values
    for start, env in torch.ones_like(rewards).nonzero().tolist():
        for t in range(start, len(rewards)):
            result[start, env] += gamma ** (t - start) * rewards[t, env]
            if terminated[t, env]:
                break
            if truncated[t, env] or t == len(rewards) - 1 or t - start + 1 == n:
                result[start, env] += gamma ** (t - start + 1) * next_values[t, env]
                break
    return result


fractions = st.floats(0, 1)
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@quick
@given(rollouts(), fractions, fractions)
def test_gae_matches_a_slow_loop(rollout, gamma, lam):
    rewards, values, next_values, terminated, truncated = rollout
    expected, following = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        error = rewards[t] + gamma * next_values[t] * ~terminated[t] - values[t]
        following = expected[t] = error + gamma * lam * following * ~(terminated[t] | truncated[t])
    torch.testing.assert_close(gae.gae(*rollout, gamma, lam), expected, atol=1e-5, rtol=1e-5)


@quick
@given(rollouts(), fractions, st.integers(1, 50))
def test_n_step_matches_a_slow_loop(rollout, gamma, n):
    torch.testing.assert_close(gae.n_step(*rollout, gamma, n), slow_n_step(*rollout, gamma, n))


@quick
@given(rollouts(), fractions)
def test_lambda_0_is_td_and_lambda_1_is_the_bootstrapped_return(rollout, gamma):
    torch.testing.assert_close(gae.gae(*rollout, gamma, 0.0), slow_n_step(*rollout, gamma, 1))
    torch.testing.assert_close(gae.gae(*rollout, gamma, 1.0), slow_n_step(*rollout, gamma, None))
    torch.testing.assert_close(gae.monte_carlo(*rollout, gamma), slow_n_step(*rollout, gamma, None))


@pytest.mark.parametrize("name", WORKED)
@pytest.mark.parametrize("estimator", [gae.gae, gae.td, gae.n_step, gae.monte_carlo])
def test_mismatched_shapes_are_an_error(estimator, name):
    with pytest.raises(ValueError, match=rf"{name} \[5\]"):
        estimator(**{**WORKED, name: WORKED[name].flatten()})


@pytest.mark.parametrize("call", [{"gamma": 1.5}, {"lam": -0.1}])
def test_coefficients_out_of_range_are_an_error(call):
    with pytest.raises(ValueError, match="between 0 and 1"):
        gae.gae(**WORKED, **call)


def test_flags_may_be_floats_and_inputs_are_left_alone():
    floats = {name: tensor.float().clone() for name, tensor in WORKED.items()}
    assert torch.equal(gae.gae(**floats), gae.gae(**WORKED))
    assert all(torch.equal(floats[name], WORKED[name].float()) for name in WORKED)


def test_gradients_and_vmap_work():
    values = WORKED["values"].clone().requires_grad_()
    gae.gae(**{**WORKED, "values": values}, gamma=0.5, lam=0.5)[0, 0].backward()
    assert values.grad.flatten().tolist() == [-1, -0.25, 0, 0, 0]
    doubled = [torch.stack([tensor, tensor]) for tensor in WORKED.values()]
    torch.testing.assert_close(torch.vmap(gae.gae)(*doubled)[1], gae.gae(**WORKED))


def test_results_stay_on_the_inputs_device():
    on_meta = {name: tensor.to("meta") for name, tensor in WORKED.items()}
    assert gae.gae(**on_meta).is_meta and gae.n_step(**on_meta, n=3).is_meta


def test_the_file_works_when_copied_out_alone(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError")
    (tmp_path / "alone.py").write_text(Path(gae.__file__).read_text())
    code = "import alone, torch; x = torch.ones(2, 1); print(alone.gae(x, 0 * x, 0 * x, x < 0, x < 0, 1, 1).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[[2.0], [1.0]]"
