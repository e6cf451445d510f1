"""Attention over a forest of conversations: the tree, the kernels for one call, and their place in transformers."""
