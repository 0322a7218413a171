"""One rank of the suite `training`: the benchmark model in bf16 under FSDP2, with AdamW's moments."""

import collections
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import model as benchmark_model
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import direct_writes, files_in, fio_seconds, set_cached
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from unshard.torch import Checkpointer, load_into

folder, rounds, is_cold = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "cold"
device = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
dist.init_process_group(
    "gloo" if device == "cpu" else f"cpu:gloo,{device}:{dist.get_default_backend_for_device(device)}"
)
rank, world = dist.get_rank(), dist.get_world_size()
seconds: dict[str, list[float]] = collections.defaultdict(list)
cpu_seconds: dict[str, list[float]] = collections.defaultdict(list)


def worst(value: float) -> float:
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def cpu_used() -> float:
    """By this process and by those that it has waited for."""
    return sum(os.times()[:4])


def timed(label: str, start: Callable[[], Any], finish: Callable[[Any], Any] | None = None) -> None:
    os.sync()
    worst(0)
    cpu_before = cpu_used()
    begun = time.perf_counter()
    result = start()
    if device != "cpu":
        torch.accelerator.synchronize()
    returned = time.perf_counter()
    if finish:
        finish(result)
        seconds[f"{label}, on disk"].append(worst(time.perf_counter() - begun))
    cpu_seconds[f"{label}, on disk" if finish else label].append(worst(cpu_used() - cpu_before))
    took = fio_seconds(result) if label.startswith("floor: fio") else returned - begun
    seconds[f"{label}, caller waits" if finish else label].append(worst(took))


def memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def hollow() -> tuple[Any, torch.optim.Optimizer]:
    with torch.device("meta"):
        model = benchmark_model.build(torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model, torch.optim.AdamW(model.parameters())


def randomise(tensors: Collection[torch.Tensor]) -> None:
    noise = torch.randn(max(tensor.numel() for tensor in tensors), dtype=torch.bfloat16)
    for tensor in tensors:
        tensor.copy_(noise[: tensor.numel()].view(tensor.shape))


def discard(path: Path) -> None:
    worst(0)
    if rank == 0:
        shutil.rmtree(path)
    worst(0)


def prepare_cache(path: Path) -> None:
    for file in files_in(path) if rank == 0 else ():
        set_cached(file, not is_cold)


model, optimizer = hollow()
model.to_empty(device=device)
for param in model.parameters():
    optimizer.state[param] = {
        "step": torch.tensor(1.0),
        "exp_avg": torch.empty_like(param),
        "exp_avg_sq": torch.empty_like(param),
    }
state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
own = {name: param.detach().to_local() for name, param in model.named_parameters()}
own |= {
    f"{name}.{slot}": optimizer.state[p][slot].detach().to_local()
    for name, p in model.named_parameters()
    for slot in ("exp_avg", "exp_avg_sq")
}
randomise(own.values())
own_bytes = sum(tensor.nbytes for tensor in own.values())
copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=device != "cpu").zero_() for tensor in own.values()]

saver = Checkpointer(folder / "run", keep=None)
first = saver.save(0, model, optimizer)
first.wait()
(sample,) = Path(first.path).glob(f"*-{rank:05}-of-*.safetensors")
peer = folder / "peer"
floors = direct_writes(peer / str(rank), sample.stat().st_size)
SAVES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any] | None]] = {
    **{f"floor: {case.label}": (partial(subprocess.check_output, case.command, text=True), None) for case in floors},
    "torch.save": (lambda: torch.save(own, peer / str(rank)), lambda _: os.sync()),
    "safetensors": (lambda: save_file(own, peer / str(rank)), lambda _: os.sync()),
    "dcp.async_save": (lambda: dcp.async_save(state, checkpoint_id=peer), lambda future: future.result()),
    "dcp.save": (lambda: dcp.save(state, checkpoint_id=peer), None),
}
for step in range(1, rounds + 1):
    # As a training step does. A save would only link to the old file for tensors that have not changed.
    randomise(own.values())
    timed("memory copy", lambda: [copy.copy_(t, non_blocking=True) for copy, t in zip(copies, own.values())])
    timed("Checkpointer.save", partial(saver.save, step, model, optimizer), lambda pending: pending.wait())
    saved = next((folder / "run").glob(f"step-{step:08}-*"))
    if any(file.stat().st_nlink > 1 for file in saved.glob("*.safetensors")):
        sys.exit(f"{saved} shares a file with an earlier save, so its time is not that of writing")
    discard(saved)
    for label, (start, finish) in SAVES.items():
        peer.mkdir(exist_ok=True)
        timed(label, start, finish)
        if label == "dcp.save":
            prepare_cache(peer)
            timed("dcp.load", lambda: dcp.load(state, checkpoint_id=peer))
            # Before the removal, after which a virtual machine stalls while it hands the freed cache to its host.
            prepare_cache(folder / "run")
            timed("Checkpointer.resume", lambda: saver.resume(model, optimizer))
        discard(peer)
saver.close()

model, optimizer = hollow()
prepare_cache(folder / "run")
Path("/proc/self/clear_refs").write_text("5")
before = memory("VmRSS")
timed("load_into, a meta model (once)", lambda: load_into(model, folder / "run", optimizer))
growth = worst(memory("VmHWM") - before - own_bytes * (device == "cpu"))

if rank == 0:
    print(f"\n{world} rank(s) on {device}, {own_bytes / 1e9:.2f} GB each; {sys.argv[3]} cache, median of {rounds}")
    for label, times in seconds.items():
        cpu = f"{statistics.median(cpu_seconds[label]):7.2f} s of CPU" if label in cpu_seconds else ""
        print(f"  {label:<36}{statistics.median(times):8.3f} s ({min(times):.3f} to {max(times):.3f}){cpu}")
    print(f"  load_into's peak memory beyond the rank's own part: {growth / 1e6:.0f} MB")
dist.destroy_process_group()
