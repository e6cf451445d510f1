"""Keeps the libraries that vlmexp stands on quiet, and off the network."""

import logging
import sys
from functools import cache


@cache
def settle() -> None:
    """Call before a model is loaded."""
    # On some CPUs, importing bitsandbytes (which PEFT does) downloads and runs a kernel from the hub. Hiding the
    # package that it would use makes it take its own kernel.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if hidden is not None:
            sys.modules["kernels"] = hidden

    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():
        disable_progress_bar()
