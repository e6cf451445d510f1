"""One real pass, forward and backward, under the run's own strategy. It changes no weight."""

import math

import numpy as np
import torch

from vlmexp.batch import Example
from vlmexp.data.examples import Examples
from vlmexp.data.packing import pack
from vlmexp.data.schedule import Schedule
from vlmexp.distributed.strategies import Strategy
from vlmexp.errors import VlmexpError
from vlmexp.families.base import within
from vlmexp.features.source import FeatureSource
from vlmexp.tuning.assembly import Tuned
from vlmexp.tuning.vocabulary import ROWS
from vlmexp.weights.stored import aliases, plain_name


def probe_example(examples: Examples, schedule: Schedule) -> Example:
    """The shortest row that the run trains on, among those with an image if there are any."""
    rows = examples.data.train
    order = np.lexsort((examples.counts["train"].tokens, rows.first_images == 0, schedule.visits() == 0))
    return examples.chat.encode([rows[int(order[0])]])[0]


def check_gradients(tuned: Tuned, strategy: Strategy, features: FeatureSource, example: Example) -> str:
    """Each part that is to train must get a gradient, no other may, and the loss must be finite."""
    model, selection, origin = tuned.model, tuned.selection, example.conversation.origin
    chosen, names = [*selection.adapted, *selection.whole], aliases(model.net)
    for name in strategy.weights:
        if not name.endswith(ROWS) and not any(within(alias, chosen) for alias in names[plain_name(name)]):
            raise VlmexpError(f"The weight {name} takes a gradient, although the tuning settings leave it frozen.")

    torch.manual_seed(strategy.config.seed)
    (batch,) = pack([example], model.family, len(example))
    with strategy.micro_batch(is_last=True):
        losses = strategy.forward(features.attach(batch, features.fetch([example])))
        strategy.backward(losses.mean() / strategy.world_size)
    norms = strategy.update(by_part=True, apply=False).by_part

    loss = strategy.ranks.sum(losses.mean().item())[0] / strategy.world_size
    overflow_is_normal = strategy.loss_scale.value != 1
    if not math.isfinite(loss) or not (overflow_is_normal or all(map(math.isfinite, norms.values()))):
        hint = " float16 overflows easily; try model.dtype=bfloat16." if model.compute_dtype == torch.float16 else ""
        raise VlmexpError(f"The loss or its gradient is not finite on {origin}, before any training.{hint}")
    for part, paths in model.family.parts.items():
        is_reached = bool(example.images) or part == "language"
        if is_reached and selection.touches(paths) and norms.get(part, 0) == 0:
            raise VlmexpError(f"The {part} part is set to train, but gets no gradient from {origin}.")
    gradients = ", ".join(f"{part} {norm:.3g}" for part, norm in norms.items())
    return f"loss {loss:.3f} on {origin}; gradient norms: {gradients}"
