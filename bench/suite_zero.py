"""ZeRO-2 and ZeRO-3 to safetensors, beside DeepSpeed's zero_to_fp32."""

import sys

from harness import UNSHARD, Bench, Case

with Bench(__doc__) as bench:
    for kind in ("zero2", "zero3"):
        source = bench.checkpoint(kind)
        convert = (UNSHARD, "convert", source, bench.out)
        script = (sys.executable, source / "zero_to_fp32.py", source, bench.out, "--safe_serialization")
        ours = [Case("unshard convert", convert), Case("unshard convert --dtype bf16", (*convert, "--dtype=bf16"))]
        bench.compare(kind, source, ours, [Case("zero_to_fp32.py", script)])

        # DeepSpeed's classes are not rated safe, which is a finding.
        quick = [
            Case("unshard inspect", (UNSHARD, "inspect", source)),
            Case("unshard scan", (UNSHARD, "scan", source), 1),
        ]
        bench.measure(quick, [source])
        bench.report(f"{kind}, index only", quick)
