"""The target of vlmexp's launcher presets. Hydra takes a launcher only from this package."""

from typing import Any

from hydra._internal.core_plugins import basic_launcher


class SubmititLauncher(basic_launcher.BasicLauncher):
    """It only hands over each job with its `hydra.launcher`, as Hydra's own does. `vlmexp.sweeps` submits them."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
