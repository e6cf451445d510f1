"""Small pieces that several families need."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn


@contextmanager
def bypass(parent: nn.Module, **stand_ins: nn.Module) -> Iterator[None]:
    """Swap children out for a call, to stop transformers' own forward pass short of them."""
    originals = {name: getattr(parent, name) for name in stand_ins}
    try:
        for name, module in stand_ins.items():
            setattr(parent, name, module)
        yield
    finally:
        for name, module in originals.items():
            setattr(parent, name, module)


def merge_blocks(patches: Tensor, stride: int) -> Tensor:
    """Join each stride x stride block of a square grid [tiles, patches, C] along channels, row by row.

    Zeros fill the right and bottom of a grid that the stride does not divide.
    """
    tiles, count, channels = patches.shape
    side = math.isqrt(count)
    blocks = math.ceil(side / stride)
    extra = blocks * stride - side
    grid = nn.functional.pad(patches.reshape(tiles, side, side, channels), (0, 0, 0, extra, 0, extra))
    return grid.view(tiles, blocks, stride, blocks, stride, channels).transpose(2, 3).reshape(tiles, blocks**2, -1)


def normalised(image: Image.Image, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """[3, height, width]"""
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    return (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def layer_outputs(tower: Any, pixels: Tensor, depth: int | None = None) -> list[Tensor]:
    """The input and then each layer's output in transformers' CLIP or SigLIP, without its final norm and pooling."""
    hidden = tower.embeddings(pixels)
    outputs = [tower.pre_layrnorm(hidden) if hasattr(tower, "pre_layrnorm") else hidden]
    for layer in tower.encoder.layers[:depth]:
        outputs.append(layer(outputs[-1], None))
    return outputs
