"""InternLM-XComposer2-4KHD."""

from vlmexp.families.xcomposer.family import XComposer

__all__ = ["XComposer"]
