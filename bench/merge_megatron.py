"""A usual converter for the Llama of make_megatron.py: load all ranks, join, save. merge_megatron.py SRC OUT"""

import sys
from pathlib import Path

import torch
from make_megatron import HEAD, HEADS
from safetensors.torch import save_file


def masters(folder: Path) -> dict[str, torch.Tensor]:
    model = torch.load(folder / "model_optim_rng.pt", weights_only=False, mmap=True)["model"]
    (buffer,) = torch.load(folder / "distrib_optim.pt", weights_only=False, mmap=True)[0].values()
    parts = buffer["param"].split([weight.numel() for weight in reversed(model.values())])
    return {name: part.view_as(weight) for (name, weight), part in zip(model.items(), reversed(parts))}


ranks = [masters(folder) for folder in sorted(Path(sys.argv[1]).glob("iter_*/mp_rank_*"))]
whole = {}
for name in ranks[0]:
    shares = [rank[name] for rank in ranks]
    if "norm" in name:
        whole[name] = shares[0].clone()
    elif "fc1" in name:
        whole |= {f"{name}.{half}": torch.cat([share.chunk(2)[half] for share in shares]) for half in range(2)}
    elif "qkv" in name:
        parts = torch.stack(shares).split([HEADS // len(shares) * HEAD, HEAD, HEAD], 1)
        whole |= {f"{name}.{letter}": part.flatten(0, 1).contiguous() for letter, part in zip("qkv", parts)}
    else:
        whole[name] = torch.cat(shares, int("proj" in name or "fc2" in name))
save_file(whole, sys.argv[2])
