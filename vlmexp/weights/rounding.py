"""A weight in half precision, without losing what training added to it."""

import torch
import xxhash
from torch import Tensor

ENOUGH_KEPT = 0.99


def narrowed(trained: Tensor, base: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """`trained` and `base` are float32. The outcome follows from them and the `name`.

    Rounding to the nearest value undoes every change of under half a step, which in bfloat16 can be most of a short
    training. Where that matters, each value goes up or down at random, with the odds that keep it on average.
    """
    nearest = trained.to(dtype)
    change = trained - base
    if ((nearest - base) * change).sum() >= ENOUGH_KEPT * change.square().sum():
        return nearest
    other = torch.nextafter(nearest, torch.where(trained > nearest, torch.inf, -torch.inf).to(dtype))
    odds = (trained - nearest) / (other.float() - nearest)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
    draws = torch.rand(trained.shape, generator=generator).to(trained.device)
    return torch.where(draws < odds, other, nearest)
