"""Frozen vision features: computed once per image, and kept on disk."""
