"""Model families. The checkpoint's config decides which is used; see docs/adding-a-family.md."""

import importlib
import pkgutil

from vlmexp.checkpoint import Checkpoint
from vlmexp.config.schema import ModelConfig
from vlmexp.families.base import Family
from vlmexp.families.generic import Generic


def open_family(checkpoint: Checkpoint, settings: ModelConfig) -> Family:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    # The latest first, so that a user's own family can replace one of ours.
    family = next((family for family in reversed(Family.registry) if family.recognises(checkpoint.config)), Generic)
    return family(checkpoint, settings)
