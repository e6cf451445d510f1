"""The image stages that no training touches."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlmexp.batch import Tensors
from vlmexp.families.base import Family, Stage, within
from vlmexp.hardware import autocast, to_device


def by_shape(images: list[Tensors]) -> list[list[int]]:
    """The indices of images whose tiles have one shape. They can share a call with nothing padded."""
    alike = defaultdict(list)
    for index, image in enumerate(images):
        alike[tuple(tensor.shape[1:] for tensor in image.values())].append(index)
    return list(alike.values())


def run_stages(
    stages: Sequence[Stage], images: list[Tensors], dtype: torch.dtype, device: torch.device
) -> list[Tensors]:
    """In one call each, for images whose tiles have the same shape."""
    tiles = [len(next(iter(image.values()))) for image in images]
    output = {name: torch.cat([to_device(image[name], device) for image in images]) for name in images[0]}
    for stage in stages:  # each is handed `dtype`, as it would be by the cache
        output = stage.run({name: t.to(dtype) if t.is_floating_point() else t for name, t in output.items()})
    pieces = zip(*(tensor.split(tiles) for tensor in output.values()), strict=True)
    return [dict(zip(output, parts, strict=True)) for parts in pieces]


class FrozenStages:
    def __init__(
        self, family: Family, net: PreTrainedModel, count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.family, self.net, self.dtype, self.device = family, net, dtype, device
        self.stages = family.stages(net)[:count]
        self.modules = {path: net.get_submodule(path) for stage in self.stages for path in stage.modules}
        self.reread: Callable[[list[str]], dict[str, Tensor]] | None = None
        self.is_parked = False

    def __bool__(self) -> bool:
        return bool(self.stages)

    @torch.no_grad()
    def encode(self, images: list[Tensors]) -> list[Tensors]:
        self._unpark()
        encoded: dict[int, Tensors] = {}
        with autocast(self.device, self.dtype):
            for indices in by_shape(images):
                group = run_stages(self.stages, [images[index] for index in indices], self.dtype, self.device)
                encoded.update(zip(indices, group, strict=True))
        return [encoded[index] for index in range(len(images))]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor that the output depends on."""
        self._unpark()
        for path, module in self.modules.items():
            for name, weight in module.state_dict(prefix=f"{path}.").items():
                if not within(name, self.family.unused):  # a checkpoint may lack these, which leaves them random
                    yield name, weight

    def separate(self, reread: Callable[[list[str]], dict[str, Tensor]] | None) -> None:
        """Take these modules out of the model, so that no strategy shards them and a rank may run them alone.

        `reread` gives their weights from disk, which allows `park`.
        """
        own = _copy_of_ancestors(self.net, list(self.modules))
        self.stages = self.family.stages(own)[: len(self.stages)]
        for path in self.modules:
            self.net.set_submodule(path, nn.Identity())
        self.reread = reread

    def park(self) -> None:
        """Give up the weights' memory until an image needs encoding."""
        if self.reread and not self.is_parked:
            weights = self._parameters()
            for name, tensor in self.reread(list(weights)).items():
                weights[name].data = tensor
            self.is_parked = True

    def _unpark(self) -> None:
        if self.is_parked:
            for weight in self._parameters().values():
                weight.data = weight.data.to(self.device, self.dtype)
            self.is_parked = False

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {name: w for path, module in self.modules.items() for name, w in module.named_parameters(prefix=path)}


def _copy_of_ancestors(module: nn.Module, paths: list[str]) -> nn.Module:
    """A second way to reach these modules, which stays whole when they are taken out of the first."""
    if "" in paths:
        return module
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name in {path.partition(".")[0] for path in paths}:
        below = [path.partition(".")[2] for path in paths if path.partition(".")[0] == name]
        twin._modules[name] = _copy_of_ancestors(module.get_submodule(name), below)
    return twin
