"""Files as people write them with the installed torch."""

import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, expected, read_weights, refusal, run, run_json, source_of
from torch import nn


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 3), nn.Linear(3, 3))


@pytest.fixture
def saved(tmp_path):
    def save(value, name="model.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"epoch": 3, "loss": torch.tensor(0.5), "rng": {"cpu": torch.get_rng_state()}, "upscaler": state},
        lambda state: {"ema": net(1).state_dict(), "model": state},
        lambda state: {"run": {"state_dict": {f"module.module.{name}": t for name, t in state.items()}}},
        lambda state: [state, 7],
        lambda state: {**state, "epoch": 3},
    ],
)
def test_the_model_is_found(wrap, saved, out):
    run("convert", saved(wrap(net().state_dict())), out)
    assert_same(read_weights(out), net().state_dict())


def test_a_real_child_called_module_keeps_its_name(saved, out):
    state = {"module.weight": torch.ones(1), "head.weight": torch.zeros(1)}
    run("convert", saved(state), out)
    assert_same(read_weights(out), state)


def test_an_ambiguous_file_lists_the_keys(out):
    case = "pytorch/torch-two-models"
    error = refusal(source_of(case), out)
    assert "generator" in error and "discriminator" in error
    run("convert", source_of(case), out, "--key", "generator")
    wanted = {n.removeprefix("generator."): t for n, t in expected(case).items() if n.startswith("generator.")}
    assert_same(read_weights(out), wanted)


def test_numbered_state_is_named_by_order_and_shape(saved, out):
    model = net()
    model[3].weight.requires_grad_(False)
    optimizer = torch.optim.RMSprop(model.parameters(), momentum=0.9)
    model(torch.randn(4, 2, 2, 2)).square().sum().backward()
    optimizer.step()
    run(
        "convert",
        saved({"net": model.state_dict(), "opt": optimizer.state_dict()}),
        out,
        "--to=safetensors",
        "--optimizer",
    )
    state = {name: optimizer.state[param] for name, param in model.named_parameters() if param.requires_grad}
    wanted = {
        f"{name}.{slot}": slots[slot] for name, slots in state.items() for slot in ("square_avg", "momentum_buffer")
    }
    assert_same(load_file(out / "optimizer.safetensors"), wanted)


def test_zero3_placeholders_are_not_weights(saved, out):
    state = torch.load(next(source_of("deepspeed/zero3-bf16-w4").rglob("*rank_0*model_states.pt")), weights_only=False)
    file = saved(state["module"] | {"blocks.0.gain": torch.ones(1)}, "pytorch_model.bin")
    for source in (file, file.parent):
        error = refusal(source, out)
        assert "ZeRO-3" in error and "embed.weight" in error


class Packed:
    def __init__(self):
        self.codes = torch.ones(2, dtype=torch.int8)


def test_a_weight_in_an_unknown_wrapper_is_not_dropped_in_silence(saved, out):
    file = saved({"a.weight": torch.ones(1), "b.weight": Packed()})
    assert "`b.weight` is an object of class" in refusal(file, out)


def test_a_big_endian_file(saved, monkeypatch, out):
    values = torch.arange(5.0)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        file = saved({"w": torch.from_numpy(values.numpy().byteswap())})
    run("convert", file, out)
    assert_same(read_weights(out), torch.load(file))
    assert_same(read_weights(out), {"w": values})


def test_a_large_deflated_file(saved, tmp_path, out):
    state = {"w": torch.randn(500, 700).T, "v": torch.zeros(400_000)}
    with (
        zipfile.ZipFile(saved(state)) as stored,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as small,
    ):
        for name in stored.namelist():
            small.writestr(name, stored.read(name))
    run("convert", tmp_path / "small.pt", out, "--memory=256KiB")
    assert_same(read_weights(out), state)


def test_a_legacy_file_with_a_long_pickle(saved, out):
    state = {f"layer.{index}.weight": torch.randn(index % 5) for index in range(1, 3000) if index % 5}
    run("convert", saved(state, _use_new_zipfile_serialization=False), out)
    assert_same(read_weights(out), state)


@pytest.mark.parametrize(
    ("marker", "named"), [("_CHECKPOINT_METADATA", "Orbax"), ("tf_model.h5", "TensorFlow"), ("a.gguf", "GGUF")]
)
def test_what_we_do_not_read_is_refused_by_name(marker, named, tmp_path, out):
    (tmp_path / marker).write_bytes(b"GGUF")
    assert named in refusal(tmp_path, out)


def test_torchscript_is_refused_by_name(tmp_path, out):
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:
        archive.writestr("script/data.pkl", b"N.")
        archive.writestr("script/constants.pkl", b").")
    assert "TorchScript" in refusal(tmp_path / "script.pt", out)


def test_inspect_says_what_cannot_be_converted():
    tensors = run_json("inspect", source_of("pytorch/torch-sparse"))["tensors"]
    assert {tensor["unsupported"] for tensor in tensors} == {None, "a sparse tensor", "a meta tensor without values"}


@pytest.mark.parametrize("case", ["pytorch/lightning-distributed", "pytorch/lightning-single"])
def test_a_folder_with_one_checkpoint_stands_for_it(case, out):
    run("convert", source_of(case).parent, out)
    assert_same(read_weights(out), expected(case))
