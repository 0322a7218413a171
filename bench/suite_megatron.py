"""Megatron's tensor-parallel ranks to a Hugging Face folder, with the QKV and gate reordering."""

import sys

from harness import HERE, UNSHARD, Bench, Case

with Bench(__doc__) as bench:
    for kind in ("llama", "gpt2"):
        source = bench.make(f"megatron-{kind}", sys.executable, HERE / "make_megatron.py", kind)
        ours = Case("unshard convert", (UNSHARD, "convert", source, bench.out))
        script = Case("torch: load, join, save", (sys.executable, HERE / "merge_megatron.py", source, bench.out))
        bench.compare(f"Megatron {kind}, TP 4", source, [ours], [script] if kind == "llama" else [])
