"""The tuning settings, resolved to the layers and weights of one model."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from transformers import PreTrainedModel

from vlmexp.config.schema import QuantizationConfig, TuningConfig
from vlmexp.errors import VlmexpError, suggest
from vlmexp.families.base import Family, within


@dataclass(frozen=True)
class Selection:
    adapted: list[str]  # layers
    quantized: list[str]  # layers
    whole: list[str]  # modules whose own weights train
    sizes: Counter[str]  # parameters by part, before any of this

    def touches(self, paths: tuple[str, ...]) -> bool:
        """Whether anything under these modules trains."""
        trained = (*self.adapted, *self.whole)
        return any(within(path, paths) for path in trained) or any(within(path, self.whole) for path in paths)


def select(family: Family, net: PreTrainedModel, tuning: TuningConfig, quantization: QuantizationConfig) -> Selection:
    whole = [path for name in tuning.full for path in _modules_named(family, net, name)]
    linear = [path for path, module in net.named_modules() if family.adaptable(net, path, module)]
    free = [path for path in linear if not within(path, whole)]
    if tuning.targets:
        pattern = ".*" if tuning.targets == "all-linear" else tuning.targets
        adapted = [path for path in free if re.fullmatch(pattern, path)]
        if not adapted:
            raise VlmexpError(f"tuning.targets matches no whole path of a linear layer. One such path is {linear[-1]}.")
    else:
        adapted = [path for path in free if within(path, module_paths(family, tuning.lora))]
        for part in tuning.lora:
            if family.parts[part] and not any(within(path, family.parts[part]) for path in adapted):
                raise VlmexpError(f"The {part} part of this model has no linear layer for LoRA. Use tuning.full.")
    for parts in (tuning.lora, tuning.full):
        if "connector" in parts and "vision" not in parts and not family.parts["connector"]:
            raise VlmexpError("This model has no connector part of its own: it lies within the vision part.")
    quantized = [path for path in free if within(path, module_paths(family, quantization.parts))]
    if tuning.init == "loftq" and (plain := set(adapted) - set(quantized)):
        raise VlmexpError(f"tuning.init=loftq corrects quantization, but {min(plain)} is not in quantization.parts.")
    sizes: Counter[str] = Counter()
    for name, weight in net.named_parameters():
        sizes[part_of(family, name)] += weight.numel()
    return Selection(adapted, quantized if quantization.method != "none" else [], whole, sizes)


def module_paths(family: Family, parts: Iterable[str]) -> list[str]:
    for part in parts:
        if part not in family.parts:
            raise VlmexpError(f"Unknown part '{part}'. {suggest(part, family.parts)}")
    return [path for part in parts for path in family.parts[part]]


def part_of(family: Family, name: str) -> str:
    return next((part for part, paths in family.parts.items() if within(name, paths)), "connector")


def _modules_named(family: Family, net: PreTrainedModel, name: str) -> list[str]:
    """A part, or every module whose path ends in this name."""
    if name in family.parts:
        return list(family.parts[name])
    paths = [path for path, _ in net.named_modules()]
    if found := [path for path in paths if f".{path}".endswith(f".{name}")]:
        return found
    endings = [path.rpartition(".")[2] for path in paths if path and not path[-1].isdigit()]
    raise VlmexpError(f"tuning.full: no part or module is called '{name}'. {suggest(name, {*family.parts, *endings})}")
