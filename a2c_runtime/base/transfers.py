"""Move many tensors between the CPU and a GPU in one copy."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

ALIGNMENT = 8  # bytes, which suits every real dtype


def moved(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Contiguous copies on `device`, of tensors that lie together on another. A download waits; an upload does not."""
    if not tensors:
        return []
    sizes = [tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors]
    source = tensors[0].device
    # torch gives pinned memory to no one else until the copy from it is over.
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device=source, pin_memory=source.type == "cpu")

    def parts(whole: Tensor) -> list[Tensor]:
        starts = zip(accumulate(sizes, initial=0), tensors, strict=False)
        return [whole[start : start + x.nbytes].view(x.dtype).view(x.shape) for start, x in starts]

    with torch.no_grad():
        torch._foreach_copy_(parts(packed), list(tensors))
    return [part.clone() for part in parts(packed.to(device, non_blocking=source.type == "cpu"))]
