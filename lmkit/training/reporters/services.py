"""The reporters for TensorBoard and for Weights & Biases."""

import os
import secrets
from pathlib import Path
from typing import Any

from lmkit.config import Config
from lmkit.errors import UserError, import_extra
from lmkit.registry import register_reporter
from lmkit.training.reporters.base import Reporter, Row

WANDB_ID = "wandb_id.txt"  # in the save folder


def _numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in ("split", "num_updates")}


@register_reporter("tensorboard")
class TensorBoardReporter(Reporter):
    """Writes TensorBoard logs. Each split has a sub-folder, as in fairseq, so that their curves share a chart."""

    def __init__(self, cfg: Any, run: Config) -> None:
        super().__init__(cfg, run)
        self._module = import_extra("torch.utils.tensorboard", "logs", "TensorBoard logging")
        self._folder = Path(run.common.tensorboard_logdir or Path(run.checkpoint.save_dir, "tensorboard")).expanduser()
        self._writers: dict[str, Any] = {}
        self._first_step: int | None = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write into --tensorboard-logdir {self._folder}: {error.strerror}.") from None

    def start(self, updates: int) -> None:
        self._first_step = updates + 1  # hides what a crashed launch logged beyond its checkpoint

    def row(self, row: Row) -> None:
        split = row["split"].removesuffix("_tail")
        if split not in self._writers:
            self._writers[split] = self._module.SummaryWriter(self._folder / split, purge_step=self._first_step)
        for name, value in _numbers(row).items():
            self._writers[split].add_scalar(name, value, row.get("num_updates", 0))
        self._writers[split].flush()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


@register_reporter("wandb")
class WandbReporter(Reporter):
    """Logs to Weights & Biases. It keeps the W&B run's id in the save folder, so a resumed training continues it."""

    def __init__(self, cfg: Any, run: Config) -> None:
        super().__init__(cfg, run)
        self._wandb = import_extra("wandb", "logs", "Logging to Weights & Biases")
        self._session: Any = None

    def start(self, updates: int) -> None:
        folder = Path(self.run.checkpoint.save_dir).expanduser().resolve()
        id_file = folder / WANDB_ID
        if not (updates and id_file.exists()):
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        name, log_folder = os.environ.get("WANDB_NAME", folder.name), os.environ.get("WANDB_DIR", folder)
        self._open(id=id_file.read_text().strip(), resume="allow", name=name, dir=log_folder)

    def _open(self, **options: Any) -> None:
        try:
            self._session = self._wandb.init(
                project=self.run.common.wandb_project, config=self.run.to_dict(), **options
            )
        except self._wandb.Error as error:
            raise UserError(f"Weights & Biases: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        self._session.define_metric("*", step_metric="num_updates")

    def row(self, row: Row) -> None:
        if self._session is None:
            self._open()
        split = row["split"].removesuffix("_tail")
        metrics = {f"{split}/{name}": value for name, value in _numbers(row).items()}
        self._session.log(metrics | {"num_updates": row.get("num_updates", 0)})

    def close(self) -> None:
        if self._session is not None:
            self._session.finish()
