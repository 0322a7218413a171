"""A small training job in each layout, and ranks that are forked so that the frameworks are imported once."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import old_torch_on_cpu  # noqa: F401
import torch
import torch.distributed as dist
from support import flip_bit
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# Building an optimizer imports this, which takes seconds in each rank unless it is inherited.
import torch._dynamo  # isort: skip

COLLECTIVES = (
    "all_reduce all_gather all_gather_object all_gather_into_tensor broadcast broadcast_object_list barrier "
    "gather gather_object scatter reduce reduce_scatter_tensor send recv isend irecv"
)


def on_ranks(world, work, dying=()):
    """Each rank's result of `work(rank)`. The ranks in `dying` must not get as far as to return one."""

    def main(rank, folder):
        try:
            # A forked process hangs on the OpenMP pool of its parent.
            torch.set_num_threads(1)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
            timeout = datetime.timedelta(seconds=120)
            dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
            outcome = None, work(rank)
            if not dying:
                dist.barrier()
        except BaseException:
            outcome = traceback.format_exc(), None
        Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=(r, folder)) for r in range(world)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(300)
        finally:
            for process in ranks:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(world)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, None) for file in files]
        assert not any(error for error, _ in outcomes), "\n".join(error or "" for error, _ in outcomes)
        assert [rank for rank, file in enumerate(files) if not file.exists()] == list(dying)
    return [result for _, result in outcomes]


def no_collectives():
    refuse = mock.Mock(side_effect=AssertionError("a collective was made"))
    return mock.patch.multiple(dist, **dict.fromkeys(COLLECTIVES.split(), refuse))


class Net(nn.Module):
    """No size divides evenly. It has a tie, a frozen weight, and a buffer of each kind."""

    def __init__(self, width=7):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.up = nn.Linear(width, 12)
        self.down = nn.Linear(12, width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("shift", torch.empty(width), persistent=False)
        self.reset_buffers()

    def reset_buffers(self):
        self.shift.copy_(torch.linspace(0, 1, len(self.shift)))

    def forward(self, tokens):
        self.seen += 1
        hidden = self.embed(tokens) + self.shift
        return self.head(self.norm(hidden + self.down(self.up(hidden).relu())))


def build(layout="plain", seed=0, device="cpu", width=7):
    torch.manual_seed(seed)
    with torch.device(device):
        model = Net(width)
    world = dist.get_world_size() if dist.is_initialized() else 1
    kind = "cpu" if device == "meta" else device
    split = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "tp":
        parallelize_module(model, init_device_mesh(kind, (world,)), split)
    elif layout != "plain":
        mesh = init_device_mesh(
            kind,
            (world,) if layout == "fsdp" else (world // 2, 2),
            mesh_dim_names=("a",) if layout == "fsdp" else ("a", "b"),
        )
        if layout == "fsdp+tp":
            parallelize_module(model, mesh["b"], split)
            mesh = mesh["a"]
        for module in (model.up, model):
            fully_shard(module, mesh=mesh)
    params = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in params if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in params if param.ndim == 1], "weight_decay": 0.0, "betas": (0.8, 0.9)},
    ]
    return model, torch.optim.AdamW(groups, lr=0.01 * (1 + seed), foreach=False)


def train(model, optimizer, steps):
    """Every rank gets the same batch, so that all layouts follow one course."""
    losses = []
    for step in steps:
        tokens = torch.randint(0, 11, (4, 5), generator=torch.Generator().manual_seed(step))
        tokens = tokens.to(next(model.parameters()).device)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1).flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def whole_state(model, optimizer=None):
    """Weights and slots as whole CPU tensors, gathered by torch."""
    model = getattr(model, "module", model)
    state = dict(model.state_dict())
    for name, param in model.named_parameters() if optimizer else ():
        state |= {f"{name}.{slot}": value for slot, value in optimizer.state.get(param, {}).items()}
    return {
        name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu().clone() for name, t in state.items()
    }


def settings(optimizer):
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def steps_in(run_dir):
    return [int(path.name.split("-")[1]) for path in sorted(run_dir.glob("step-*"))]


def spoil(save, rank=0):
    (data,) = save.glob(f"unshard-{rank:05}-*.safetensors")
    flip_bit(data, data.stat().st_size - 1)
