"""A user's own code, named in the settings: a data source, a metric or a family."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from vlmexp.errors import VlmexpError, first_line


def load_plugin(name: str, setting: str) -> Any:
    """`module` or `module.function`, installed or in the current folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise VlmexpError(f"{setting}: '{name}' cannot be imported: {first_line(error)}") from error
