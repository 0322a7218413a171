"""Every fixture goes to the command, to `unshard.open`, to `load_into`, and by way of our own format.

All four must give the same values, state, warnings and refusals. What the right values are, the conformance suite says.
"""

import dataclasses
import json
import re
import warnings

import numpy
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import FIXTURES, assert_same, bits, read_weights, sampled, source_of
from torch import nn

import unshard
from unshard._command import flags_of, with_keywords
from unshard.torch import load_into

CASES = [str(path.parent.relative_to(FIXTURES)) for path in sorted(FIXTURES.glob("*/*/about.json"))]
LACKS_WEIGHTS = "this checkpoint was saved without some of its model's weights"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def worded(text):
    """Python names keywords where a result names flags, and reading adds which function takes them."""
    return text and re.sub(r" \(unshard\.\w+ takes [^)]*\)$", "", with_keywords(text, flags_of("convert")))


def outcome(door, *args, **options):
    """What a door returns or the error that it raises, and the warnings that it gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = door(*args, **options)
        except unshard.Error as error:
            result = error
    return result, [worded(str(warning.message)) for warning in caught if warning.category is UserWarning]


def comparable(value):
    """A saved value in a form that `==` compares bit for bit."""
    if isinstance(value, unshard.Tensor):
        value = value.torch()
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, bits(value).numpy().tobytes() if value.numel() else b""
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, unshard.Foreign):
        return [comparable(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return {repr(key): comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    if hasattr(value, "getvalue"):
        return value.getvalue()
    return value if isinstance(value, set | frozenset) else repr(value)


def weights_of(checkpoint):
    return {name: tensor.torch() for name, tensor in checkpoint.weights.items()}


def model_like(weights, trained):
    """A model of zeros with these names and shapes, in which the names in `trained` are parameters."""
    model = nn.Module()
    for name, tensor in weights.items():
        *path, attribute = name.split(".")
        module = model
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        zeros = torch.zeros(tensor.numel() * tensor.itemsize, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)
        if name in trained:
            module._parameters[attribute] = nn.Parameter(zeros)
        else:
            module._buffers[attribute] = zeros
    return model


def assert_same_refusal(refusal, *others):
    for other in others:
        assert isinstance(other, unshard.Error), f"only some doors say: {refusal}"
        assert other.kind == refusal.kind
        assert (worded(other.message), worded(other.hint)) == (worded(refusal.message), worded(refusal.hint))


@pytest.mark.parametrize("case", sampled(CASES))
def test_every_fixture(case, tmp_path):
    check_doors(source_of(case), tmp_path)


def test_an_adapter_whose_optimizer_has_the_live_names(tmp_path):
    """Under FSDP the Trainer saves the weights without the adapter's name, and the optimizer with it."""
    lora, source = source_of("deepspeed/trainer-llama-lora-zero3-w2"), tmp_path / "checkpoint-3"
    unshard.convert(lora, source, to="trainer", layout="fsdp-sharded")
    opened = unshard.open(source)
    assert opened.optimizer and opened.optimizer.keys() <= opened.weights.keys()
    check_doors(source, tmp_path)
    for name, checkpoint in [("first", lora), ("second", source)]:
        unshard.convert(checkpoint, tmp_path / name)
    assert_same(read_weights(tmp_path / "second", "adapter"), read_weights(tmp_path / "first", "adapter"))


def check_doors(source, tmp_path):
    opened, opening_warnings = outcome(unshard.open, source)
    summary, command_warnings = outcome(unshard.convert, source, tmp_path / "plain", to="safetensors")
    our_summary, our_warnings = outcome(unshard.convert, source, tmp_path / "ours", to="unshard")
    if isinstance(opened, unshard.Error):
        assert_same_refusal(opened, summary, our_summary, outcome(load_into, nn.Module(), source)[0])
        return
    if isinstance(summary, unshard.Error):
        assert_same_refusal(summary, our_summary)
        check_lazy_refusal(summary, opened, source)
        return

    # The command's summary lists what is missing, where Python can only warn.
    lack = [LACKS_WEIGHTS] if LACKS_WEIGHTS in opening_warnings else []
    assert bool(lack) == bool(summary["missing"]) == bool(our_summary["missing"])
    about_source = [warning for warning in opening_warnings if warning not in lack]
    # A writer may add warnings about its own output, after those about the source.
    assert command_warnings[: len(about_source)] == our_warnings[: len(about_source)] == about_source
    inspection = unshard.inspect(source)
    assert set(about_source) <= set(map(worded, inspection["warnings"]))
    ours = unshard.open(tmp_path / "ours")
    assert ours.warnings == lack

    weights = weights_of(opened)
    assert_same(read_weights(tmp_path / "plain"), weights)
    check_inspection(opened, inspection)
    check_our_format(opened, ours)
    check_stored_weights(source, tmp_path)
    check_optimizer_file(opened, source, tmp_path / "moments")
    check_load_into(opened, weights, source, opening_warnings)


