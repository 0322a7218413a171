"""Writes a ZeRO-3 checkpoint of four ranks without moments: weights_only.py OUT TENSORS ELEMENTS_EACH"""

import sys
from pathlib import Path

import torch

WORLD = 4

tag, tensors, elements = Path(sys.argv[1]) / "global_step1", int(sys.argv[2]), int(sys.argv[3])
tag.mkdir(parents=True)
shapes = {f"layers.{index}.weight": torch.Size([elements // 1000, 1000]) for index in range(tensors)}
model = {"module": {name: torch.empty(0) for name in shapes}, "param_shapes": [shapes], "dp_world_size": WORLD}
for rank in range(WORLD):
    torch.save(model, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    shard = {
        "zero_stage": 3,
        "partition_count": WORLD,
        "fp32_flat_groups": [torch.rand(elements // WORLD).repeat(tensors)],
    }
    torch.save({"optimizer_state_dict": shard}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
