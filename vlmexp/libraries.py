"""Keeps the libraries that vlmexp stands on quiet, quick to import, and off the network."""

import atexit
import gc
import logging
import sys
from functools import cache


def spare_collections() -> None:
    """For a process that is vlmexp's own. The libraries make millions of objects that last, and Python would search
    them all for cycles again and again while they load, and once more at exit.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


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