def check_lazy_refusal(refusal, opened, source):
    """Python reads lazily, so what the command refuses for one tensor it refuses when that tensor is asked for."""
    unreadable = [
        name for name, tensor in opened.weights.items() if isinstance(outcome(tensor.torch)[0], unshard.Error)
    ]
    assert unreadable and f"`{unreadable[0]}`" in refusal.message
    model = model_like({unreadable[0]: torch.zeros(opened.weights[unreadable[0]].shape)}, [])
    assert isinstance(outcome(load_into, model, source, strict=False)[0], unshard.Error)


def check_inspection(opened, inspection):
    assert [tensor["name"] for tensor in inspection["tensors"]] == list(opened.weights)
    assert {tensor["name"]: tensor["tied_to"] for tensor in inspection["tensors"] if tensor["tied_to"]} == opened.tied
    assert (inspection["step"], inspection["world"]) == (opened.step, opened.world)
    assert inspection["state"] == list(opened.state)


def check_our_format(opened, ours):
    assert (ours.tied, ours.step) == (opened.tied, opened.step)
    parts = ["weights", "state", "rank_state"]
    if ours.optimizer and not ours.optimizer.keys() & opened.optimizer.keys():
        # A plain Trainer's numbered state gets its names, and its weights their order, from the model's table.
        names = [name for group in ours.param_groups for name in group["params"]]
        numbers = [number for group in opened.param_groups for number in group["params"]]
        by_name = {name: opened.optimizer[number] for name, number in zip(names, numbers, strict=True)}
        assert comparable(ours.optimizer) == comparable(by_name)
    else:
        assert list(ours.weights) == list(opened.weights)
        parts += ["optimizer", "param_groups"]
    for part in parts:
        assert comparable(getattr(ours, part)) == comparable(getattr(opened, part)), part


def check_stored_weights(source, tmp_path):
    stored = weights_of(unshard.open(source, weights="stored"))
    unshard.convert(source, tmp_path / "stored", to="safetensors", weights="stored")
    assert_same(read_weights(tmp_path / "stored"), stored)
    assert_same(weights_of(unshard.open(tmp_path / "ours", weights="stored")), stored)


def check_optimizer_file(opened, source, out):
    summary, _ = outcome(unshard.convert, source, out, to="safetensors", optimizer=True)
    if not opened.optimizer and not opened.param_groups:
        assert summary.kind == "not_found"
        return
    if not opened.optimizer.keys() <= opened.weights.keys():
        if isinstance(summary, unshard.Error):
            assert "only numbered" in summary.message
            return
        # A table has named the state, as it has in our own format.
        opened = unshard.open(out.with_name("ours"))
    written = load_file(out / "optimizer.safetensors")
    with safe_open(out / "optimizer.safetensors", "pt") as file:
        groups = json.loads(file.metadata()["param_groups"])
        scalars = json.loads(file.metadata().get("scalars", "{}"))
    assert [group["params"] for group in groups] == [group["params"] for group in opened.param_groups]
    for name, slots in opened.optimizer.items():
        for slot, value in slots.items():
            if f"{name}.{slot}" in written:
                assert comparable(written.pop(f"{name}.{slot}")) == comparable(value)
            elif isinstance(value, unshard.Tensor):
                assert scalars[name][slot] == value.torch().item()
    assert not written


def check_load_into(opened, weights, source, opening_warnings):
    groups = [group["params"] for group in opened.param_groups]
    trained = {name for names in groups for name in names}
    has_named_state = bool(trained) and trained <= weights.keys()
    model = model_like(weights, trained)
    params = dict(model.named_parameters())
    optimizer = None
    if has_named_state:
        optimizer = torch.optim.Optimizer([{"params": [params[name] for name in names]} for names in groups], {})
    loaded, loading_warnings = outcome(load_into, model, source, optimizer)
    assert not isinstance(loaded, unshard.Error), loaded
    assert (loaded.step, loading_warnings) == (opened.step, opening_warnings)
    assert_same(model.state_dict(), weights)
    if not has_named_state:
        return
    for name, slots in opened.optimizer.items():
        for slot, value in slots.items():
            found = optimizer.state[params[name]][slot]
            # Moments of another precision than their parameter's follow it.
            wanted = value.torch().to(found.dtype) if isinstance(value, unshard.Tensor) else value
            assert comparable(found) == comparable(wanted), (name, slot)
    for found, saved in zip(optimizer.param_groups, opened.param_groups):
        assert comparable(found.get("lr")) == comparable(saved.get("lr"))
