"""The moments of Lightning's training loop that a run can go on from exactly, and going on from one.

A callback's hooks come before the module's and other callbacks', and before the schedulers that watch a metric, so
the loop's own methods are wrapped for the length of a fit.
"""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Error
from .._frameworks.lightning import is_2_4
from ..torch import _metrics, _random
from ..torch._model import entries
from ..torch._shards import as_bytes, local
from . import logged

# How far the loop has got since the last batch: through its hooks, through what follows it, through the epoch's end.
PHASES = ("batch", "validated", "ended")
# Running statistics are far smaller, and anything larger costs too much to copy at every step.
LARGEST_BUFFER = 256 << 10


@dataclasses.dataclass
class Moment:
    """All that the next batch changes before it changes the weights, so that it can be saved when that batch fails."""

    step: int
    epoch: int
    phase: str
    loops: dict[str, Any]
    logged: dict[str, Any]
    random: dict[str, Any]
    epoch_random: dict[str, Any] | None
    metrics: _metrics.States
    buffers: list[tuple[torch.nn.Module, str, torch.Tensor]]


class Loop:
    """Calls `on_moment` at each new one, and `on_end` before the hooks that end the fit."""

    def __init__(
        self, pl: Any, trainer: Any, on_moment: Callable[[Moment], None], on_end: Callable[[], None], replay_data: bool
    ) -> None:
        self._pl, self._trainer, self._module = pl, trainer, trainer.lightning_module
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._on_moment, self._on_end, self._replay_data = on_moment, on_end, replay_data
        self.moment: Moment | None = None
        self.is_updating = False
        self.resumed: dict[str, Any] | None = None
        """The checkpoint's dictionary, until its epoch is over."""
        self._is_at_moment = self._has_validated = False
        self._before_validation: list[bytes] | None = None
        self._epoch_random: dict[str, Any] | None = None
        self._wrapped: list[tuple[Any, str, Callable[..., Any]]] = [
            (self._epoch, "run", self._run_epoch),
            (self._epoch, "on_run_start", self._catch_up),
            (self._epoch, "advance", self._run_batch),
            (self._epoch, "on_advance_end", self._follow_batch),
            (self._epoch.val_loop, "run", self._validate),
            (self._fit, "on_advance_end", self._end_epoch),
            (self._fit, "on_run_end", self._end_fit),
        ]
        if is_2_4(pl):
            self._wrapped.append((self._fit, "on_advance_start", self._start_epoch))
        for loop, name, wrapper in self._wrapped:
            setattr(loop, name, functools.partial(wrapper, getattr(loop, name)))

    def release(self) -> None:
        for loop, name, _ in self._wrapped:
            vars(loop).pop(name, None)

    def _start_epoch(self, original: Callable[[], None]) -> None:
        """The resumed epoch has been counted and has had its start hooks, which may reset what was just restored."""
        if self.resumed is None:
            original()
            return
        progress = self._fit.epoch_progress
        progress.load_state_dict(self.resumed["loops"]["fit_loop"]["epoch_progress"])
        self._fit.setup_data()
        for loader in self._fit._combined_loader.flattened:
            self._pl.loops.fit_loop._set_sampler_epoch(loader, progress.current.processed)
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._module)

    def _run_epoch(self, original: Callable[..., None], fetcher: Any) -> None:
        if self.resumed is None:
            self._epoch_random = self._capture_random()
        elif self._replay_data:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        original(fetcher)

    def _run_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        step, self._is_at_moment = self._trainer.global_step, False
        original(fetcher)
        # Between these, gradients are being accumulated, and no checkpoint holds those.
        if self._trainer.global_step != step or self._epoch._num_ready_batches_reached():
            self._on_moment(self._note("batch"))

    def _follow_batch(self, original: Callable[..., None], fetcher: Any) -> None:
        def note() -> None:
            schedulers = self._trainer.lr_scheduler_configs
            has_changed = self._has_validated or any(s.reduce_on_plateau and s.interval == "step" for s in schedulers)
            if self._is_at_moment and has_changed:
                self._on_moment(self._note("validated"))

        self._has_validated = False
        _then(functools.partial(original, fetcher), note)

    def _validate(self, original: Callable[[], Any]) -> Any:
        self._before_validation = self._sample_weights() if self.moment else None
        results = original()
        self._before_validation, self._has_validated = None, True
        return results

    def _sample_weights(self) -> list[bytes]:
        values = (entry.value for entry in entries(self._module).values() if entry.is_weight)
        weights = (local(value) for value in values if isinstance(value, torch.nn.Parameter) and value.requires_grad)
        return [as_bytes(weight.flatten()[:16].contiguous()).cpu().numpy().tobytes() for weight in weights]

    def _end_epoch(self, original: Callable[..., None]) -> None:
        resumed, self.resumed = self.resumed, None
        if resumed and resumed["unshard_phase"] == "ended":
            self._trainer._logger_connector.epoch_end_reached()
            self._fit.epoch_progress.increment_processed()
            self._fit.epoch_progress.increment_completed()
        elif self._epoch.done and not self._epoch._num_ready_batches_reached():
            # The run stops in the middle of an epoch, and a longer one goes on from before these hooks.
            self._on_end()
            original()
        else:
            # As it is before the end, so that each phase is restored into the same epoch.
            loops = self._capture_loops()
            loops["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"] = True
            _then(original, lambda: self._on_moment(self._note("ended", loops)))
        if resumed:
            logged.forget(self._trainer)

    def _end_fit(self, original: Callable[..., None]) -> None:
        self._on_end()
        original()

    def _note(self, phase: str, loops: dict[str, Any] | None = None) -> Moment:
        loops = loops or self._capture_loops()
        self.moment = Moment(
            self._trainer.global_step,
            loops["fit_loop"]["epoch_progress"]["current"]["processed"],
            phase,
            loops,
            logged.capture(self._trainer),
            self._capture_random(),
            self._epoch_random,
            _metrics.capture(self._module),
            [
                (module, name, buffer.detach().clone())
                for module in self._module.modules()
                for name, buffer in module._buffers.items()
                if type(buffer) is torch.Tensor and buffer.layout == torch.strided and buffer.nbytes <= LARGEST_BUFFER
            ],
        )
        self.is_updating, self._is_at_moment = False, True
        return self.moment

    def _capture_loops(self) -> dict[str, Any]:
        loops: dict[str, Any] = copy.deepcopy(self._trainer._checkpoint_connector._get_loops_state_dict())
        for progress in ("total", "current"):
            counts = loops["fit_loop"]["epoch_loop.batch_progress"][progress]
            counts["completed"] = counts["processed"]
        return loops

    def go_back(self) -> Moment | None:
        """After an exception: the last moment, with the module's buffers as they were then."""
        if self.is_updating:
            progress = self._epoch.batch_progress.total
            if progress.processed != progress.started:
                raise Error("it came in the middle of an optimizer step")
            return self._note("batch")
        if self._before_validation and self._before_validation != self._sample_weights():
            # Lightning's WeightAveraging validates with the averages in the weights' place.
            for callback in self._trainer.callbacks:
                if hasattr(callback, "_swap_models"):
                    callback._swap_models(self._module)
            if self._before_validation != self._sample_weights():
                raise Error("it came in a validation that had changed the weights")
        for module, name, value in self.moment.buffers if self.moment else ():
            module._buffers[name] = value
        return self.moment

    def _catch_up(self, original: Callable[..., None], fetcher: Any) -> None:
        """Does what the saved run had left to do for its last batch, which Lightning would skip."""
        original(fetcher)
        if self.resumed is None:
            return
        progress, phase = self._epoch.batch_progress, self.resumed["unshard_phase"]
        self._epoch_random = self.resumed.get("epoch_random")
        progress.is_last_batch |= progress.current.ready >= self._trainer.num_training_batches
        if not progress.is_last_batch and self._must_replay(fetcher):
            self._replay(fetcher, progress.current.ready)
        # Only now, since making and reading the data loader's iterator draws from the generators.
        self._restore_random(self.resumed.get("random"))
        self._epoch.restarting = self._fit._restarting = False
        if not is_2_4(self._pl):
            self._epoch.on_iteration_done()
        self._is_at_moment = True
        logged.restore(self._trainer, self._module, self.resumed["logged"])
        if phase == "batch":
            self._epoch.on_advance_end(fetcher)

    def _must_replay(self, fetcher: Any) -> bool:
        """Not where the data keeps its own place, or the module fetches it."""
        assert self.resumed
        has_state = "combined_loader" in self.resumed["loops"]["fit_loop"]["state_dict"]
        has_state |= type(self._trainer.datamodule).__qualname__ in self.resumed
        return self._replay_data and not has_state and hasattr(fetcher, "batches")

    def _replay(self, fetcher: Any, batches: int) -> None:
        self._restore_random(self._epoch_random)
        # The first epoch's iterator is made before the fit begins, and each later one's at the epoch's start.
        if self._trainer.current_epoch > 0:
            iter(fetcher)
        else:
            fetcher.fetched -= batches
        with contextlib.suppress(StopIteration):
            for _ in range(batches):
                next(fetcher)

    def _generators(self) -> list[torch.Generator]:
        loaders = self._fit._combined_loader.flattened
        owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
        return [found for each in owners if isinstance(found := getattr(each, "generator", None), torch.Generator)]

    def _capture_random(self) -> dict[str, Any]:
        return _random.capture(self._module.device) | {"loaders": [each.get_state() for each in self._generators()]}

    def _restore_random(self, state: dict[str, Any] | None) -> None:
        if state:
            _random.restore(state, self._module.device)
            for generator, saved in zip(self._generators(), state["loaders"]):
                generator.set_state(saved)


def _then(work: Callable[[], None], after: Callable[[], None]) -> None:
    """Lightning answers SIGTERM with an exception, as the last thing in these methods."""
    try:
        work()
    except SystemExit as stop:
        if type(stop).__name__ == "SIGTERMException":
            after()
        raise
    after()
