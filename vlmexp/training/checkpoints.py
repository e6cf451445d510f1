"""Training state on disk: the weights that train and their optimizer state, by name and with no pickle.

The data order, learning rate and random state all follow from the step number, so they need no saving.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from vlmexp.errors import VlmexpError, first_line
from vlmexp.files import atomic, remove, write_json
from vlmexp.runs import FORMAT_VERSION, read_versioned
from vlmexp.training.module import FineTuning


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self) -> Path | None:
        return max(self.folder.glob("step-*"), default=None)

    def state(self) -> dict[str, Any]:
        """The latest checkpoint's step and running totals; empty if there is none."""
        latest = self.latest()
        return read_versioned(latest / "state.json") if latest else {}

    def save(self, module: FineTuning, state: dict[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        earlier = list(self.folder.glob("step-*"))
        moments = {
            f"{name}/{kind}": tensor
            for name, weight in module.weights.items()
            for kind, tensor in module.optimizer.state.get(weight, {}).items()
        }
        with atomic(self.folder / f"step-{state['step']:08d}") as folder:
            folder.mkdir()
            save_file({n: w.detach().contiguous() for n, w in module.weights.items()}, folder / "weights.safetensors")
            save_file({n: t.contiguous() for n, t in moments.items()}, folder / "optimizer.safetensors")
            write_json(folder / "state.json", {"format_version": FORMAT_VERSION, **state})
        for path in earlier:
            remove(path)

    @torch.no_grad()
    def restore(self, module: FineTuning) -> None:
        if (latest := self.latest()) is None:
            return
        try:
            weights, moments = load_file(latest / "weights.safetensors"), load_file(latest / "optimizer.safetensors")
        except (OSError, SafetensorError) as error:
            raise VlmexpError(f"The checkpoint {latest} is damaged: {first_line(error)}") from error
        if different := sorted(weights.keys() ^ module.weights.keys()):
            raise VlmexpError(f"The checkpoint {latest} does not fit the model, for example at {different[0]}.")
        for name, weight in module.weights.items():
            weight.copy_(weights[name])
        order = (weight for group in module.optimizer.param_groups for weight in group["params"])
        index = {weight: number for number, weight in enumerate(order)}
        state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in moments.items():
            name, _, kind = key.rpartition("/")
            state[index[module.weights[name]]][kind] = tensor.clone()
        module.optimizer.load_state_dict({**module.optimizer.state_dict(), "state": dict(state)})
