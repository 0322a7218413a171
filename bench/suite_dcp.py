"""DCP to one torch file beside torch's dcp_to_torch, and a source whose matrices are split by columns."""

import sys

from harness import UNSHARD, Bench, Case

with Bench(__doc__) as bench:
    source = bench.checkpoint("dcp")
    ours = Case(
        "unshard convert --to torch --optimizer", (UNSHARD, "convert", source, bench.out, "--to=torch", "--optimizer")
    )
    script = (sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", source, bench.out)
    bench.compare("FSDP2, weights and moments", source, [ours], [Case("dcp_to_torch", script)])

    source = bench.checkpoint("dcp-columns")
    bench.compare("Split by columns", source, [Case("unshard convert", (UNSHARD, "convert", source, bench.out))], [])
