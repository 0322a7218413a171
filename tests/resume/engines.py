"""A small model trained by DeepSpeed or FSDP2. All ranks get one batch, so any world size takes the same steps."""

import re

import deepspeed
import live
import models
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

SAVED_AT, LAST = 3, 5
MODEL = {
    **{"kind": "plain", "vocab": 13, "dim": 5, "hidden": 7, "layers": 2, "experts": 4, "ep": 1, "counter": 7},
    **{"buffers": True, "tied": False, "frozen": ["blocks.0.up.weight"], "groups": "two", "optimizer": "torch"},
}


def settings(load, **changes):
    # A job that resumes starts from other values, so whatever it fails to load shows.
    torch.manual_seed(2 if load else 1)
    return {**MODEL, "seed": 2 if load else 1, **changes}


def batch(step):
    return models.batch({**MODEL, "seed": 0}, 0, step)


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def by_parameter(groups):
    return {
        name: (group["lr"], tuple(group["betas"]), group["eps"], group["weight_decay"])
        for group in groups
        for name in group["params"]
    }


def engine_state(engine, rename=lambda name: name):
    weights, moments, groups, _, _, step = live.snapshot(engine, rename)
    scale = getattr(engine.optimizer, "loss_scale", None)
    return {"weights": weights, "moments": moments, "groups": by_parameter(groups), "step": step, "scale": scale}


def torch_state(model, optimizer):
    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()

    names = {parameter: name for name, parameter in model.named_parameters()}
    state = {name: optimizer.state[parameter] for parameter, name in names.items() if parameter.requires_grad}
    (step,) = {int(slots["step"]) for slots in state.values()}
    return {
        "weights": {name: whole(tensor) for name, tensor in model.state_dict().items()},
        "moments": {f"{name}.{slot}": whole(slots[slot]) for name, slots in state.items() for slot in live.MOMENTS},
        "groups": by_parameter(
            {**group, "params": [names[p] for p in group["params"]]} for group in optimizer.param_groups
        ),
        "step": step,
    }


def zero(config, save=None, load=None, model=()):
    c = settings(load, **dict(model))
    first_expert = dist.get_rank() % c["ep"] * (c["experts"] // c["ep"])

    def global_name(name):
        return re.sub(r"(?<=deepspeed_experts\.)\d+", lambda local: str(first_expert + int(local[0])), name)

    net = build(c, global_name)
    optimizer = models.optimizer(c, net)
    if c["groups"] == "frozen":
        optimizer.add_param_group({"params": [p for p in net.parameters() if not p.requires_grad], "lr": 0.5})
        optimizer.param_groups.reverse()
    engine = deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=scheduler_for, config=config)[0]
    seen = {"routing": {}}
    if net.blocks[1].moe:
        net.blocks[1].moe.register_forward_hook(lambda _, __, out: seen["routing"].update({step: out[2].tolist()}))
    if load:
        seen["client"] = engine.load_checkpoint(load)[1]
        seen["at_3"] = engine_state(engine, global_name)
    for step in range(engine.global_steps + 1, LAST + 1):
        engine.backward(engine(batch(step)))
        engine.step()
        if step == SAVED_AT:
            engine.save_checkpoint(save, client_state={"epoch": 7, "best": None, "position": 100 + dist.get_rank()})
            seen["at_3"] = engine_state(engine, global_name)
    return {**seen, "at_5": engine_state(engine, global_name)}


def build(c, rename=lambda name: name):
    net = models.Net(c)
    if c["buffers"]:
        net.register_buffer("class_weight", torch.rand(4))  # named like a parameter
    return models.prepare(c, net, rename)


def fsdp(save=None, load=None, model=()):
    c = settings(load, **dict(model))
    net = build(c)
    for module in (*net.blocks, net):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = models.optimizer(c, net)
    scheduler, seen = scheduler_for(optimizer), {}

    def state():
        weights, moments = get_state_dict(net, optimizer)
        return {"model": weights, "optimizer": moments, "lr_scheduler": scheduler.state_dict()}

    if load:
        parts = state()
        dcp.load(dict(parts), checkpoint_id=load)  # it must fill the caller's own dicts
        set_state_dict(net, optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"])
        scheduler.load_state_dict(parts["lr_scheduler"])
        seen["at_3"] = torch_state(net, optimizer)
    for step in range(scheduler.last_epoch + 1, LAST + 1):
        net(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step == SAVED_AT:
            dcp.save(state(), checkpoint_id=save)
            seen["at_3"] = torch_state(net, optimizer)
    return {**seen, "at_5": torch_state(net, optimizer)}


def zero_to_fp32(folder):
    return get_fp32_state_dict_from_zero_checkpoint(folder)
