"""The root module: encode images, merge, decode, score."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlmexp.attention import Attention, TreeAttention, decoder_arguments
from vlmexp.batch import Batch, Tensors
from vlmexp.families.base import Family, Stage, within
from vlmexp.loss import target_losses


class VisionLanguageModel(nn.Module):
    """A family's model behind one `forward`. Wrap it once it is settled which weights train.

    The leading image stages that no training touches are `frozen_stages`. They run outside `forward`, without
    gradients, and a batch brings their output.
    """

    def __init__(self, family: Family, net: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.family = family
        self.net = net
        self.compute_dtype = dtype
        stages = family.stages(net)
        cut = next((index for index, stage in enumerate(stages) if stage.random or self._is_tuned(stage)), len(stages))
        self.frozen_stages, self.tuned_stages = stages[:cut], stages[cut:]

    def forward(self, batch: Batch, attention: Attention | None = None, logits_at: Tensor | None = None) -> Tensor:
        """The loss of each of the batch's targets [N], or the logits at the given tokens."""
        with self.autocast():
            encoded = self._run(self.tuned_stages, list(batch.features.values()))  # each distinct image once
            batch = replace(batch, features=dict(zip(batch.features, encoded, strict=True)))
            wanted = batch.sources if logits_at is None else logits_at
            arguments = decoder_arguments(attention or TreeAttention(batch))
            states = self.family.decode(self.net, batch, wanted, **arguments)  # [N, D]
            head = partial(self.family.logits, self.net)
            if logits_at is not None:
                return head(states)
            return target_losses(head, states, batch.targets, self.family.vocab_size)

    @torch.no_grad()
    def encode_frozen(self, pixels: list[Tensors]) -> list[Tensors]:
        with self.autocast():
            return self._run(self.frozen_stages, pixels)

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor that the frozen stages read."""
        for stage in self.frozen_stages:
            for path in stage.modules:
                for name, weight in self.net.get_submodule(path).state_dict(prefix=f"{path}.").items():
                    if not within(name, self.family.unused):  # a checkpoint may lack these, which leaves them random
                        yield name, weight

    @property
    def device(self) -> torch.device:
        return self.net.get_input_embeddings().weight.device

    def train(self, mode: bool = True) -> "VisionLanguageModel":
        super().train(mode)
        for stage in self.frozen_stages:  # dropout there would make fresh and cached features differ
            for path in stage.modules:
                self.net.get_submodule(path).eval()
        return self

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def _is_tuned(self, stage: Stage) -> bool:
        return any(
            isinstance(module, BaseTunerLayer)
            or any(weight.requires_grad for weight in module.parameters(recurse=False))
            for path in stage.modules
            for module in self.net.get_submodule(path).modules()
        )

    def _run(self, stages: Sequence[Stage], images: list[Tensors]) -> list[Tensors]:
        """Images whose tiles have one shape go through a stage together, so that nothing is padded."""
        images = list(images)
        for stage in stages:
            alike = defaultdict(list)
            for index, image in enumerate(images):
                alike[tuple(tensor.shape[1:] for tensor in image.values())].append(index)
            for indices in alike.values():
                members = [images[index] for index in indices]
                tiles = [len(next(iter(member.values()))) for member in members]
                output = stage.run({name: self._join([m[name] for m in members]) for name in members[0]})
                for index, *parts in zip(indices, *(tensor.split(tiles) for tensor in output.values()), strict=True):
                    images[index] = dict(zip(output, parts, strict=True))
        return images

    def _join(self, tensors: list[Tensor]) -> Tensor:
        joined = torch.cat(tensors).to(self.device)
        return joined.to(self.compute_dtype) if joined.is_floating_point() else joined
