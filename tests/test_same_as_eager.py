"""Whatever a callback changes in mid-run, a captured run trains the weights that an eager one does."""

import numpy as np
import pytest
import torch
from tiny_envs import Cue
from torch import nn
from training import Plain, train, weights

CHANGE_AT, LAST = 3, 6
SETTINGS = {"num_envs": 16, "num_steps": 4, "optimizer": "rmsprop", "learning_rate": 1e-3, "total_timesteps": 10**5}


def editing(formula, **attributes):
    return type("Edited", (Plain,), {"edit": formula, **attributes})


def trained(scenario, runner, changing=True):
    """`scenario()` gives a fresh network class, and a change to make to its instance."""
    network, change = scenario()

    def callback(run):
        if changing and run.update == CHANGE_AT:
            change(run.agent.network)
        return run.update == LAST

    result = train(Cue, callback, network, runner=runner, **SETTINGS)
    assert runner == "eager" or result.summary["eager_functions"] == []
    return weights(result)


def a_class_attribute():
    config = type("Config", (), {"gain": 1.0})
    return editing(lambda self, x: x * config.gain), lambda net: setattr(config, "gain", 0.1)


def an_attribute_that_hides_the_classes():
    return editing(lambda self, x: x * self.gain, gain=1.0), lambda net: setattr(net, "gain", 0.1)


def an_arrays_contents():
    gains = np.ones(1)
    return editing(lambda self, x: x * float(gains[0])), lambda net: gains.fill(0.1)


def a_tensors_data():
    gain = torch.ones(())
    return editing(lambda self, x: x * gain), lambda net: setattr(gain, "data", torch.tensor(0.1))


def a_weights_data():
    return Plain, lambda net: setattr(net.body[0].weight, "data", 0.5 * net.body[0].weight.data)


def another_activation():
    return Plain, lambda net: net.body.__setitem__(1, nn.ReLU())


def another_layer_with_weights():
    return Plain, lambda net: setattr(net, "critic", nn.Linear(16, 1))


def a_frozen_layer():
    return Plain, lambda net: net.body.requires_grad_(False)


def an_unfrozen_layer():
    def frozen_at_first(*spaces_and_args):
        network = Plain(*spaces_and_args)
        network.body.requires_grad_(False)
        return network

    return frozen_at_first, lambda net: net.body.requires_grad_(True)


def a_forward_hook():
    return Plain, lambda net: net.body.register_forward_hook(lambda layer, inputs, output: 0.1 * output)


def with_a_dial(formula, first, later):
    dial = torch.tensor(first)
    return editing(lambda self, x: x + formula(x, dial)), lambda net: dial.fill_(later)


def a_term_across_the_batch_that_had_no_weight():
    return with_a_dial(lambda x, weight: weight * x.softmax(0), 0.0, 30.0)


def a_term_in_the_batchs_length_that_had_no_weight():
    return with_a_dial(lambda x, weight: weight * x / len(x), 0.0, 30.0)


def the_log_of_a_softplus_that_becomes_tiny():
    return with_a_dial(lambda x, shift: 0.01 * nn.functional.softplus(x + shift).log(), 2.0, -18.0)


def the_root_of_a_relu_that_becomes_zero():
    return with_a_dial(lambda x, shift: 0.1 * (x + shift).relu().sqrt(), 2.0, -2.0)


@pytest.mark.parametrize(
    "scenario",
    [
        a_class_attribute,
        an_attribute_that_hides_the_classes,
        an_arrays_contents,
        a_tensors_data,
        a_weights_data,
        another_activation,
        another_layer_with_weights,
        a_frozen_layer,
        an_unfrozen_layer,
        a_forward_hook,
        a_term_across_the_batch_that_had_no_weight,
        a_term_in_the_batchs_length_that_had_no_weight,
        the_log_of_a_softplus_that_becomes_tiny,
        the_root_of_a_relu_that_becomes_zero,
    ],
)
def test_a_change_takes_effect_as_it_does_eagerly(scenario):
    expected = trained(scenario, "eager")
    assert (trained(scenario, "eager", changing=False) - expected).abs().max() > 5e-4
    torch.testing.assert_close(trained(scenario, "auto"), expected, atol=1e-4, rtol=0)


def test_tanh_never_passes_minus_one():
    def scenario():
        return with_a_dial(lambda x, shift: 0.01 * (1 + 1e-7 + (x + shift).tanh()).log(), 2.0, -9.0)

    assert trained(scenario, "auto").isfinite().all()  # rounding decides the values themselves


@pytest.mark.parametrize(
    "stop",
    [lambda run: run.agent.network.body.requires_grad_(False), lambda run: setattr(run.args, "learning_rate", 0.0)],
    ids=["frozen", "no learning rate"],
)
def test_a_callback_can_stop_a_layer_from_moving(stop):
    seen = []

    def callback(run):
        seen.append(run.agent.network.body[0].weight.detach().clone())
        if run.update == CHANGE_AT:
            stop(run)
        return run.update == LAST

    train(Cue, callback, Plain, **SETTINGS)
    assert not torch.equal(seen[CHANGE_AT - 2], seen[CHANGE_AT - 1]) and torch.equal(seen[CHANGE_AT - 1], seen[-1])


def test_a_write_to_a_view_of_one_element():
    def without_a_feature(self, x):
        x = x.clone()
        x[:, 1] = 0
        return x

    network, settings = editing(without_a_feature), SETTINGS | {"num_envs": 1, "total_timesteps": 20}
    captured, eager = (weights(train(Cue, None, network, runner=runner, **settings)) for runner in ("auto", "eager"))
    torch.testing.assert_close(captured, eager, atol=1e-4, rtol=0)
