"""Gemma 3: a SigLIP tower, sliding windows, and image tokens that all see each other."""

from vlmexp.families.native import TowerAndProjector
from vlmexp.images import ImageRef


class Gemma3(TowerAndProjector):
    model_types = ("gemma3",)
    unused = ("model.vision_tower.head",)
    bidirectional_images = True

    def image_text(self, image: ImageRef) -> str:
        return self.processor.full_image_sequence
