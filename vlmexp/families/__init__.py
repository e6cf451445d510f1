"""Model families. Each file here defines one, and the checkpoint's config decides which is used."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from vlmexp.checkpoint import Checkpoint
from vlmexp.errors import VlmexpError
from vlmexp.families.base import Family


def open_family(checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> Family:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    for family in reversed(Family.registry):  # the latest first, so that a user's own family can replace ours
        if family.recognises(checkpoint.config):
            return family(checkpoint, processor_options)
    known = sorted({model_type for family in Family.registry for model_type in family.model_types})
    raise VlmexpError(
        f"The model '{checkpoint.name}' is of type '{checkpoint.config.get('model_type')}', which vlmexp cannot "
        f"train. It knows: {', '.join(known)}."
    )
