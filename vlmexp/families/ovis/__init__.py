"""Ovis: images become probabilities over a visual vocabulary, which index a table of their own."""

from vlmexp.families.ovis.ovis2 import Ovis
from vlmexp.families.ovis.ovis2_5 import Ovis2_5

__all__ = ["Ovis", "Ovis2_5"]
