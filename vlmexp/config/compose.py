"""Hydra overrides to a validated config. This is the only module that imports Hydra."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlmexp.config.identity import run_name
from vlmexp.config.schema import DOT, Config, unknown_key, validate
from vlmexp.console import say
from vlmexp.errors import VlmexpError, first_line, suggest

_PACKAGE = Path(__file__).parents[1]
CONF = next(folder for folder in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if folder.is_dir())  # wheel, checkout
GROUPS = sorted(path.name for path in CONF.iterdir() if path.is_dir())
RATES = "optim.part_lr."
OPEN_SECTIONS = ("model.processor.", "model.options.", RATES[:-1])  # their keys are not fixed, so they need no '+'

# The run folder is made by vlmexp once the checks have passed, so Hydra is to write nothing for a single run.
_QUIET_HYDRA = [
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra.sweep.subdir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.job.chdir=false",
]

ConfigStore.instance().store(name="schema", node=Config().model_dump(mode="json"))


def compose(overrides: Sequence[str], base: Config | None = None) -> Config:
    """The overrides applied to `conf/train.yaml`, or to the config of an earlier run."""
    name = "train"
    if base is not None:
        name = "earlier_run"
        node = {
            "defaults": ["_self_", {"data": None}, {"quantization": None}],
            **_escaped(base.model_dump(mode="json")),
        }
        ConfigStore.instance().store(name=name, node=node)
    with _explained(), _own_hydra(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return _validated(hydra.compose(name, [_normalised(override) for override in overrides]))


def launch(task: Callable[[Config], object], arguments: Sequence[str]) -> None:
    """Hand the command line to Hydra, which runs `task` once, or for each job of a sweep."""

    single: list[DictConfig] = []

    def job(composed: DictConfig) -> None:
        runtime = HydraConfig.get()
        if runtime.mode != RunMode.MULTIRUN:
            return single.append(composed)  # it runs outside Hydra, which would add to any error message
        config = _validated(composed)
        folder = Path(runtime.sweep.dir).absolute() / run_name(config, in_sweep=True)
        say(f"\nJob {runtime.job.num}: {' '.join(runtime.overrides.task)}")
        task(config.model_copy(update={"output_dir": str(folder)}))

    flags = [argument for argument in arguments if "=" not in argument or argument.startswith("-")]
    overrides = [_normalised(argument) for argument in arguments if argument not in flags]
    folders = [value for key, _, value in (o.partition("=") for o in overrides) if key == "output_dir"]
    sweep_dir = f"hydra.sweep.dir={folders[-1] if folders else 'outputs/sweep'}"
    sys.argv = ["vlmexp train", *_QUIET_HYDRA, sweep_dir, *overrides, *flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # let errors through, to be explained here
    with _explained():
        hydra.main(str(CONF), "train", version_base="1.3")(job)()
        for composed in single:
            task(_validated(composed))


def plain_value(text: str) -> str:
    """Free text from the command line, such as a prompt: as typed, unless all of it is in Hydra's quotes."""
    try:
        value = OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException:
        return text
    return value if isinstance(value, str) and text[:1] in ("'", '"') else text


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_escaped(config.model_dump(mode="json")))


def read_config(path: Path) -> Config:
    try:
        return _validated(OmegaConf.load(path))
    except VlmexpError as error:
        raise VlmexpError(f"{path}: {error}") from error


def _validated(composed: Any) -> Config:
    return validate(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def _escaped(value: Any) -> Any:
    """A resolved value may spell `${`, which must not be resolved a second time."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _normalised(override: str) -> str:
    """Quote a value that Hydra's grammar refuses, as it does many file names."""
    key, _, value = override.partition("=")
    if (name := key.lstrip("+")).startswith(RATES):
        key = RATES + name.removeprefix(RATES).replace(".", DOT)
    if key.startswith(OPEN_SECTIONS):
        key = f"++{key}"
    try:
        OverridesParser.create().parse_override(f"{key}={value}" if "=" in override else override)
    except HydraException:
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return f"{key}={value}" if "=" in override else override


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Step aside from a Hydra application that calls vlmexp, and put it back afterwards."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = outer


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        if not error.options:
            raise VlmexpError(first_line(error)) from None
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = " For a hub id or a folder, use model.path=..." if group.startswith("model") else ""
        raise VlmexpError(f"Unknown {group} '{option}'. {suggest(option, error.options)}{hint}") from None
    except (HydraException, OmegaConfBaseException) as error:
        if unknown := re.match(r"Could not override '([^']+)'", str(error)):
            raise VlmexpError(unknown_key(unknown[1], GROUPS)) from None
        raise VlmexpError(str(error).strip()) from None
