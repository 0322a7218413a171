"""Times whole commands beside each other. It imports no framework, as a child's peak memory starts at its parent's."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
UNSHARD = HERE.parent / "target" / "release" / "unshard"
Command = Sequence[str | Path]


@dataclass
class Case:
    label: str
    command: Command
    status: int = 0
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Bench:
    """One run of a suite: its options, its folder of checkpoints, and `out`, which is removed after each command."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", type=Path, default=HERE / "data", help="where checkpoints are made and kept")
        parser.add_argument("--out", type=Path, help="a folder on another disk, to write the outputs in")
        parser.add_argument("--runs", type=int, default=3, help="rounds to take the median of")
        parser.add_argument("--cold", action="store_true", help="evict the inputs from the page cache before each run")
        args = parser.parse_args()
        self.data: Path = args.data.resolve()
        self.runs: int = args.runs
        self.cold: bool = args.cold
        self.scratch = self.data / f"scratch-{os.getpid()}"
        self.out: Path = (args.out or self.scratch).resolve() / f"out-{os.getpid()}"
        self.scratch.mkdir(parents=True)
        os.environ["DS_ACCELERATOR"] = "cpu"

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
        shutil.rmtree(self.scratch)

    def make(self, name: str, *command: str | Path) -> Path:
        """The checkpoint `name`. If it is not there, `command` writes it to the path that is appended."""
        if not (self.data / name).exists():
            subprocess.run([*command, self.scratch / name], check=True, stdout=subprocess.DEVNULL)
            (self.scratch / name).rename(self.data / name)
        return self.data / name

    def checkpoint(self, kind: str) -> Path:
        """One that the real framework wrote on four ranks; see make_checkpoint.py."""
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
        return self.make(kind, *launch, HERE / "make_checkpoint.py", kind)

    def compare(self, title: str, source: Path, ours: list[Case], peers: list[Case]) -> None:
        """Runs conversions to `out` beside the floor for the first of `ours`, and prints a table."""
        subprocess.run(ours[0].command, check=True, capture_output=True)
        sample = self.scratch / "sample"
        with sample.open("wb") as joined:
            for path in files_in(self.out):
                with path.open("rb") as part:
                    shutil.copyfileobj(part, joined)
        self.clear()
        dd = ["dd", f"if={sample}", "bs=8M"]
        floors = [Case("dd, write", [*dd, f"of={self.out}", "oflag=direct", "conv=fsync"])]
        floors += [Case("dd, read", [*dd, "of=/dev/null"])] * self.cold
        self.measure([*floors, *ours, *peers], [source, sample])
        floor = max(case.median for case in floors)
        self.report(f"{title}, {sample.stat().st_size / 1e9:.2f} GB", [*floors, *ours, *peers], floor)
        sample.unlink()

    def measure(self, cases: list[Case], inputs: list[Path]) -> None:
        """Takes the cases in turn, round after round, so that a noisy minute hits all of them."""
        for _ in range(self.runs):
            for case in cases:
                for path in (path for source in inputs for path in files_in(source)):
                    set_cached(path, not self.cold)
                self.time_once(case)
                self.clear()

    def time_once(self, case: Case) -> None:
        os.sync()
        start = time.perf_counter()
        with (self.scratch / "log").open("w+") as log:
            child = subprocess.Popen(case.command, stdout=subprocess.DEVNULL, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            if self.out.exists():
                os.sync()
            case.seconds.append(time.perf_counter() - start)
            if os.waitstatus_to_exitcode(status) != case.status:
                log.seek(0)
                sys.exit(f"{case.label} failed:\n{log.read()}")
        case.cpu_seconds.append(usage.ru_utime + usage.ru_stime)
        case.peak_bytes = max(case.peak_bytes, usage.ru_maxrss * 1024)

    def clear(self) -> None:
        if self.out.is_dir():
            shutil.rmtree(self.out)
        self.out.unlink(missing_ok=True)

    def report(self, title: str, cases: list[Case], floor: float | None = None) -> None:
        print(f"\n{title}; {'cold' if self.cold else 'warm'} cache, median of {self.runs}")
        for case in cases:
            ratio = f"{case.median / floor:6.2f} x floor" if floor else ""
            spread = f"({min(case.seconds):.3f} to {max(case.seconds):.3f})"
            used = f"{statistics.median(case.cpu_seconds):7.2f} s of CPU{case.peak_bytes / 1e6:6.0f} MB"
            print(f"  {case.label:<42}{case.median:8.3f} s {spread:<20}{used} {ratio}", flush=True)


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())


def set_cached(path: Path, cached: bool) -> None:
    with path.open("rb", buffering=0) as file:
        if cached:
            block = bytearray(1 << 20)
            while file.readinto(block):
                pass
        else:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
