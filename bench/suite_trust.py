"""`verify` and `diff` beside one plain reading of the files that they need. Pass --cold."""

from pathlib import Path

from harness import UNSHARD, Bench, Case, direct_reads, fastest, files_in

# The floor is the fastest of one reader that goes through the files in turn, one reader for each file, and fio.
# xargs fails if any dd does, so a failed read cannot pass for a fast one.
READ = 'printf "%s\\0" "$@" | xargs --null --max-procs {readers} -I FILE dd if=FILE of=/dev/null bs=1M status=none'


def beside_reading(bench: Bench, ours: Case, *sources: Path) -> None:
    files = [file for source in sources for file in files_in(source)]
    floors = [
        Case(f"dd, {how}", ("sh", "-c", READ.format(readers=readers), "sh", *files))
        for how, readers in [("in turn", 1), ("at once", len(files))]
    ]
    size = sum(file.stat().st_size for file in files)
    floors += direct_reads(files, size)
    bench.measure([*floors, ours], list(sources))
    names = " and ".join(source.name for source in sources)
    bench.report(f"{names}, {size / 1e9:.2f} GB", [*floors, ours], fastest(floors))


with Bench(__doc__) as bench:
    zero2, zero3, dcp = (bench.checkpoint(kind) for kind in ("zero2", "zero3", "dcp"))
    for source in (zero2, zero3, dcp):
        beside_reading(bench, Case("unshard verify", (UNSHARD, "verify", source)), source)
    # These were trained in different precisions, so nearly every value differs.
    beside_reading(bench, Case("unshard diff", (UNSHARD, "diff", zero3, dcp), 1), zero3, dcp)
