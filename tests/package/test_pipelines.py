"""Real pipeline stages, each with its layers' names in the whole model, saved and resumed in other layouts."""

import pytest
import torch
import torch.distributed as dist
from support import assert_same, read_weights, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleaved1F1B
from training import no_collectives, on_ranks, whole_state

import unshard
from unshard.torch import Checkpointer

LAYERS = 4
MICROBATCHES = 2


class Layers(nn.Module):
    """Some of a model's layers, each with the weights that it has in the whole model."""

    def __init__(self, numbers, seed):
        super().__init__()
        torch.manual_seed(seed)
        whole = [nn.Linear(5, 5) for _ in range(LAYERS)]
        self.layers = nn.ModuleDict({str(number): whole[number] for number in numbers})

    def forward(self, hidden):
        for layer in self.layers.values():
            hidden = layer(hidden).tanh()
        return hidden


class Container(torch.optim.Optimizer):
    """As torchtitan's: one optimizer for each part, behind a state dict of another form."""

    def __init__(self, parts):
        self.optimizers = [torch.optim.AdamW(part.parameters(), lr=0.05, foreach=False) for part in parts]
        super().__init__([param for part in parts for param in part.parameters()], {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self):
        raise AssertionError("this would take a step")


def microbatch_loss(output, target):
    """torch 2.6 sums the gradients of the microbatches, where later versions take their mean."""
    return nn.functional.mse_loss(output, target) / (MICROBATCHES if torch.__version__ < "2.7" else 1)


class Job:
    """`stages` stages, dealt out in turn to `ranks` ranks. Any further ranks shard each stage with FSDP."""

    def __init__(self, stages, ranks, seed):
        mesh = init_device_mesh("cpu", (ranks, dist.get_world_size() // ranks), mesh_dim_names=("pp", "dp"))
        indexes = range(mesh["pp"].get_local_rank(), stages, ranks)
        size = LAYERS // stages
        self.parts = [Layers(range(index * size, (index + 1) * size), seed) for index in indexes]
        for part in self.parts if mesh["dp"].size() > 1 else ():
            fully_shard(part, mesh=mesh["dp"])
        self.optimizer = Container(self.parts)
        self.schedule = None
        if stages > 1:
            group = mesh["pp"].get_group()
            own = [PipelineStage(p, at, stages, torch.device("cpu"), group=group) for p, at in zip(self.parts, indexes)]
            self.is_first, self.is_last = own[0].is_first, own[-1].is_last
            kind, own = (ScheduleGPipe, own[0]) if len(own) == 1 else (ScheduleInterleaved1F1B, own)
            self.schedule = kind(own, MICROBATCHES, microbatch_loss)

    def train(self, steps):
        for step in steps:
            inputs, target = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(step))
            if self.schedule:
                self.schedule.step(*[inputs] * self.is_first, target=target if self.is_last else None)
            else:
                nn.functional.mse_loss(self.parts[0](inputs), target).backward()
            self.optimizer.step()

    def state(self):
        pairs = zip(self.parts, self.optimizer.optimizers)
        return {name: value for pair in pairs for name, value in whole_state(*pair).items()}


def joined(states):
    return {name: value for state in states for name, value in state.items()}


# World size, stages, and the ranks that they are dealt to.
GPIPE, INTERLEAVED, SHARDED_STAGES, FSDP = (2, 2, 2), (2, 4, 2), (4, 2, 2), (3, 1, 1)


@pytest.mark.parametrize(
    ("before", "after"), [(GPIPE, FSDP), (FSDP, INTERLEAVED), (INTERLEAVED, SHARDED_STAGES), (SHARDED_STAGES, GPIPE)]
)
def test_stages_resume_in_another_layout_and_go_on_as_before(tmp_path, before, after):
    def first(rank):
        job = Job(*before[1:], seed=0)
        job.train(range(2))
        saver = Checkpointer(tmp_path / "run")
        with no_collectives(), saver:
            saver.save(2, model=job.parts, optimizer=job.optimizer)
        saved = job.state()
        job.train([2, 3])
        return saved, job.state()

    def second(rank):
        job = Job(*after[1:], seed=1)
        with Checkpointer(tmp_path / "run") as saver:
            assert saver.resume(model=job.parts, optimizer=job.optimizer).step == 2
        loaded = job.state()
        job.train([2, 3])
        return loaded, job.state()

    saved, uninterrupted = map(joined, zip(*on_ranks(before[0], first)))
    loaded, continued = map(joined, zip(*on_ranks(after[0], second)))
    assert_same(loaded, saved)
    torch.testing.assert_close(continued, uninterrupted)

    run("convert", tmp_path / "run", tmp_path / "model", "--to", "safetensors")
    names = list(Layers(range(LAYERS), 0).state_dict())
    assert_same(read_weights(tmp_path / "model"), {name: saved[name] for name in names})
    checkpoint = unshard.open(tmp_path / "run")
    assert list(checkpoint.weights) == names
    assert sorted(name for group in checkpoint.param_groups for name in group["params"]) == sorted(names)


def test_a_layer_that_no_stage_has_is_a_mismatch_on_every_rank(tmp_path):
    with Checkpointer(tmp_path) as saver:
        saver.save(1, Layers(range(LAYERS), 0))

    def work(rank):
        with Checkpointer(tmp_path) as saver, pytest.raises(unshard.MismatchError, match="layers.2.weight"):
            saver.resume(Layers([rank], 0))

    on_ranks(2, work)


def test_stages_that_number_their_layers_from_zero_are_refused(tmp_path):
    with Checkpointer(tmp_path) as saver, pytest.raises(unshard.Error, match="different tensors named `weight`"):
        saver.save(1, [nn.Linear(2, 2), nn.Linear(2, 2)])

    def work(rank):
        torch.manual_seed(rank)
        with pytest.raises(unshard.Error, match="differs between rank 0 and rank 1"), Checkpointer(tmp_path) as saver:
            saver.save(1, nn.Sequential(nn.Linear(2, 2)))
            dist.barrier()

    on_ranks(2, work)


def test_a_stage_cannot_save_alone(tmp_path):
    def work(rank):
        with Checkpointer(tmp_path) as saver:
            saver.resume(stage := Layers([rank], 0))
            with pytest.raises(unshard.Error, match="cannot save alone"):
                saver.save(1, stage, alone=True)

    on_ranks(2, work)
