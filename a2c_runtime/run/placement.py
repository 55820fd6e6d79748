"""Where a run on a GPU acts. The limits are estimates from a CPU's arithmetic: no GPU has been timed."""

from typing import Any

from a2c_runtime.envs.tensors import TensorEnvs

MOST_WEIGHTS_ON_HOST = 10**6  # they come down before each rollout
MOST_PRODUCTS_ON_HOST = 10**7  # in a step: about what crossing to the GPU and back costs
FEWEST_PRODUCTS_FOR_GPU = 3 * 10**7  # in a minibatch: a CPU does fewer before a GPU has started their kernels


def _weights(agent: Any) -> int:
    return sum(parameter.numel() for parameter in agent.parameters())


def host_can_act(agent: Any, num_envs: int) -> bool:
    weights = _weights(agent)
    is_small = weights <= MOST_WEIGHTS_ON_HOST and weights * num_envs <= MOST_PRODUCTS_ON_HOST
    return is_small and not agent.observations.image_shapes


def remarks(args: Any, agent: Any, envs: TensorEnvs) -> list[str]:
    if not envs.is_acted_on_from_host:
        return []
    rows = args.num_envs * args.num_steps // args.num_minibatches
    advice = "; for so small a network and batch, --device cpu is probably faster"
    return [
        "acting on the CPU, from a copy of the weights" + advice * (rows * _weights(agent) < FEWEST_PRODUCTS_FOR_GPU)
    ]
