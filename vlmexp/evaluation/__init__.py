"""Loss, generation and answer metrics."""
