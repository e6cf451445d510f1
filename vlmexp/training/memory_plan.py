"""The micro-batch budget and activation checkpointing that fit a GPU, where the settings leave them open."""

from vlmexp.checks.estimates import Estimates
from vlmexp.config.schema import Config
from vlmexp.data.examples import Counts

USABLE_SHARE = 0.85  # the rest is for the CUDA context, buffers of communication and fragmentation
MARGIN = 1.5  # on the estimate of the activations
BUDGETS = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 512)


def fit_to_device(estimates: Estimates, counts: Counts, device_bytes: int, strategy: str, ranks: int) -> Config:
    """Checkpointing costs a third more time, so it comes on only if the longest row does not fit without it."""
    config, longest = estimates.config, int(counts.tokens.max())
    image_share, target_share = (count.sum() / counts.tokens.sum() for count in (counts.image_tokens, counts.targets))

    def fits(tokens: int, checkpointing: bool) -> bool:
        tokens = max(tokens, longest)
        sizes = tokens, int(tokens * image_share), int(tokens * target_share)
        memory = estimates.memory(strategy, ranks, *sizes, checkpointing)
        return memory.weights + memory.optimizer + MARGIN * memory.activations <= USABLE_SHARE * device_bytes

    checkpointing, budget = config.trainer.activation_checkpointing, config.trainer.micro_batch_tokens
    if checkpointing is None:
        checkpointing = not fits(budget or BUDGETS[-1], False)
    budget = budget or next((tokens for tokens in BUDGETS if fits(tokens, checkpointing)), BUDGETS[-1])
    trainer = config.trainer.model_copy(
        update={"activation_checkpointing": checkpointing, "micro_batch_tokens": budget}
    )
    return config.model_copy(update={"trainer": trainer})
