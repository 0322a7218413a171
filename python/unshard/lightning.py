"""A Lightning callback that saves through a `Checkpointer` and resumes from it."""

import contextlib
import copy
import os
import sys
import time
import warnings
from typing import Any, Literal

# The two distributions have classes of their own, so follow the one that the program uses.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

from . import _native
from ._checkpoint import Path
from ._errors import Error
from .torch import Checkpointer, Resumed, _metrics, _random

__all__ = ["CheckpointCallback"]

# How long a failing rank gives the others to finish the same save before it writes a whole one by itself.
GRACE_SECONDS = 2.0


class CheckpointCallback(pl.Callback):
    """Saves every `every_n_train_steps` optimizer steps (else after each epoch), at the end, and on an exception.

    `trainer.fit` resumes from the newest complete checkpoint in `run_dir`, unless `resume` is False or the path of
    another one. Pass `enable_checkpointing=False` to the Trainer. The other arguments are the `Checkpointer`'s.
    """

    def __init__(
        self,
        run_dir: Path,
        every_n_train_steps: int | None = None,
        *,
        resume: bool | Path = True,
        keep: int | None = 3,
        timeout: float = 600,
        writers: Literal["all", "rank0"] = "all",
    ) -> None:
        if every_n_train_steps is not None and every_n_train_steps < 1:
            raise Error(f"`every_n_train_steps` must be at least 1, not {every_n_train_steps}")
        self._run_dir, self._every, self._resume = run_dir, every_n_train_steps, resume
        self._keep, self._timeout, self._writers = keep, timeout, writers
        self._saver: Checkpointer | None = None
        self.resumed: Resumed | None = None
        """What the last `fit` resumed from."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._saver = Checkpointer(self._run_dir, self._keep, self._timeout, self._writers)
        self._random: dict[str, Any] | None = None
        self._boundary: dict[str, Any] | None = None
        self._is_updating = False
        self.resumed = None
        if self._resume is not False and trainer.ckpt_path is None:
            path = None if self._resume is True else self._resume
            self.resumed = self._saver.resume(pl_module, trainer.optimizers, strict=pl_module.strict_loading, path=path)
        if self.resumed:
            self._restore(trainer, pl_module, self.resumed)
        self._saved_step = self.resumed.step if self.resumed else trainer.global_step

    def _restore(self, trainer: Any, pl_module: Any, resumed: Resumed) -> None:
        if not isinstance(resumed.extra, dict) or "loops" not in resumed.extra:
            hint = "load its weights with unshard.torch.load_into, and give the callback a folder of its own"
            raise Error(f"{resumed.path} was not saved by this callback", hint=hint)
        own = dict(resumed.per_rank or {})
        self._random = own.pop("random", None)
        # The Trainer restores its loops, schedulers and loss scaler from this once the hook returns.
        connector = trainer._checkpoint_connector
        connector._loaded_checkpoint = resumed.extra | own | {"optimizer_states": []}
        connector.restore_datamodule()
        pl_module.on_load_checkpoint(connector._loaded_checkpoint)
        connector.restore_callbacks()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        if self.resumed and loop.epoch_loop.batch_progress.is_last_batch:
            # Only this epoch's last hooks remain, but Lightning would ask for one more batch.
            loop._data_fetcher.done, loop._data_fetcher.batches = True, []

    def _restore_random(self, pl_module: Any) -> None:
        """As late as can be, since making the data loader's iterator draws from the generators."""
        if self._random:
            _random.restore(self._random, pl_module.device)
        self._random = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._restore_random(pl_module)
        self._step_before = trainer.global_step

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._restore_random(pl_module)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._is_updating = True

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step
        if step == self._step_before:
            return
        self._note_boundary(trainer, pl_module)
        if step // self._every > self._step_before // self._every if self._every else trainer.is_last_batch:
            self._save(trainer, pl_module)

    def _note_boundary(self, trainer: Any, pl_module: Any) -> None:
        """Keeps what the next batch changes before the weights, so that an exception in it can save this moment."""
        loops = copy.deepcopy(trainer._checkpoint_connector._get_loops_state_dict())
        # With the batch counted as complete, a resume at the end of an epoch still runs that epoch's last hooks,
        # which is where metrics are computed and reset.
        for progress in ("total", "current"):
            counts = loops["fit_loop"]["epoch_loop.batch_progress"][progress]
            counts["completed"] = counts["processed"]
        loops["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
        self._boundary = {
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "loops": loops,
            "random": _random.capture(pl_module.device),
            "metrics": _metrics.capture(pl_module),
        }
        self._is_updating = False

    def _save(self, trainer: Any, pl_module: Any, alone: bool = False) -> None:
        assert self._saver and self._boundary
        boundary, precision, data = self._boundary, trainer.precision_plugin, trainer.datamodule
        extra = {
            "epoch": boundary["epoch"],
            "global_step": boundary["step"],
            "pytorch-lightning_version": pl.__version__,
            "loops": boundary["loops"],
            "callbacks": {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())},
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(pl_module.hparams),
        }
        own = {type(data).__qualname__: state} if data is not None and (state := data.state_dict()) else {}
        extra |= own | ({type(precision).__qualname__: state} if (state := precision.state_dict()) else {})
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, pl_module, extra)
        pl_module.on_save_checkpoint(extra)
        own |= {"loops": boundary["loops"], "random": boundary["random"]}
        self._saver._save(boundary["step"], pl_module, trainer.optimizers, extra, own, boundary["metrics"], alone)
        self._saved_step = boundary["step"]

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._boundary and self._boundary["step"] != self._saved_step:
            self._save(trainer, pl_module)
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        saver, self._saver = self._saver, None
        if saver:
            saver.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._saver is None:
            return
        try:
            with contextlib.closing(self._saver):
                self._rescue(trainer, pl_module)
        except Exception as error:
            # The exception that stopped the run is the one to raise.
            warnings.warn(f"saving on this exception failed: {error}", stacklevel=1)
        self._saver = None

    def _rescue(self, trainer: Any, pl_module: Any) -> None:
        assert self._saver
        if self._is_updating:
            progress = trainer.fit_loop.epoch_loop.batch_progress.total
            if progress.processed != progress.started:
                raise Error("it came in the middle of an optimizer step")
            self._note_boundary(trainer, pl_module)
        if self._boundary is None:
            return
        step = self._boundary["step"]
        if self._saver._is_relayed:
            # Waiting for the other ranks could take the whole timeout.
            if trainer.is_global_zero and not self._saves_of(step, finished=True):
                self._save(trainer, pl_module, alone=True)
            return
        # An earlier write that failed has been logged, and must not stop this one.
        with contextlib.suppress(Error):
            self._saver.wait()
        if step != self._saved_step:
            self._save(trainer, pl_module)
        self._saver.wait()
        # Staggered, so that of many ranks that fail together the first to begin a whole save spares the rest.
        deadline = time.monotonic() + GRACE_SECONDS * (1 + trainer.global_rank / trainer.world_size)
        while not self._saves_of(step, finished=True) and time.monotonic() < deadline:
            time.sleep(0.05)
        if not self._saves_of(step, finished=True) and not any("-alone-" in name for name in self._saves_of(step)):
            self._save(trainer, pl_module, alone=True)

    def _saves_of(self, step: int, finished: bool = False) -> list[str]:
        assert self._saver
        saves = _native.saves(self._saver.run_dir)
        ours = [(path, done) for path, attempt, at, done in saves if (attempt, at) == (self._saver._attempt, step)]
        return [os.path.basename(path) for path, done in ours if done or not finished]
