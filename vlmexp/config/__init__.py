"""Settings: their types and defaults, how Hydra composes them, and which of them identify a run."""
