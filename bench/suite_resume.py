"""ZeRO-2 on four ranks, with its optimizer, to ZeRO-3 on seven, to universal and to DCP, beside ds_to_universal."""

import sys

from harness import UNSHARD, Bench, Case

with Bench(__doc__) as bench:
    source = bench.checkpoint("zero2")
    convert = (UNSHARD, "convert", source, bench.out)
    folders = ("--input_folder", source / (source / "latest").read_text(), "--output_folder", bench.out / "universal")
    script = (sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders)
    zero3 = Case("unshard --to zero --stage 3 --world 7", (*convert, "--to=zero", "--stage=3", "--world=7"))
    bench.compare("zero2 to zero3", source, [zero3, Case("unshard --to dcp", (*convert, "--to=dcp"))], [])
    universal = Case("unshard ds-to-universal", (UNSHARD, "ds-to-universal", *folders))
    bench.compare("zero2 to universal", source, [universal], [Case("ds_to_universal.py", script)])
