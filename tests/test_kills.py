"""Real signals at every stage of a conversion that replaces an output, and real runs that race for one destination."""

import signal
import subprocess
import time

import pytest
import torch
from support import BINARY, run, snapshot

FLAGS = ["--force", "--max-shard-size=1MB", "--memory=256KiB", "--quiet"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two sources, each with the output that it gives."""
    folder, pairs = tmp_path_factory.mktemp("models"), []
    for index in range(2):
        torch.save({f"w{part}": torch.rand(1 << 18) for part in range(6)}, source := folder / f"{index}.pt")
        run("convert", source, folder / str(index), *FLAGS)
        pairs.append((source, snapshot(folder / str(index))))
    return pairs


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_at_any_moment_leaves_one_whole_output(number, models, out):
    (old_source, old), (new_source, new) = models
    before = new_source.read_bytes()
    # By how many files it has begun, which does not depend on the machine's speed.
    for begun in range(len(new) + 2):
        run("convert", old_source, out, *FLAGS)
        assert list(out.parent.iterdir()) == [out]
        with subprocess.Popen([BINARY, "convert", new_source, out, *FLAGS], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and staged_files(out) < begun:
                time.sleep(0.0002)
            process.send_signal(number)
        assert snapshot(out) in (old, new)
        assert process.returncode != 0 or snapshot(out) == new
        assert number == signal.SIGKILL or list(out.parent.iterdir()) == [out]
    assert new_source.read_bytes() == before


def staged_files(out):
    try:
        return len(list(out.parent.glob(".unshard-*/new/*")))
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize("flags", [FLAGS, FLAGS[1:]])
def test_runs_at_one_destination_do_not_harm_each_other(flags, models, out):
    for attempt in range(8):
        destination = out.with_name(f"out{attempt}")
        racers = [
            (
                subprocess.Popen([BINARY, "convert", source, destination, *flags], stderr=subprocess.PIPE, text=True),
                output,
            )
            for source, output in models * 2
        ]
        errors = [process.communicate()[1] for process, _ in racers]
        winners = [output for process, output in racers if process.returncode == 0]
        assert snapshot(destination) in winners
        assert len(winners) == (len(racers) if "--force" in flags else 1), errors
        assert all(process.returncode == 0 or "--force" in error for (process, _), error in zip(racers, errors)), errors
        assert not list(out.parent.glob(".unshard-*"))
