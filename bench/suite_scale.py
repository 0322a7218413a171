"""Ten times the size, and one tensor far larger than the budget. It needs 35 GB of disk, and deletes what it makes."""

import shutil
import subprocess
import sys

from harness import HERE, UNSHARD, Bench, Case, files_in

# A disk may be quicker for a burst than for a long job, so each size needs its own floor.
COPY_AT_ONCE = """
mkdir "$0" && printf '%s\\0' "$@" |
    xargs -0 -n 1 -P 0 sh -c 'dd if="$1" of="$0/${1##*/}" bs=8M oflag=direct conv=fsync' "$0"
"""

with Bench(__doc__) as bench:
    bench.cold = True
    source = bench.scratch / "source"
    sizes = [
        ("1.47 GB", 35, 10_500_000, "64MiB"),
        ("14.7 GB", 350, 10_500_000, "64MiB"),
        ("2 GB", 1, 500_000_000, "16MiB"),
    ]
    for size, tensors, elements, memory in sizes:
        subprocess.run([sys.executable, HERE / "weights_only.py", source, str(tensors), str(elements)], check=True)
        case = Case(f"unshard convert --memory {memory}", (UNSHARD, "convert", source, bench.out, f"--memory={memory}"))
        floor = Case("dd, each file at once", ("sh", "-c", COPY_AT_ONCE, bench.out, *files_in(source)))
        bench.measure([floor, case], [source])
        per_gb = case.median / (4 * tensors * elements) * 1e9
        bench.report(f"{size} in {tensors} tensors, {per_gb:.2f} s per GB", [floor, case], floor.median)
        shutil.rmtree(source)
