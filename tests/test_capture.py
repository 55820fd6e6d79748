"""Each way in which a replay could silently differ from the Python that it stands for."""

import random
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from a2c_runtime.base.machine import cache_dir
from a2c_runtime.capture import Capturer, cache, workers

SCALE = 2.0


@pytest.fixture(params=["onnx", "ONNX Runtime", pytest.param("cuda-graph", marks=pytest.mark.gpu)])
def capture(request, tmp_path, monkeypatch):
    monkeypatch.setenv("A2C_VEC_CACHE", str(tmp_path / "cache"))
    said = []
    if request.param == "ONNX Runtime":
        monkeypatch.setattr("a2c_runtime.capture.onnx_runner.compiled", lambda *_: None)
    capturer = Capturer("cuda-graph" if request.param == "cuda-graph" else "onnx", threads=2, say=said.append)
    capturer.said = said
    torch.set_default_device("cuda" if request.param == "cuda-graph" else None)
    yield capturer
    torch.set_default_device(None)
    capturer.workers.close()


cpu_only = pytest.mark.parametrize("capture", ["onnx"], indirect=True)


def test_a_replay_runs_no_python(capture):
    entered = threading.Semaphore(0)

    def double(x):
        entered.release()
        return 2 * x

    captured, x = capture(double), torch.ones(3)
    captured(x)
    while entered.acquire(blocking=False):
        pass
    x += 1
    assert captured(x).tolist() == [4, 4, 4]
    assert not entered.acquire(blocking=False) and capture.said == []


def test_a_changed_constant_that_the_first_batch_hides_is_not_served_from_the_cache(capture):
    for clip in (0.2, 0.1):
        captured = capture(lambda ratio, clip=clip: ratio.clamp(1 - clip, 1 + clip))
        assert captured(torch.ones(1)).item() == 1
        assert captured(torch.full((1,), 2.0)).item() == pytest.approx(1 + clip)
    assert capture.said == []


@pytest.mark.parametrize("where", ["attribute", "dict", "closure", "global", "layer", "rebound tensor"])
def test_python_state_changed_between_calls_takes_effect_at_once(capture, where, monkeypatch):
    options, table, local, layer = SimpleNamespace(gain=1.0, bias=torch.zeros(1)), {"gain": 1.0}, 1.0, nn.LeakyReLU(1.0)

    def helper(x):
        return layer(x) * table["gain"] * SCALE

    captured = capture(lambda options, x: helper(x) * options.gain * local + options.bias, options)
    x = -torch.ones(1)
    assert captured(x).item() == -2
    match where:
        case "attribute":
            options.gain = 3.0
        case "dict":
            table["gain"] = 3.0
        case "closure":
            local = 3.0
        case "global":
            monkeypatch.setitem(globals(), "SCALE", 6.0)
        case "layer":
            layer.negative_slope = 3.0
        case "rebound tensor":
            options.bias = torch.full((1,), -4.0)
    assert captured(x).item() == -6 and capture.said == []


def test_a_python_schedule_is_followed_exactly_and_ends_up_eager(capture):
    options, x = SimpleNamespace(gain=0.0), torch.ones(1)
    captured = capture(lambda x: x * options.gain)
    for update in range(20):
        options.gain = float(update)
        capture.next_update()
        assert captured(x).item() == update
    assert len(capture.said) == 1 and "keeps changing" in capture.said[0]


def test_a_python_counter_counts_as_it_would_eagerly(capture):
    calls, seen = 0, []

    def counting(x):
        nonlocal calls
        calls += 1
        seen.append(calls)
        return x * (1 if calls < 3 else 5)

    captured = capture(counting)
    assert [captured(torch.ones(1)).item() for _ in range(4)] == [1, 1, 5, 5]
    assert seen == [1, 2, 3, 4] and "changes Python state" in capture.said[0]


def test_state_that_cannot_be_watched_is_caught_at_the_next_audit(capture, monkeypatch):
    import os

    monkeypatch.setenv("GAIN", "1")
    captured, x = capture(lambda x: x.clamp(max=float(os.getenv("GAIN")))), torch.zeros(1)
    captured(x)
    monkeypatch.setenv("GAIN", "7")
    for _ in range(10):
        capture.next_update()
    captured(x)
    assert captured(x.add_(9)).item() == 7 and "no longer does what was recorded" in capture.said[0]


def test_buffers_and_weights_are_read_where_they_lie(capture):
    norm, x = nn.BatchNorm1d(2).eval().requires_grad_(False), torch.ones(3, 2)
    captured = capture(lambda x: norm(x))
    captured(x)
    norm.running_mean += 5
    norm.weight *= 2
    torch.testing.assert_close(captured(x), norm(x))
    assert capture.said == []


