"""The test's side of server.py, and what makes a resume right."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from support import ROOT, assert_same


@functools.cache
def server():
    log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115 - it lives as long as the server
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    process = subprocess.Popen([sys.executable, "-m", "resume.server"], env=environment, text=True, **pipes)
    atexit.register(process.stdin.close)
    return process, log


def ds_config(stage, dtype="fp32", zero=(), **more):
    buckets = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096, "stage3_param_persistence_threshold": 6}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    precision = {
        "fp32": {},
        "bf16": {"bf16": {"enabled": True}},
        "fp16": {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}},
    }
    return {**config, "zero_optimization": {"stage": stage, **buckets, **dict(zero)}, **precision[dtype], **more}


def train_on_each(job, world, **options):
    """Runs a job to step 5, from `load` or with a save at step 3. Returns what each rank saw."""
    process, log = server()
    log.truncate(0)
    with tempfile.TemporaryDirectory() as results:
        request = {"job": job, "world": world, "options": options, "results": results}
        print(json.dumps(request, default=str), file=process.stdin, flush=True)
        assert process.stdout.readline() == "true\n", Path(log.name).read_text()[-6000:]
        return [torch.load(f"{results}/{rank}.pt", weights_only=False) for rank in range(world)]


def train(job, world, **options):
    return train_on_each(job, world, **options)[0]


def assert_resumed(resumed, whole, tolerance=1e-3):
    """The state is exact after loading, and the next steps stray by less than `tolerance` of the way that they go."""
    loaded, saved = resumed["at_3"], whole["at_3"]
    assert_same({name: t.to(saved["weights"][name].dtype) for name, t in loaded["weights"].items()}, saved["weights"])
    assert_same(loaded["moments"], saved["moments"])
    assert (loaded["groups"], loaded["step"]) == (saved["groups"], saved["step"])
    assert resumed["at_5"]["groups"] == whole["at_5"]["groups"]
    assert distance(resumed["at_5"], whole["at_5"]) <= tolerance * distance(saved, whole["at_5"])


def distance(a, b):
    return (
        sum((tensor.double() - b["weights"][name].double()).square().sum() for name, tensor in a["weights"].items())
        ** 0.5
    )
