"""The transformers Trainer, with saves that return after a snapshot and resume at any world size."""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import re
import tempfile
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import torch
import transformers

from . import _native, _side_files
from ._checkpoint import Checkpoint
from ._errors import Error
from ._frameworks import peft as peft_api
from ._frameworks import transformers as transformers_api
from ._paths import Location, location, spelled
from ._records import Save
from ._tensor import Request
from .torch import Checkpointer, Resumed, _random
from .torch._model import check_private_api
from .torch._revive import revive
from .torch._transfer import SLAB_BYTES, Transfer

__all__ = ["AsyncCheckpoints", "Trainer"]

transformers_api.check_version()


class AsyncCheckpoints:
    """Put this before a Trainer among a class's bases: `class MyTrainer(AsyncCheckpoints, SFTTrainer)`.

    Saves go to `output_dir` when the Trainer would make one, and `save_total_limit` of them are kept, besides the
    best one.
    """

    unshard_writers: Literal["all", "rank0"] = "all"
    """As the `Checkpointer`'s `writers`."""
    unshard_keep_every: int | None = None
    """As its `keep_every`."""
    unshard_pack: bool = False
    """As its `pack`."""
    unshard_own: str | Iterable[str] = ()
    """As its `own`."""
    _resumed: Resumed | None = None

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint` is as ever, or "auto" to resume if there is a checkpoint and else to begin."""
        transformers_api.check_trainer(self, super())
        peft_api.check_modules(self.model.modules())
        check_private_api(self.model)
        refused = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "a hyperparameter search": self.hp_search_backend is not None,
        }
        if any(refused.values()):
            what = next(name for name, is_used in refused.items() if is_used)
            raise Error(f"{what} needs the Trainer's own checkpoints", "unsupported", "use transformers.Trainer")
        keep, timeout = self.args.save_total_limit or None, self.args.ddp_timeout
        options = {"keep_every": self.unshard_keep_every, "pack": self.unshard_pack, "own": self.unshard_own}
        with Checkpointer(self.args.output_dir, keep, timeout, self.unshard_writers, **options) as self._saver:
            if isinstance(self._saver.run_dir, str):
                _remove_namesake(self.args.output_dir)
            self._written_configs: list[str] | None = None
            chosen = _choose(self._saver, resume_from_checkpoint)
            self._resumed = chosen if isinstance(chosen, Resumed) else None
            if self._resumed is None:
                return super().train(chosen, *args, **kwargs)  # type: ignore[misc]
            state = json.loads(self._resumed.extra["trainer_state"])
            if not self.args.auto_find_batch_size:
                # transformers 4 would go on with the saved size, whatever the arguments and the world size are now.
                state["train_batch_size"] = self.args.train_batch_size
            # The Trainer reads its own state from a folder; the hooks below load the rest.
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "trainer_state.json").write_text(json.dumps(state))
                return super().train(folder, *args, **kwargs)  # type: ignore[misc]

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """As ever. The Trainer would take a bucket's address for a local folder, so that is refused."""
        if isinstance(place := location(self.args.output_dir if output_dir is None else output_dir), str):
            hint = (
                f"pass it a local folder, or export the newest save with `unshard convert {self.args.output_dir} DST`"
            )
            raise Error(f"save_model cannot write to {place}", "unsupported", hint)
        super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]

    def _global_batch(self: Any) -> int:
        return int(self._train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size)

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, transformers.trainer_callback.ExportableState):
                name, states = type(callback).__name__, self.state.stateful_callbacks
                states[name] = (
                    [*states[name], callback.state()] if isinstance(states.get(name), list) else callback.state()
                )
        best = [self.state.best_model_checkpoint]
        if getattr(self.state, "best_global_step", None) == self.state.global_step:
            self.state.best_model_checkpoint = f"{self._saver.run_dir}/{self._saver._next_name(self.state.global_step)}"
        # The best so far stays until the new best has had time to be complete.
        _spare(self._saver, *best, self.state.best_model_checkpoint)
        # Counting every rank's operations would take a collective, and they are near enough equal.
        flos = self.state.total_flos + self.current_flos * self.args.world_size
        scaler = getattr(self.accelerator, "scaler", None)
        extra = {
            "trainer_state": json.dumps(dataclasses.asdict(self.state) | {"total_flos": flos}),
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "global_batch": self._global_batch(),
            "has_optimizer": not self.args.save_only_model,
        }
        optimizer = self.optimizer if extra["has_optimizer"] else None
        if self.args.process_index == 0 and (configs := _side_files.configs(self.model)) != self._written_configs:
            # Beside the saves, where `unshard convert` finds them. A tokenizer is too slow to write every time.
            tokenizer = self.processing_class
            if tokenizer is None:
                tokenizer = getattr(self.data_collator, "tokenizer", None)
            _side_files.write(self._saver.run_dir, self.model, tokenizer)
            self._written_configs = configs
        self._saver.save(
            self.state.global_step, self.model, optimizer, extra=extra, per_rank=_random.capture(self.args.device)
        )

    def _load_callback_state(self: Any) -> None:
        super()._load_callback_state()  # type: ignore[misc]
        if self._resumed:
            # The Trainer forgets a best checkpoint that it cannot see, and only rank 0 need see it.
            self.state.best_model_checkpoint = self._saver._peers.from_first(lambda: self.state.best_model_checkpoint)

    def _load_best_model(self: Any) -> None:
        best = self.state.best_model_checkpoint
        if os.path.basename(best).startswith("checkpoint-"):
            super()._load_best_model()  # type: ignore[misc]
        else:
            self._saver._resume(self.model, None, path=best, only_reads=True)
            # Every rank has now finished its last save.
            _spare(self._saver, best)
            if self.args.process_index == 0:
                self._saver._run.prune(self._saver._run.keeping)

    def _load_from_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        if self._resumed is None:
            super()._load_from_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if self._resumed is None:
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
            return
        extra = self._resumed.extra
        if not extra["has_optimizer"]:
            warnings.warn("it was saved with save_only_model, so the optimizer starts afresh", stacklevel=1)
        if extra["global_batch"] != self._global_batch():
            warnings.warn(
                f"the global batch was {extra['global_batch']} and is now {self._global_batch()}, so the Trainer will "
                "skip or repeat data; change the batch size or the accumulation steps to keep it",
                stacklevel=1,
            )
        optimizer = self.optimizer if extra["has_optimizer"] else None
        self._saver._resume(self.model, optimizer, path=self._resumed.path, only_reads=True)
        self.lr_scheduler.load_state_dict(revive(extra["scheduler"], self.lr_scheduler.state_dict))
        if extra["scaler"] and getattr(self.accelerator, "scaler", None) is not None:
            self.accelerator.scaler.load_state_dict(extra["scaler"])

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        if self._resumed is None:
            super()._load_rng_state(checkpoint)  # type: ignore[misc]
        elif self._resumed.per_rank:
            _random.restore(self._resumed.per_rank, self.args.device)


class Trainer(AsyncCheckpoints, transformers.Trainer):
    """`transformers.Trainer`, saving and resuming through a `Checkpointer`."""


def _spare(saver: Checkpointer, *paths: str | None) -> None:
    run = saver._run
    run.keeping = run.keeping._replace(spared=frozenset(os.path.basename(path) for path in paths if path))


def _remove_namesake(address: str) -> None:
    """The Trainer takes a bucket's address for a local folder, and makes that when it is constructed."""
    with contextlib.suppress(OSError):
        os.removedirs(os.path.normpath(address))


def _choose(saver: Checkpointer, wanted: Any) -> Resumed | str | None:
    """A save of ours to go on from, or the folder of one of the plain Trainer's.

    The Trainer wants its step before it has an optimizer to load, so the ranks first agree on a sound save.
    """
    if not wanted:
        return None
    check = partial(_check_share, saver._peers.rank, saver._peers.world)
    if wanted in (True, "auto"):
        step, plain, unfinished = saver._peers.from_first(partial(_newest_plain_checkpoint, saver.run_dir))
        saves = saver._peers.from_first(lambda: _native.saves(saver.run_dir))
        ours = [Save(*fields) for fields in saves if Save(*fields).is_finished]
        # The run may have begun, or gone on, under the plain Trainer.
        found = None if plain and (not ours or step > ours[-1].step) else saver._resumer.newest(check)
        # Damage can have taken ours back behind it.
        takes_plain = plain and (found is None or step > found.resumed.step)
        reached = found.resumed.step if found and not takes_plain else step
        for later in (number for number in unfinished if number > reached):
            warnings.warn(f"checkpoint-{later} has no trainer_state.json, so it is passed over", stacklevel=3)
        if takes_plain:
            saver._run.go_on_from(step)
            return str(plain)
        if found is None and wanted is True:
            raise ValueError(f"No valid checkpoint found in output directory ({saver.run_dir})")
    elif saver._peers.from_first(lambda: _native.is_save(spelled(wanted))):
        found = saver._resumer.chosen(wanted, check)
    else:
        return spelled(wanted)
    if found and not (isinstance(found.resumed.extra, dict) and "global_batch" in found.resumed.extra):
        hint = "make a Trainer folder of it with `unshard convert --to trainer`"
        raise Error(f"{found.resumed.path} was not saved by this Trainer", hint=hint)
    return found.resumed if found else None


def _newest_plain_checkpoint(run: Location) -> tuple[int, str | None, list[int]]:
    """Its step and its folder, and the steps of the unfinished ones. The Trainer writes its state last."""
    finished: dict[int, str] = {}
    unfinished = []
    for folder in [] if isinstance(run, str) else run.glob("checkpoint-*"):
        if name := re.fullmatch(r"checkpoint-(\d+)", folder.name):
            if (folder / "trainer_state.json").exists():
                finished[int(name[1])] = str(folder)
            else:
                unfinished.append(int(name[1]))
    step = max(finished, default=0)
    return step, finished.get(step), sorted(unfinished)


def _check_share(rank: int, world: int, checkpoint: Checkpoint, transfer: Transfer) -> None:
    """Reads this rank's share of the save's bytes, which checks them."""
    scratch = torch.empty(SLAB_BYTES, dtype=torch.uint8, device="cpu").numpy()
    for key, declared in list(checkpoint._index.tensors.items())[rank::world]:
        shape, size = tuple(declared.shape), getattr(torch, declared.dtype).itemsize
        total = math.prod(shape) * size
        for at in range(0, total, SLAB_BYTES):
            request = Request(key, (0,) * len(shape), shape, declared.dtype, at // size)
            transfer._reader.read([(request, scratch[: total - at])])