def test_changes_in_place_happen_once_a_call(capture):
    total, history = torch.zeros(2), torch.zeros(3)

    def accumulate(x):
        before = total.clone()
        total.add_(x)
        history[1:] = history[:-1].clone()
        history[0] = total.sum()
        return before

    captured = capture(accumulate)
    assert [captured(torch.ones(2)).tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    assert total.tolist() == [3, 3] and history.tolist() == [6, 4, 2] and capture.said == []


def test_batch_norm_keeps_its_statistics(capture):
    ours, theirs = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    captured = capture(lambda x: ours(x).detach(), tiles="concat")
    for x in torch.randn(3, 2000, 2):
        torch.testing.assert_close(captured(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(capture.said) == 1


def test_dropout_draws_what_it_would_eagerly(capture):
    def draws(function):
        torch.manual_seed(0)
        return [function(torch.ones(50)).tolist() for _ in range(3)]

    assert draws(capture(lambda x: nn.functional.dropout(x))) == draws(nn.functional.dropout)
    assert "random" in capture.said[0]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.cpu().numpy()[0]),
        lambda x: x * 2 if x[0] > 1.5 else x,
        lambda x: x[x > 0] * x[x > 0],
    ],
)
def test_values_read_in_python_are_not_frozen(capture, function):
    captured = capture(function)
    assert [captured(torch.full((1,), value)).item() for value in (1.0, 2.0)] == [1, 4]
    assert len(capture.said) == 1


@pytest.mark.parametrize("draw", [lambda: random.random() < 0.1, lambda: np.random.rand() < 0.1, GENERATOR.random])
def test_python_random_numbers_are_not_frozen(capture, draw):
    random.seed(0)
    np.random.seed(0)
    captured = capture(lambda x: x * float(draw()))
    assert len({captured(torch.ones(1)).item() for _ in range(100)}) > 1


def test_backward_accumulates_as_it_would_eagerly(capture):
    weight = nn.Parameter(torch.ones(1))
    captured = capture(lambda x: (weight * x).sum().backward())
    for _ in range(3):
        captured(torch.ones(1))
    assert weight.grad.item() == 3


def test_one_tensor_for_two_arguments_does_not_tie_them(capture):
    captured, x = capture(lambda a, b: a - 2 * b), torch.ones(2)
    assert captured(x, x).tolist() == [-1, -1]
    assert captured(x, torch.zeros(2)).tolist() == [1, 1] and capture.said == []


def test_inputs_that_are_not_contiguous(capture):
    base, weight = torch.arange(12.0).view(3, 4), torch.arange(6.0).view(2, 3).T
    captured, x = capture(lambda x: x @ weight), base.T[::2]
    for _ in range(2):
        assert torch.equal(captured(x), x @ weight)
        base += 1
        weight += 1
    assert capture.said == []


def test_a_result_fed_back_as_the_argument(capture):
    captured, x = capture(lambda x: x.flip(0) + x[0]), torch.tensor([1.0, 2.0])
    assert captured(captured(captured(x))).tolist() == [11, 10]


def test_changing_an_argument_reaches_the_caller(capture):
    captured, x = capture(lambda x: x.add_(1) * 2), torch.zeros(1)
    assert [captured(x).item() for _ in range(2)] == [2, 4] and x.item() == 2


def test_short_lived_arguments_are_let_go_and_never_confused(capture):
    captured = capture(lambda x: x + 1)
    for value in range(50):
        x = torch.full((2,), float(value))
        assert captured(x)[0] == value + 1
        reference = weakref.ref(x)
        del x
        assert reference() is None
    assert captured._ready == {}


@cpu_only
def test_a_replay_that_disagrees_is_not_used(capture, monkeypatch):
    from a2c_runtime.capture.onnx_ops import RULES

    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    assert capture(lambda x: x.sin())(torch.zeros(1)).item() == 0
    assert "disagrees" in capture.said[0]


@pytest.mark.parametrize("rows", [33, 700, 2048, 9001])
def test_tiles_give_the_whole_result_with_the_same_bits_on_any_thread_count(rows):
    x, weight = torch.randn(rows, 8), torch.randn(8, 8)
    results, said = [], []
    for threads in (1, 3):
        capture = Capturer("onnx", threads, said.append)
        rowwise = capture(lambda x: (x @ weight).tanh(), tiles="concat")
        results.append((rowwise(x), capture(lambda x: {"gram": x.T @ x, "sum": x.sum()}, tiles="sum")(x)))
        capture.workers.close()
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    expected = (x @ weight).tanh(), {"gram": x.T @ x, "sum": x.sum()}
    torch.testing.assert_close(results[0], expected, rtol=1e-4, atol=1e-3)
    assert said == []


@cpu_only
@pytest.mark.parametrize("tiles, function", [("sum", lambda x: x.mean(0)), ("concat", lambda x: x - x.mean(0))])
def test_a_batch_statistic_is_not_computed_by_tile(capture, tiles, function):
    x = torch.randn(2000, 3) + 1
    torch.testing.assert_close(capture(function, tiles=tiles)(x), function(x))
    assert "on the whole batch" in capture.said[0]


