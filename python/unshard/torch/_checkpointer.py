"""Saves that make no collective, and resumes on which all ranks agree. docs/format.md has the protocol."""

import collections
import contextlib
import operator
import os
import secrets
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import torch
from torch import nn

from .. import _native
from .._command import naming_keywords
from .._errors import Error, inert
from .._paths import Path, location
from .._records import Keeping
from . import _metrics, _shards, _stateful, _wrapped
from ._board import Board
from ._collector import without_collection
from ._holdings import number_for
from ._load import Device
from ._model import Model, as_module, check_private_api
from ._peers import Peers, attempt, value_of
from ._pending import PendingSave
from ._restore import Restore, Targets, names_of_all
from ._resume import Found, Resumed, Resumer
from ._run import Run, prove_shared
from ._snapshot import Snapshot
from ._survey import Wanted
from ._wrapped import Optimizers
from ._writer import Writer

__all__ = ["Checkpointer", "Resumed"]


class Checkpointer:
    """Create one on every rank. Only that and `resume` are collective, and they give up after `timeout` seconds.

    `keep` is the number of the newest complete checkpoints to keep, or None for all. Those whose step `keep_every`
    divides stay too. `own` are globs of the parameters and slots that are meant to differ among the ranks without
    being sharded. `pack` compresses the saves without loss, in the background. With `writers="rank0"`, only rank 0
    needs to reach `run_dir`.
    """

    def __init__(
        self,
        run_dir: Path,
        keep: int | None = 3,
        timeout: float = 600,
        writers: Literal["all", "rank0"] = "all",
        *,
        keep_every: int | None = None,
        pack: bool = False,
        own: str | Iterable[str] = (),
    ) -> None:
        keep = _count("keep", keep, "pass None to keep every checkpoint")
        keep_every = _count("keep_every", keep_every, "pass a number of steps, or None")
        globs = [own] if isinstance(own, str) else list(own or ())
        if not all(isinstance(glob, str) for glob in globs):
            raise Error("`own` must hold names", hint='pass globs such as "*.experts.*"')
        if writers not in ("all", "rank0"):
            raise Error(f'`writers` must be "all" or "rank0", not {writers!r}')
        if not timeout > 0:
            raise Error(f"`timeout` must be more than 0 seconds, not {timeout}")
        self.run_dir = location(run_dir)
        self._peers = peers = Peers(timeout)
        if len(set(peers.gather(writers))) > 1:
            raise Error("the ranks disagree on `writers`", hint="pass the same value on every rank")
        self._is_relayed = writers == "rank0" and peers.world > 1
        # Any rank may be the one that prunes, and all do it as rank 0 would.
        token, keep, keep_every = peers.from_first(lambda: (secrets.randbits(32), keep, keep_every))
        globs = sorted(set().union(*peers.gather(globs)))
        prove_shared(self.run_dir, peers, token, self._is_relayed)
        self._board = Board(peers.store)
        self._run = Run(self.run_dir, peers, self._board, Keeping(token, keep or 1, keep_every), keep is not None)
        self._run.look()
        self._writer = Writer(self._run, peers, self._board, globs, self._is_relayed, bool(pack))
        self._resumer = Resumer(self._run, peers, self._is_relayed)
        self._snapshot: Snapshot | None = Snapshot()
        self._pending: list[PendingSave] = []
        self._repeats: collections.Counter[tuple[int, int, bool]] = collections.Counter()
        self._is_closed = self._has_checked_api = False
        self._process = os.getpid()

    def save(
        self,
        step: int | torch.Tensor,
        model: Model | None = None,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Any] | None = None,
        extra: Any = None,
        per_rank: Any = None,
        alone: bool = False,
    ) -> PendingSave:
        """Take a snapshot and return; it is written in the background. Call it on every rank, with the same step.

        `model` is a module or a list of pipeline parts. `state` has the objects that `resume` loads in place. `extra`
        is rank 0's, and `per_rank` each rank's own. `alone=True` is for when the other ranks are gone: this rank
        writes a complete checkpoint by itself, or raises if it holds only a part.
        """
        with without_collection():
            module = None if model is None else as_module(model)
            job_state = _stateful.sort_out(state)
            if not self._has_checked_api:
                for each in (module, *job_state.modules.values()):
                    if each is not None:
                        check_private_api(each)
                self._has_checked_api = module is not None
            rank_state = {"per_rank": per_rank, "metrics": {} if module is None else _metrics.capture(module)}
            wanted = Wanted(module, _wrapped.unwrap(optimizer), job_state, extra, rank_state)
            return self._save(_as_step(step), wanted, alone)

    @without_collection()
    def _save(
        self, step: int, wanted: Wanted, alone: bool, repeat: int | None = None, longest_wait: float | None = None
    ) -> PendingSave:
        """Ranks' parts add up to one save if their `repeat` is equal. By default it counts the step's saves.

        `longest_wait` bounds the time that the write waits to hear which tensors the other ranks hold.
        """
        self._check_usable()
        if alone and self._is_relayed and self._peers.rank != 0:
            raise Error('with writers="rank0", only rank 0 can save alone', hint="call it on rank 0")
        # An emergency save must not be held up by a write that waits for the dead, nor stopped by one that failed.
        if not alone:
            self.wait()
        part = self._writer.look_at(wanted, alone)
        self._run.note_save(step)
        if repeat is not None:
            self._repeats[self._run.attempt, step, alone] = repeat
        name = self._next_name(step, alone)
        self._repeats[self._run.attempt, step, alone] += 1
        # Taken out while in use, as a signal handler can call this in the middle of it.
        is_idle = all(pending.done() for pending in self._pending)
        snapshot, self._snapshot = (is_idle and self._snapshot) or Snapshot(), None
        pending = self._writer.start(part, name, step, snapshot, longest_wait or self._peers.timeout)
        self._pending.append(pending)
        self._snapshot = snapshot
        return pending

    def _next_name(self, step: int, alone: bool = False) -> str:
        run = self._run
        rank = self._peers.rank if alone else None
        return _native.save_name(step, run.attempt, run.keeping.token, self._repeats[run.attempt, step, alone], rank)

    def wait(self) -> None:
        """Return once this rank's writes are on disk. Raises a failure that has not been raised yet."""
        try:
            for pending in list(self._pending):
                pending._settle()
            if self._process == os.getpid():
                self._run.hear_verdicts()
        except Error as error:
            if error.kind == "incomplete":
                self._writer.division.forget()
            raise
        # A signal handler can have added one meanwhile.
        self._pending = [pending for pending in self._pending if not pending._is_settled()]

    def resume(
        self,
        model: Model | None = None,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Any] | None = None,
        strict: bool = True,
        device: Device = None,
        path: Path | None = None,
    ) -> Resumed | None:
        """Load the newest checkpoint that is not damaged, or the one at `path`. None if there is no complete one.

        `model`, `optimizer` and each object of `state` are loaded in place. `strict` and `device` are as in
        `load_into`.
        """
        found = self._resume(model, optimizer, state, strict, device, path)
        if found and found.has_per_rank and found.resumed.world not in (None, self._peers.world):
            warnings.warn(
                f"`per_rank` was saved by {found.resumed.world} ranks and this job has {self._peers.world}, so each "
                "rank gets that of the rank of its number, if there was one",
                stacklevel=2,
            )
        return found.resumed if found else None

    def _resume(
        self,
        model: Model | None,
        optimizer: Optimizers,
        state: Mapping[str, Any] | None = None,
        strict: bool = True,
        device: Device = None,
        path: Path | None = None,
        only_reads: bool = False,
    ) -> Found | None:
        """With `only_reads`, loading `path` does not make it the save that the run goes on from."""
        self._check_usable()
        made: list[tuple[Targets, dict[str, list[str]]]] = []

        def prepare() -> tuple[int, bool]:
            # Every rank's last write ends before rank 0 looks.
            self.wait()
            if model is None and optimizer is not None:
                message = "an optimizer is loaded by its parameters' names, so it needs the model"
                raise Error(message, hint="pass `model`")
            module = None if model is None else as_module(model)
            targets = Targets(module, _wrapped.unwrap(optimizer), _stateful.sort_out(state), strict, device)
            made.append((targets, targets.names()))
            return number_for(repr(made[0][1])), bool(targets.optimizers)

        numbers, have_optimizers = zip(*map(value_of, self._peers.gather(attempt(prepare))))
        targets, names = made[0]
        self._writer.division.is_uneven |= len(set(numbers)) > 1
        restore = Restore(targets, names_of_all(self._peers, names, list(numbers)))
        with naming_keywords():
            if path is None:
                found = self._resumer.newest(restore.read, any(have_optimizers))
            else:
                found = (self._resumer.read if only_reads else self._resumer.chosen)(path, restore.read)
        if found is None:
            return None
        for outcome in self._peers.gather(attempt(restore.finish)):
            value_of(outcome)
        if not only_reads:
            self._writer.follow_on_from(found.resumed.path)
        if targets.model is not None and not _is_finite(targets.model, found):
            message = f"the weights of {found.resumed.path} have NaNs or infinities; `unshard latest --verify` finds "
            warnings.warn(inert(f"{message}the last save before them, which can be passed as `path`"), stacklevel=3)
        return found

    def _check_usable(self) -> None:
        if self._is_closed:
            raise Error("this Checkpointer is closed", hint="create another")
        if self._process != os.getpid() and self._peers.world > 1:
            raise Error("this Checkpointer belongs to the process that this one was forked from", hint="use it there")

    def close(self) -> None:
        """Wait for this rank's writes, and free the snapshot's memory."""
        self._close(listens=True)

    def _close(self, listens: bool) -> None:
        """If it `listens`, the other ranks get a moment to finish the last save, which may turn out unreadable."""
        if self._is_closed:
            return
        try:
            self.wait()
            if listens and self._process == os.getpid():
                self._run.hear_last_verdicts()
        finally:
            if all(pending.done() for pending in self._pending):
                self._is_closed, self._snapshot = True, None
                self._writer.close()
                # In a forked child, dropping the group would wait for threads that only the parent has.
                if self._process == os.getpid():
                    self._board.close()
                    self._peers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._close(listens=kind is None)


def _count(name: str, value: Any, hint: str) -> int | None:
    with contextlib.suppress(TypeError):
        if value is None or 1 <= (value := operator.index(value)) < 2**63:
            return value  # type: ignore[no-any-return]
    raise Error(f"`{name}` must be at least 1, and an integer, not {value!r:.60}", hint=hint)


def _as_step(step: Any) -> int:
    # torch's optimizers count their steps in a float tensor.
    is_counter = isinstance(step, torch.Tensor) and step.numel() == 1
    number = _shards.local(step).item() if is_counter else step
    with contextlib.suppress(TypeError):
        number = int(number) if is_counter and float(number).is_integer() else operator.index(number)
        if 0 <= number < 2**63:
            return number
    raise Error(f"`step` must be an integer from 0 to 2**63 - 1, not {step!r:.60}")


def _is_finite(model: nn.Module, found: Found) -> bool:
    """A training run's save says. Of any other checkpoint, this rank knows what it has loaded."""
    if found.is_finite is not None:
        return found.is_finite
    parameters = (_shards.local(p) for p in model.parameters() if p.is_floating_point() and p.itemsize > 1)
    return all(bool(each.isfinite().all()) for each in parameters if each.layout == torch.strided and not each.is_meta)
