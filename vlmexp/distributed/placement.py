"""Where this process stands among those of a run, as its launcher's environment tells."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def detect(cls) -> "Placement | None":
        """Under torchrun, vlmexp's own launcher, or srun with several tasks. None if nothing has launched ranks."""
        variables = os.environ
        if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= variables.keys():
            return cls(*(int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
        # SLURM_NTASKS is also set in a batch script, where there is only this process; a step's count is not.
        if (tasks := int(variables.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            return cls(int(variables["SLURM_PROCID"]), tasks, int(variables["SLURM_LOCALID"]))
        return None


def is_first_rank() -> bool:
    """Of several ranks, only the first prints."""
    return (Placement.detect() or Placement()).rank == 0
