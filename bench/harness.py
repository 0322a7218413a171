"""Times whole commands beside each other. It imports no framework, as a child's peak memory starts at its parent's."""

import argparse
import json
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
# As for the tests, the variable names another binary.
UNSHARD = Path(os.environ.get("UNSHARD", HERE.parent / "target" / "release" / "unshard")).resolve()
Command = Sequence[str | Path]
# Buffers of huge pages, as ours are. The kernel splits a request whose memory is in many pieces, and that is slower.
HUGE_PAGES = ("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
FIO_OPTIONS = ("--name=floor", "--thread", "--direct=1", "--ioengine=libaio", "--iodepth=8", "--output-format=json")
FIO = (*HUGE_PAGES, "fio", *FIO_OPTIONS)
# Which size of request is fastest depends on the disk.
FIO_BLOCKS = (1 << 20, 8 << 20)


@dataclass
class Case:
    label: str
    command: Command
    status: int = 0
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    # The same command with an older binary.
    baseline: "Case | None" = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def cpu(self) -> float:
        return statistics.median(self.cpu_seconds)

    def line(self) -> str:
        spread = f"({min(self.seconds):.3f} to {max(self.seconds):.3f})"
        used = f"{self.cpu:7.2f} s of CPU{self.peak_bytes / 1e6:6.0f} MB"
        return f"  {self.label:<42}{self.median:8.3f} s {spread:<20}{used}"

    def ratios(self, other: "Case") -> str:
        return f"{self.median / other.median:6.2f} x the time, {self.cpu / other.cpu:6.2f} x the CPU"


def fastest(cases: list[Case]) -> Case:
    return min(cases, key=lambda case: case.median)


def direct_writes(path: Path, size: int) -> list[Case]:
    """Ways to write and flush `size` bytes with eight requests in flight."""
    write = (*FIO, f"--filename={path}", "--rw=write", f"--size={size}", "--end_fsync=1")
    return [Case(f"fio, write of {block >> 20} MiB", (*write, f"--bs={block}")) for block in FIO_BLOCKS]


def direct_reads(files: list[Path], size: int) -> list[Case]:
    """Ways to read `size` bytes of the large ones among `files`, with eight requests in flight."""
    large = [file for file in files if file.stat().st_size >= max(FIO_BLOCKS)]
    size = min(size, sum(file.stat().st_size for file in large))
    read = (*FIO, f"--filename={':'.join(map(str, large))}", "--readonly", "--rw=read", f"--io_size={size}")
    return [Case(f"fio, read of {block >> 20} MiB", (*read, f"--bs={block}")) for block in FIO_BLOCKS]


def fio_seconds(report: str) -> float:
    """fio's own time for its requests and its flush. The process takes longer, as it sleeps while it starts."""
    (job,) = json.loads(report[report.index("{") :])["jobs"]
    return float(job["read"]["runtime"] + job["write"]["runtime"]) / 1000


class Bench:
    """One run of a suite: its options, its folder of checkpoints, and `out`, which is removed after each command."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", type=Path, default=HERE / "data", help="where checkpoints are made and kept")
        parser.add_argument("--out", type=Path, help="a folder on another disk, to write the outputs in")
        parser.add_argument("--runs", type=int, default=3, help="rounds to take the median of")
        parser.add_argument("--cold", action="store_true", help="evict the inputs from the page cache before each run")
        parser.add_argument("--baseline", type=Path, help="an older binary, to run each of our commands with as well")
        args = parser.parse_args()
        self.baseline: Path | None = args.baseline and args.baseline.resolve()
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
        size = sum(path.stat().st_size for path in files_in(self.out))
        self.clear()
        self.out.parent.mkdir(parents=True, exist_ok=True)
        writes = direct_writes(self.out, size)
        reads = direct_reads(files_in(source), size) if self.cold else []
        cases = [*writes, *reads, *ours, *peers]
        self.measure(cases, [source])
        floor = max((fastest(ways) for ways in (writes, reads) if ways), key=lambda case: case.median)
        self.report(f"{title}, {size / 1e9:.2f} GB", cases, floor)

    def measure(self, cases: list[Case], inputs: list[Path]) -> None:
        """Takes the cases in turn, round after round, so that a noisy minute hits all of them."""
        for case in cases:
            if self.baseline and UNSHARD in case.command:
                command = [self.baseline if word == UNSHARD else word for word in case.command]
                case.baseline = Case("  the baseline", command, case.status)
        for round_number in range(self.runs):
            for case in cases:
                pair = [case, case.baseline] if case.baseline else [case]
                # What runs second meets a disk that is still busy, so the two take turns.
                for each in reversed(pair) if round_number % 2 else pair:
                    for path in (path for source in inputs for path in files_in(source)):
                        set_cached(path, not self.cold)
                    self.time_once(each)
                    self.clear()

    def time_once(self, case: Case) -> None:
        is_fio = "fio" in case.command
        os.sync()
        start = time.perf_counter()
        with (self.scratch / "log").open("w+") as log:
            child = subprocess.Popen(case.command, stdout=log if is_fio else subprocess.DEVNULL, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            if self.out.exists():
                os.sync()
            seconds = time.perf_counter() - start
            log.seek(0)
            if os.waitstatus_to_exitcode(status) != case.status:
                sys.exit(f"{case.label} failed:\n{log.read()}")
            case.seconds.append(fio_seconds(log.read()) if is_fio else seconds)
        case.cpu_seconds.append(usage.ru_utime + usage.ru_stime)
        case.peak_bytes = max(case.peak_bytes, usage.ru_maxrss * 1024)

    def clear(self) -> None:
        if self.out.is_dir():
            shutil.rmtree(self.out)
        self.out.unlink(missing_ok=True)

    def report(self, title: str, cases: list[Case], floor: Case | None = None) -> None:
        heading = f"{title}; {'cold' if self.cold else 'warm'} cache, median of {self.runs}"
        print(f"\n{heading}; ratios to `{floor.label}`" if floor else f"\n{heading}")
        for case in cases:
            print(case.line(), case.ratios(floor) if floor else "", flush=True)
            if case.baseline:
                memory = f"{case.peak_bytes / case.baseline.peak_bytes:.2f} x the memory"
                print(case.baseline.line(), f"now {case.ratios(case.baseline)}, {memory}", flush=True)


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
