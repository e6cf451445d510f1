"""The one place where image features enter the text."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge(text: Tensor, slots: Tensor, images: Sequence[Tensor]) -> Tensor:
    """`text` [T, D] with the images' vectors at the indices `slots`.

    It works out of place, since the embeddings may be a leaf that requires gradients.
    """
    if (count := sum(map(len, images))) != len(slots):
        raise RuntimeError(f"The text has {len(slots)} image tokens, but its images gave {count} vectors.")
    return text.index_copy(0, slots, torch.cat(list(images)).to(text.dtype)) if images else text
