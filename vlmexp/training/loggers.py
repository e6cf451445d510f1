"""Experiment trackers. They get a copy of what the run folder records."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from vlmexp.config.schema import Config, LoggerConfig
from vlmexp.errors import VlmexpError, first_line
from vlmexp.runs import Run


def check_logger(config: LoggerConfig) -> None:
    if config.name == "tensorboard" and find_spec("tensorboard") is None:
        raise VlmexpError("logger=tensorboard needs TensorBoard: pip install tensorboard")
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
