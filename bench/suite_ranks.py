"""Opens, plans and converts a ZeRO-3 checkpoint with the structure of a 405 B run."""

import sys

from harness import HERE, UNSHARD, Bench, Case

with Bench(__doc__) as bench:
    source = bench.make("many-ranks", sys.executable, HERE / "many_ranks.py")
    convert = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", UNSHARD, "convert", source, bench.out, "--optimizer")
    cases = [Case("unshard convert --dry-run", (*convert, "--dry-run")), Case("unshard convert", convert)]
    bench.measure(cases, [source])
    bench.report("1,024 ranks, 1,137 parameters with moments, 256 descriptors", cases)
