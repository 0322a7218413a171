"""A training loop that survives being killed, at any number of ranks.

torchrun --nproc-per-node 2 examples/training_loop.py RUN_DIR 20
python examples/training_loop.py RUN_DIR 40
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from unshard.torch import Checkpointer

run_dir, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
data = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))

with Checkpointer(run_dir, keep=3) as saver:
    resumed = saver.resume(model=model, optimizer=optimizer)
    if resumed:
        print(f"resumed from step {resumed.step}")
        scheduler.load_state_dict(resumed.extra["scheduler"])
        # A rank that the saved run did not have gets None.
        if resumed.per_rank:
            data.set_state(resumed.per_rank["data"])

    for step in range(resumed.step + 1 if resumed else 1, steps + 1):
        inputs = torch.randn(32, 16, generator=data)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 10 == 0:
            extra, per_rank = {"scheduler": scheduler.state_dict()}, {"data": data.get_state()}
            saver.save(step, model=model, optimizer=optimizer, extra=extra, per_rank=per_rank)
            print(f"step {step}: loss {loss.item():.3f}")

if dist.is_initialized():
    dist.destroy_process_group()
