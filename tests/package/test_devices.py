"""These run on the accelerator where there is one, and else on the CPU."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import assert_same, expected, source_of
from torch import nn
from training import build, train, whole_state

from unshard.torch import Checkpointer, load_into

DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"


@contextlib.contextmanager
def process_group():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("layout", ["plain", "ddp", "fsdp"])
def test_a_run_resumes_on_its_device_and_on_the_cpu(tmp_path, layout):
    with process_group(), Checkpointer(tmp_path) as saver:
        model, optimizer = build(layout, device=DEVICE)
        train(model, optimizer, range(2))
        state = whole_state(model, optimizer)
        saver.save(2, model, optimizer)
        losses = train(model, optimizer, [2, 3])
        assert all(chunk.is_pinned() == (DEVICE != "cpu") for chunk in saver._snapshot._chunks)
        for fresh, fresh_optimizer in (build(seed=1), build(layout, seed=1, device=DEVICE)):
            saver.resume(fresh, fresh_optimizer)
            assert_same(whole_state(fresh, fresh_optimizer), state)
            assert all(slots["exp_avg"].device == param.device for param, slots in fresh_optimizer.state.items())
        assert train(fresh, fresh_optimizer, [2, 3]) == pytest.approx(losses, rel=1e-6)


def test_cpu_state_goes_to_a_meta_model_s_device_and_a_fused_optimizer(tmp_path):
    model, optimizer = build()
    train(model, optimizer, range(2))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    fresh, unfused = build(device="meta")
    fused = torch.optim.AdamW([{"params": group["params"]} for group in unfused.param_groups], fused=True)
    load_into(fresh, tmp_path / "run.pt", fused, device=DEVICE)
    slots = [slot for slots in fused.state.values() for slot in slots.values()]
    assert {tensor.device.type for tensor in [*fresh.parameters(), *fresh.buffers(), *slots]} == {DEVICE}
    assert train(fresh, fused, [2, 3]) == pytest.approx(train(model, optimizer, [2, 3]), rel=1e-3)


def test_tensors_larger_than_the_buffers_are_of_one_instant(tmp_path):
    def make():
        shapes = {"large": (9001, 2003), "transposed": (300, 7), "small": (3,)}
        tensors = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
        return nn.ParameterDict(
            tensors | {"transposed": tensors["transposed"].T, "narrow": tensors["large"].bfloat16()}
        )

    model, fresh = make(), make()
    with Checkpointer(tmp_path) as saver, torch.no_grad():
        for step in (1, 2):
            # Work that is still queued on the device belongs to the snapshot, and later work does not.
            wanted = {name: tensor + 1 for name, tensor in whole_state(model).items()}
            torch._foreach_add_(list(model.parameters()), 1)
            saver.save(step, model)
            torch._foreach_mul_(list(model.parameters()), 3)
            saver.resume(fresh)
            assert_same(whole_state(fresh), wanted)


def test_zero_masters_are_cast_on_their_way():
    from transformers import AutoConfig, AutoModelForCausalLM

    case = "deepspeed/trainer-llama-zero3-w3"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source_of(case)), dtype=torch.bfloat16)
    load_into(model, source_of(case), device=DEVICE)
    assert_same(whole_state(model), {name: tensor.bfloat16() for name, tensor in expected(case).items()})
    assert model(torch.tensor([[1, 2]], device=DEVICE)).logits.isfinite().all()
