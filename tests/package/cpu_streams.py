"""Lets FSDP2 train on the CPU with torch 2.6, whose CPU stream lacks two methods that have nothing to do there.

`python cpu_streams.py PROGRAM ARGUMENT...` runs a program with them.
"""

import runpy
import sys

import torch

for name in ("record_event", "wait_event"):
    if not hasattr(torch.cpu.Stream, name):
        setattr(torch.cpu.Stream, name, lambda *_: None)

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
