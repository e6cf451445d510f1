"""The one place where image features enter the text."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge(text: Tensor, slots: Tensor, images: Sequence[Tensor]) -> Tensor:
    """`text` [T, D] with the images' vectors at the indices `slots`.

    It works out of place, since the embeddings may be a leaf that requires gradients.
    """
    vectors = torch.cat([image.flatten(0, -2) for image in images]) if images else text[:0]
    if len(vectors) != len(slots):
        raise RuntimeError(f"The text has {len(slots)} image tokens, but its images gave {len(vectors)} vectors.")
    return text.index_copy(0, slots, vectors.to(text.dtype)) if images else text
