"""Model families. The checkpoint's config decides which is used; see docs/extending.md."""

import importlib
import pkgutil

from vlmexp.config.schema import ModelConfig
from vlmexp.families.base import Family
from vlmexp.families.generic import Generic
from vlmexp.plugins import load_plugin
from vlmexp.pretrained import Checkpoint


def known_families() -> list[type[Family]]:
    """A user's own first, so that it can replace one of ours."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Family.registry, key=lambda family: not family.__module__.startswith(f"{__name__}."))[::-1]


def open_family(checkpoint: Checkpoint, settings: ModelConfig) -> Family:
    for name in settings.plugins:
        load_plugin(name, "model.plugins")
    family = next((family for family in known_families() if family.recognises(checkpoint.config)), Generic)
    return family(checkpoint, settings)
