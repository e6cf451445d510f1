"""Several processes on one run: who they are, how they start, and how they share the model."""