@cpu_only
@pytest.mark.parametrize("tiles", ["concat", "sum"])
def test_a_batch_statistic_is_found_before_it_matters(capture, tiles):
    def centred(x):
        squares = (x - x.mean(0)).square()
        return squares.sum() if tiles == "sum" else squares

    captured, x = capture(centred, tiles=tiles), torch.zeros(2000, 1)
    captured(x)
    x[:512] = 1
    torch.testing.assert_close(captured(x), centred(x), rtol=1e-4, atol=0)


@cpu_only
def test_a_function_that_needs_the_whole_batch_or_takes_more_than_rows_is_not_tiled(capture):
    x, step = torch.randn(512), torch.tensor(3.0)
    torch.testing.assert_close(capture(lambda x: x.view(32, 16)[-1].sum(), tiles="sum")(x), x[-16:].sum())
    torch.testing.assert_close(capture(lambda x, step: x * step, tiles="concat")(x, step), 3 * x)
    assert capture.eager_functions() == []


@cpu_only
def test_rows_that_only_affect_each_other_later_are_found_at_the_next_audit(capture):
    captured, x = capture(lambda x: x.flip(0), tiles="concat"), torch.zeros(2000, 1)
    captured(x)
    x[:100] = 1
    for _ in range(10):
        capture.next_update()
    assert torch.equal(captured(x), x.flip(0))


@pytest.mark.parametrize("threads", [2, 5])
def test_no_tile_is_lost_or_repeated_as_helpers_wake_and_sleep(threads, monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE", 20)
    monkeypatch.setattr(workers, "SOON", 1.0)
    capture = Capturer("onnx", threads)
    batches = [torch.zeros(rows, 64) for rows in (40, 9000, 700)]
    total = capture(lambda x: x.sum(0), tiles="sum")
    for value in range(1500):
        x = batches[value % 3].fill_(value % 7)
        assert total(x).tolist() == [len(x) * (value % 7)] * 64
    capture.workers.close()


def test_a_long_lived_argument_keeps_nothing_of_the_calls_that_it_was_in(capture):
    captured, kept = capture(lambda a, b: a + b), torch.ones(2)
    for _ in range(50):
        captured(kept, torch.ones(2))
    assert weakref.getweakrefcount(kept) == 0


@cpu_only
def test_an_index_that_leaves_its_range_is_an_error(capture):
    captured, table, rows = capture(lambda table, rows: table[rows]), torch.arange(6.0).view(3, 2), torch.tensor([2, 0])
    captured(table, rows)
    for index in (3, -4, 2**40):
        rows[1] = index
        with pytest.raises(IndexError):
            captured(table, rows)
    rows[1] = -2
    assert captured(table, rows).tolist() == [[4, 5], [2, 3]] and capture.said == []


def triple(x):
    return 3 * x


@cpu_only
def test_a_warm_cache_is_used(capture, monkeypatch):
    capture(triple)(torch.ones(1))
    monkeypatch.setattr("a2c_runtime.capture.onnx_graph.translate", None)
    assert capture(triple)(torch.ones(1)).item() == 3 and capture.said == []


@cpu_only
@pytest.mark.parametrize("damage", ["truncated", "flipped", "swapped", "a folder", "no folder"])
def test_a_damaged_or_unwritable_cache_does_no_harm(capture, damage, monkeypatch):
    capture(lambda x: 5 + x)(torch.zeros(1))
    others = set((cache_dir() / "graphs").iterdir())
    capture(triple)(torch.zeros(1))
    entries = set((cache_dir() / "graphs").iterdir()) - others
    assert entries
    for entry in entries:
        content = entry.read_bytes()
        match damage:
            case "truncated":
                entry.write_bytes(content[:40])
            case "flipped":
                entry.write_bytes(content.replace(np.float32(3).tobytes(), np.float32(4).tobytes()))
            case "swapped":
                entry.write_bytes(min(others).read_bytes())
            case "a folder":
                entry.unlink()
                entry.mkdir()
            case "no folder":
                monkeypatch.setenv("A2C_VEC_CACHE", str(entry))
    captured = capture(triple)
    assert [captured(torch.full((1,), value)).item() for value in (0.0, 1.0)] == [0, 3] and capture.said == []


@cpu_only
def test_the_cache_is_bounded(capture, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 4)
    for size in range(1, 10):
        capture(triple)(torch.ones(size))
    assert len(list((cache_dir() / "graphs").iterdir())) <= 4


def test_cold_runs_sharing_a_cache_and_a_warm_one_agree_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("A2C_VEC_CACHE", str(tmp_path / "cache"))
    script = Path(__file__).parents[1] / "a2c_vec.py"
    flags = ["--vector", "sync", "--total-timesteps", "6000", "--eval-episodes", "0", "--run-dir"]
    cold = [subprocess.Popen([sys.executable, script, *flags, name]) for name in "ab"]
    assert [process.wait() for process in cold] == [0, 0]
    command = [sys.executable, "-X", "importtime", script, *flags, "c"]
    imported = {
        line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "torch" in imported and not imported & {"torch._dynamo", "onnx", "wandb", "numba"}
    first, *others = (torch.load(f"{name}/checkpoint.pt")["agent"] for name in "abc")
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
