"""Weights on their way out of a run and back in: adapters, checkpoints in their base's layout, and exports."""
