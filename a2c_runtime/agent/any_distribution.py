"""What the script asks of a policy that torch.distributions' interface does not always offer."""

from typing import Any

from torch import Tensor
from torch.distributions import ComposeTransform, Independent, Normal, TransformedDistribution

from a2c_runtime.errors import UserError


def entropy_of(policy: Any, log_probs: Tensor) -> Tensor:
    """Where there is no formula, as for a squashed Gaussian, it is estimated from the actions taken."""
    try:
        return policy.entropy()
    except NotImplementedError:
        return -log_probs


def sample_with(policy: Any, noise: Tensor) -> Tensor:
    """A sample in which `noise` stands in for the standard normal draws."""
    if isinstance(policy, Independent):
        return sample_with(policy.base_dist, noise)
    if isinstance(policy, TransformedDistribution):
        return ComposeTransform(policy.transforms)(sample_with(policy.base_dist, noise))
    if isinstance(policy, Normal):
        return policy.loc + policy.scale * noise.view_as(policy.loc)
    if "noise" not in policy.sample.__code__.co_varnames:
        name = type(policy).__name__
        raise UserError(
            f"--noise-correlation needs a Gaussian policy, or one with sample(noise=), and this is a {name}"
        )
    return policy.sample(noise=noise)
