"""Ten times the size, and one tensor far larger than the budget. It needs 35 GB of disk, and deletes what it makes."""

import shutil
import subprocess
import sys

from harness import HERE, UNSHARD, Bench, Case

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
        bench.measure([case], [source])
        bench.report(
            f"{size} in {tensors} tensors, {case.median / (4 * tensors * elements) * 1e9:.2f} s per GB", [case]
        )
        shutil.rmtree(source)
