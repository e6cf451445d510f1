"""Experiment trackers. They get a copy of what the run folder records."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from textwrap import indent
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from vlmexp.config.schema import Config, LoggerConfig
from vlmexp.errors import VlmexpError, first_line, needs_extra
from vlmexp.runs import Run

PREDICTIONS_LOGGED = 50


def check_logger(config: LoggerConfig) -> None:
    if config.name == "tensorboard" and find_spec("tensorboard") is None:
        raise needs_extra("logger=tensorboard", "tensorboard")
    if config.name == "wandb" and config.mode == "online":
        import wandb

        try:
            logged_in = wandb.login(prompt=False, verify=True)
        except wandb.Error as error:
            raise VlmexpError(f"W&B refused the login: {first_line(error)}") from error
        if not logged_in:
            raise VlmexpError("logger.mode=online needs a W&B key: run `wandb login`, or set WANDB_API_KEY.")


@contextmanager
def open_logger(config: Config, run: Run, run_id: str) -> Iterator[Logger | None]:
    if config.logger.name == "none":
        yield None
    elif config.logger.name == "tensorboard":
        board = TensorBoardLogger(run.folder, name="tensorboard", version="", default_hp_metric=False)
        board.log_hyperparams(config.flat())
        try:
            yield board
        finally:
            board.finalize("success")
    else:
        import wandb

        # The mode is passed outright, so that no WANDB_MODE in the environment can turn uploads on.
        with wandb.init(
            project=config.logger.project,
            entity=config.logger.entity,
            name=run.folder.name,
            group=config.logger.group,
            id=run_id,
            resume="allow" if config.logger.mode == "online" else None,
            dir=os.fspath(run.folder),
            config=config.model_dump(mode="json"),
            mode=config.logger.mode,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, silent=config.logger.mode == "offline"),
        ) as experiment:
            experiment.define_metric("*", step_metric="trainer/global_step")
            yield WandbLogger(experiment=experiment)


def log_outcome(logger: Logger | None, metrics: Mapping[str, float], records: Sequence[Mapping[str, Any]]) -> None:
    """The final scores, and a sample of the predictions without their images."""
    sample = records[:: max(1, len(records) // PREDICTIONS_LOGGED)][:PREDICTIONS_LOGGED]
    columns = [name for name in sample[0] if name != "images"] if sample else []
    rows = [[record.get(name) for name in columns] for record in sample]
    if isinstance(logger, WandbLogger):
        if rows:
            logger.log_table("predictions", columns, rows)
        logger.experiment.summary.update(metrics)  # with eval.use_best they are not the last that were logged
    elif isinstance(logger, TensorBoardLogger) and rows:
        text = "\n\n".join("\n".join(map("{}: {!r}".format, columns, row)) for row in rows)
        logger.experiment.add_text("predictions", indent(text, "    "))  # as a block of code, since it reads Markdown
