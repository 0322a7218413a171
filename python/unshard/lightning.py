"""A Lightning callback that saves through a `Checkpointer` and resumes from it."""

import contextlib
import time
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from . import _native
from ._checkpoint import Path
from ._errors import Error
from ._frameworks import lightning as lightning_api
from ._lightning.loop import PHASES, Loop, Moment
from ._records import Save
from .torch import Checkpointer, Resumed
from .torch._model import check_private_api, entries
from .torch._revive import revive
from .torch._stateful import sort_out
from .torch._survey import Wanted
from .torch._wrapped import unwrap

__all__ = ["CheckpointCallback"]

_PACKAGES = lightning_api.import_packages()

# How long a failing rank gives the others to finish the same save before it writes a whole one by itself.
GRACE_SECONDS = 2.0


class CheckpointCallback(*(package.Callback for package in _PACKAGES)):  # type: ignore[misc]
    """Saves every `every_n_train_steps` optimizer steps (else after each epoch), at the end, and on an exception.

    `trainer.fit` resumes from the newest complete checkpoint in `run_dir`, unless `resume` is False or the path of
    another one. In the middle of an epoch, a data loader without `state_dict` is read up to where it was, unless
    `replay_data` is False. Pass `enable_checkpointing=False` to the Trainer. The other arguments are the
    `Checkpointer`'s.
    """

    def __init__(
        self,
        run_dir: Path,
        every_n_train_steps: int | None = None,
        *,
        resume: bool | Path = True,
        replay_data: bool = True,
        keep: int | None = 3,
        timeout: float = 600,
        writers: Literal["all", "rank0"] = "all",
        keep_every: int | None = None,
        pack: bool = False,
        own: str | Iterable[str] = (),
    ) -> None:
        if every_n_train_steps is not None and every_n_train_steps < 1:
            raise Error(f"`every_n_train_steps` must be at least 1, not {every_n_train_steps}")
        self._run_dir, self._every, self._resume = run_dir, every_n_train_steps, resume
        self._keep, self._timeout, self._writers, self._pack = keep, timeout, writers, pack
        self._keep_every, self._own = keep_every, own if isinstance(own, str) else tuple(own)
        self._replay_data = replay_data
        self._saver: Checkpointer | None = None
        self._loop: Loop | None = None
        self.resumed: Resumed | None = None
        """What the last `fit` resumed from."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        pl = lightning_api.package_of(trainer)
        lightning_api.check_trainer(pl, trainer)
        check_private_api(pl_module)
        self._saver = Checkpointer(
            self._run_dir,
            self._keep,
            self._timeout,
            self._writers,
            keep_every=self._keep_every,
            pack=self._pack,
            own=self._own,
        )
        on_moment, on_end = partial(self._save_if_due, trainer), partial(self._save_last, trainer)
        self._loop = Loop(pl, trainer, on_moment, on_end, self._replay_data)
        self.resumed = None
        if self._resume is not False and trainer.ckpt_path is None:
            path = None if self._resume is True else self._resume
            found = self._saver._resume(pl_module, trainer.optimizers, strict=pl_module.strict_loading, path=path)
            self.resumed = found.resumed if found else None
        if self.resumed:
            self._loop.resumed = _restore(trainer, pl_module, self.resumed)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_step = self._last_step = trainer.global_step

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._loop:
            self._loop.is_updating = True

    def _save_if_due(self, trainer: Any, moment: Moment) -> None:
        last, self._last_step = self._last_step, moment.step
        if moment.step // self._every > last // self._every if self._every else moment.phase == "ended":
            self._save(trainer, moment)

    def _save_last(self, trainer: Any) -> None:
        if self._loop and self._loop.moment and self._loop.moment.step != self._saved_step:
            self._save(trainer, self._loop.moment)

    def _save(self, trainer: Any, moment: Moment, alone: bool = False, repeat: int | None = None) -> None:
        assert self._saver
        module, precision, data = trainer.lightning_module, trainer.precision_plugin, trainer.datamodule
        own = {type(data).__qualname__: state} if data is not None and (state := data.state_dict()) else {}
        own |= {"loops": moment.loops, "logged": moment.logged}
        weights = _state_dict(module)
        extra: dict[str, Any] = own | {
            "epoch": moment.epoch,
            "global_step": moment.step,
            "unshard_phase": moment.phase,
            "pytorch-lightning_version": lightning_api.package_of(trainer).__version__,
            "state_dict": dict(weights),
            "optimizer_states": [],
            "callbacks": _callback_states(trainer),
            "lr_schedulers": _scheduler_states(trainer),
            "hyper_parameters": dict(module.hparams),
        }
        extra |= {type(precision).__qualname__: state} if (state := precision.state_dict()) else {}
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, module, extra)
        module.on_save_checkpoint(extra)
        # The module's own are saved anyway. What a hook put there, such as averaged weights, is kept beside them.
        extra["state_dict"] = {k: v for k, v in extra.get("state_dict", {}).items() if v is not weights.get(k)}
        own |= {"random": moment.random, "epoch_random": moment.epoch_random}
        wanted = Wanted(
            module, unwrap(trainer.optimizers), sort_out(None), extra, {"per_rank": own, "metrics": moment.metrics}
        )
        # Only a rescue names its repeat, and then the other ranks may be gone.
        self._saver._save(moment.step, wanted, alone, repeat, None if repeat is None else GRACE_SECONDS)
        self._saved_step = moment.step

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def _close(self, has_failed: bool = False) -> None:
        saver, loop, self._saver, self._loop = self._saver, self._loop, None, None
        if loop:
            loop.release()
        if saver:
            saver._close(listens=not has_failed)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            try:
                if self._loop and (moment := self._loop.go_back()):
                    self._rescue(trainer, moment)
            finally:
                self._close(has_failed=True)
        except Exception as error:
            # The exception that stopped the run is the one to raise.
            warnings.warn(f"saving on this exception failed: {error}", stacklevel=1)

    def _rescue(self, trainer: Any, moment: Moment) -> None:
        assert self._saver
        step = moment.step
        if self._saver._is_relayed:
            # Waiting for the other ranks could take the whole timeout.
            if trainer.is_global_zero and not self._saves_of(step, finished=True):
                self._save(trainer, moment, alone=True)
            return
        # An earlier write that failed has been logged, and must not stop this one.
        with contextlib.suppress(Error):
            self._saver.wait()
        if step != self._saved_step:
            # Ranks that failed on either side of a validation or an epoch's end must not add up to one save.
            usual = PHASES.index("batch" if self._every else "ended")
            self._save(trainer, moment, repeat=abs(PHASES.index(moment.phase) - usual))
        self._saver.wait()
        # Staggered, so that of many ranks that fail together the first to begin a whole save spares the rest.
        deadline = time.monotonic() + GRACE_SECONDS * (1 + trainer.global_rank / trainer.world_size)
        while not self._saves_of(step, finished=True) and time.monotonic() < deadline:
            time.sleep(0.05)
        if not self._saves_of(step, finished=True) and not any(save.is_alone for save in self._saves_of(step)):
            self._save(trainer, moment, alone=True)

    def _saves_of(self, step: int, finished: bool = False) -> list[Save]:
        assert self._saver
        saves = _native.saves(self._saver.run_dir)
        ours = [save for save in saves if (save.attempt, save.step) == (self._saver._run.attempt, step)]
        return [save for save in ours if save.is_finished or not finished]


def _state_dict(module: Any) -> dict[str, Any]:
    return {name: entry.value.detach() if entry.is_weight else entry.value for name, entry in entries(module).items()}


def _callback_states(trainer: Any) -> dict[str, Any]:
    return {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}


def _scheduler_states(trainer: Any) -> list[Any]:
    return [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]


def _restore(trainer: Any, module: Any, resumed: Resumed) -> dict[str, Any]:
    if not isinstance(resumed.extra, dict) or "unshard_phase" not in resumed.extra:
        hint = "load its weights with unshard.torch.load_into, and give the callback a folder of its own"
        raise Error(f"{resumed.path} was not saved by this callback", hint=hint)
    saved: dict[str, Any] = resumed.extra | (resumed.per_rank or {})
    saved["state_dict"] = _state_dict(module) | saved["state_dict"]
    saved["optimizer_states"] = []
    saved["callbacks"] = revive(saved.get("callbacks", {}), partial(_callback_states, trainer))
    saved["lr_schedulers"] = revive(saved.get("lr_schedulers", []), partial(_scheduler_states, trainer))
    if (key := type(trainer.datamodule).__qualname__) in saved:
        saved[key] = revive(saved[key], trainer.datamodule.state_dict)
    # The Trainer restores its loops, schedulers and loss scaler from this once the hook returns.
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = saved
    connector.restore_datamodule()
    module.on_load_checkpoint(saved)
    connector.restore_callbacks()
    return saved
