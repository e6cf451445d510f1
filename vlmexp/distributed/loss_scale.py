"""Loss scaling for float16, the same under every strategy. PyTorch's scaler cannot see DeepSpeed's gradients."""

from dataclasses import dataclass

FIRST_SCALE = 2.0**16
STEPS_BEFORE_DOUBLING = 2000


@dataclass
class LossScale:
    value: float  # 1 for no scaling
    good_steps: int = 0

    def record(self, is_finite: bool) -> bool:
        """Adapt to a step's gradient. Return whether it overflowed only because the scale was too high."""
        if self.value == 1:
            return False
        self.good_steps = self.good_steps + 1 if is_finite else 0
        if self.good_steps == STEPS_BEFORE_DOUBLING:
            self.value, self.good_steps = self.value * 2, 0
        elif not is_finite:
            self.value /= 2
        return not is_finite and self.value > 1
