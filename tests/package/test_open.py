"""`unshard.open` and the operations."""

import argparse
import gzip
import inspect
import os
import re
import signal
import subprocess
import sys
import threading
import zipfile

import numpy
import pytest
import rare_files
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, about, assert_same, expected, flip_bit, member_range, read_weights, run, source_of
from training import bytes_read

import unshard
import unshard.torch
from unshard.deepspeed import get_fp32_state_dict_from_zero_checkpoint

CASES = [str(path.parent.relative_to(FIXTURES)) for path in sorted(FIXTURES.glob("*/*/about.json"))]
ZERO = "deepspeed/zero3-bf16-tied-buffers-w3"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("case", [case for case in CASES if about(case)["must"] == "convert"])
def test_every_fixture_opens_to_its_values(case):
    checkpoint, absent = unshard.open(source_of(case)), about(case).get("absent_from_ckpt", [])
    wanted = {name: tensor for name, tensor in expected(case).items() if name not in absent}
    assert_same({name: tensor.torch() for name, tensor in checkpoint.weights.items()}, wanted)
    if (FIXTURES / case / "expected" / "optimizer.safetensors").exists():
        slots = {key: key.rpartition(".") for key in expected(case, "optimizer")}
        found = {key: checkpoint.optimizer[name][slot].torch() for key, (name, _, slot) in slots.items()}
        assert_same(found, expected(case, "optimizer"))
    assert isinstance(checkpoint.state, dict)


def test_indexing_is_numpy_s_and_reads_only_that_part(tmp_path):
    array = numpy.arange(512 * 8 * 64, dtype="float32").reshape(512, 8, 64)
    save_file({"w": torch.from_numpy(array)}, tmp_path / "w.safetensors")
    tensor = unshard.open(tmp_path / "w.safetensors").weights["w"]
    for index in numpy.s_[3, -1, 0:8, 500:900, 9:2, (..., 5), (slice(2, 9), 1, slice(-4, None)), (1, 2, 3)]:
        assert tensor[index].shape == array[index].shape
        numpy.testing.assert_array_equal(tensor[index].numpy(), array[index])
    numpy.testing.assert_array_equal(numpy.asarray(tensor[4:9][2]), array[6])
    before = bytes_read()
    tensor[0:8].numpy()
    assert bytes_read() - before < array[0:9].nbytes
    with pytest.raises(IndexError):
        tensor[512]
    with pytest.raises(unshard.Error, match="step"):
        tensor[::2]


def test_stored_weights_are_the_rounded_masters():
    for name, tensor in unshard.open(source_of(ZERO), weights="stored").weights.items():
        if tensor.dtype == "bfloat16":
            rounded = expected(ZERO)[name].bfloat16()
            assert torch.equal(tensor.torch(), rounded)
            numpy.testing.assert_array_equal(tensor.numpy(), rounded.float().numpy())


def test_other_state_is_plain_or_inert(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    plain = {"set": {1, 2}, "big": -(2**80), "dtype": torch.bfloat16, "size": torch.Size([2]), "empty": b""}
    other = {"args": argparse.Namespace(lr=1), "runs": Runs(), "array": numpy.eye(2), "objects": numpy.array([None])}
    torch.save({"model": {"a.w": torch.ones(1)}, **plain, **other}, tmp_path / "model.pt")
    state = unshard.open(tmp_path / "model.pt").state
    assert {key: state[key] for key in plain} == plain
    assert (state["args"].name, state["args"].state) == ("Namespace", {"lr": 1})
    assert state["array"].tolist() == [[1, 0], [0, 1]]
    assert isinstance(state["objects"], unshard.Foreign) and not (tmp_path / "ran").exists()


def test_a_value_that_is_nested_to_the_limit_opens(tmp_path):
    torch.save({"model": {"a.w": torch.ones(1)}, "deep": None}, tmp_path / "shallow.pt")
    with zipfile.ZipFile(tmp_path / "shallow.pt") as old, zipfile.ZipFile(tmp_path / "deep.pt", "w") as new:
        for name in old.namelist():
            # Python's own pickler gives up at this depth. Each 0x85 puts a tuple around the None.
            new.writestr(name, old.read(name).replace(b"Nu.", b"N" + b"\x85" * 990 + b"u."))
    value = unshard.open(tmp_path / "deep.pt").state["deep"]
    for _ in range(990):
        (value,) = value
    assert value is None


def test_damage_is_an_error_of_that_kind(tmp_path):
    torch.save({"\x1b[2J.w": torch.ones(100)}, tmp_path / "model.pt")
    flip_bit(tmp_path / "model.pt", member_range(tmp_path / "model.pt", "data/0")[7])
    (tensor,) = unshard.open(tmp_path / "model.pt").weights.values()
    with pytest.raises(unshard.Error, match="checksum") as caught:
        tensor.numpy()
    assert caught.value.kind == "damaged"
    with pytest.raises(unshard.Error, match="x1b") as caught:
        unshard.convert(tmp_path / "model.pt", tmp_path / "out", include="nothing")
    assert "\x1b" not in str(caught.value)


def test_flags_are_keywords(out):
    first = about(ZERO)["groups"][0]["params"][0]
    flags = {"include": [first], "rename": {first: "-w"}, "optimizer": False, "memory": 1 << 20, "tag": None}
    summary = unshard.convert(source_of(ZERO), out, to="safetensors", dtype="bf16", **flags)
    assert summary["tensors"] == 1
    assert_same(read_weights(out), {"-w": expected(ZERO)[first].bfloat16()})
    with pytest.raises(unshard.Error, match="did you mean `dtype`"):
        unshard.convert(source_of(ZERO), out, dtyp="bf16")
    with pytest.raises(unshard.Error, match="True or False"):
        unshard.convert(source_of(ZERO), out, force="no")
    with pytest.raises(unshard.Error, match="bf17"):
        unshard.convert(source_of(ZERO), out, dtype="bf17")


@pytest.mark.parametrize(
    "name",
    ["convert", "inspect", "scan", "verify", "diff", "list", "latest", "slim", "zero_to_fp32", "ds_to_universal"],
)
def test_each_flag_is_a_typed_keyword(name):
    parameters = inspect.signature(getattr(unshard, name)).parameters.values()
    keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY and each.annotation != each.empty}
    flags = {flag.replace("-", "_") for flag, *_ in unshard._native.flags(name.replace("_", "-"))}
    assert keywords == flags - {"json", "input_folder", "output_folder"}


def test_average_takes_the_flags_that_its_help_shows():
    flags = re.findall(r"^ +(?:-\w, )?--([\w-]+)", run("average", "--help").stdout, re.MULTILINE)
    keywords = set(inspect.signature(unshard.average).parameters) - {"paths"}
    assert keywords == {flag.replace("-", "_") for flag in flags} - {"json", "help"}


def test_errors_name_keywords_and_leave_paths_alone(tmp_path):
    out = tmp_path / "--force"
    unshard.convert(source_of(ZERO), out, to="safetensors", json=True)
    with pytest.raises(unshard.Error, match="(?s)/--force.* force=True") as caught:
        unshard.convert(source_of(ZERO), out, to="safetensors")
    assert caught.value.kind == "exists"
    with pytest.raises(unshard.Error, match='stage=.* to="zero"'):
        unshard.convert(source_of(ZERO), tmp_path / "other", stage=2)


def test_reading_names_keywords_and_the_function_that_takes_them(tmp_path):
    weights = torch.nn.Linear(2, 2).state_dict()
    torch.save({"teacher": weights, "student": weights}, tmp_path / "--tag")
    model = torch.nn.Linear(2, 2)
    for read in (unshard.open, lambda src: unshard.torch.load_into(model, src)):
        with pytest.raises(unshard.Error) as caught:
            read(tmp_path / "--tag")
        assert "/--tag" in caught.value.message and "--" not in caught.value.hint
        assert re.search(r'to key=: .*key="\." .*\(unshard.open takes key=\)$', caught.value.hint)
    torch.save({"model": weights, "ema": weights}, tmp_path / "two.pt")
    with pytest.warns(UserWarning, match="; key= can pick another"):
        unshard.open(tmp_path / "two.pt")


def test_every_command_is_a_function(tmp_path, capfd):
    source = source_of(ZERO)
    assert unshard.inspect(source)["world"] == 3
    assert unshard.scan(source)["files"]
    assert unshard.verify(source, quick=True)["ok"]
    assert len(unshard.list(source)["checkpoints"]) == 1
    assert unshard.latest(source, verify=True) == unshard.open(source).path
    assert unshard.latest(tmp_path) is None
    unshard.zero_to_fp32(source, tmp_path / "fp32", safe_serialization=True)
    assert_same(load_file(tmp_path / "fp32" / "model.safetensors"), expected(ZERO))
    unshard.ds_to_universal(unshard.latest(source), tmp_path / "universal")
    unshard.convert(source, tmp_path / "ours", to="unshard")
    assert unshard.diff(source, tmp_path / "ours")["same"]
    assert capfd.readouterr() == ("", "")
    usage = subprocess.run([sys.executable, "-m", "unshard", "--help"], capture_output=True, text=True).stdout
    commands = {line.split()[0] for line in usage.split("\n\n")[2].splitlines()[1:] if line[2] != " "}
    assert {name.replace("-", "_") for name in commands - {"help", "completions"}} <= set(unshard.__all__)


def test_a_warning_that_suggests_another_command_names_its_keyword(tmp_path):
    with pytest.warns(UserWarning, match=r'use to="zero".*unshard.convert takes to='):
        unshard.ds_to_universal(unshard.latest(source_of(ZERO)), tmp_path / "universal")


def test_no_framework_is_imported():
    program = f"""import sys, unshard
next(iter(unshard.open({str(source_of(ZERO))!r}).weights.values())).numpy()
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ctrl_c_stops_a_conversion_while_other_threads_run(tmp_path, out):
    torch.save({"a.w": torch.ones(1).expand(1 << 30)}, tmp_path / "model.pt")

    def interrupt():
        while not any(out.parent.iterdir()):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        unshard.convert(tmp_path / "model.pt", out)
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize("case", [ZERO, "deepspeed/zero2-bf16-frozen-w2", "deepspeed/zero2-bf16-tied-w4"])
@pytest.mark.parametrize("exclude", [False, True])
def test_deepspeed_s_function_is_replaced(case, exclude):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as theirs

    wanted = theirs(str(source_of(case)), exclude_frozen_parameters=exclude)
    found = get_fp32_state_dict_from_zero_checkpoint(source_of(case), None, exclude)
    assert_same(found, {name: tensor.detach().to(found[name].dtype) for name, tensor in wanted.items()})
    assert {tensor.dtype for tensor in found.values() if tensor.is_floating_point()} == {torch.float32}
    for first, second in about(case)["tied"]:
        assert found[first] is found[second]
    lazy = get_fp32_state_dict_from_zero_checkpoint(source_of(case), exclude_frozen_parameters=exclude, lazy_mode=True)
    assert_same({name: tensor.contiguous() for name, tensor in lazy.items()}, found)


def test_an_archive_opens_and_is_scanned_with_options(tmp_path):
    file = tmp_path / "model.pt.gz"
    file.write_bytes(gzip.compress(rare_files.saved({"model": {"w": torch.arange(3.0)}, "args": argparse.Namespace()})))
    layer = torch.nn.ParameterDict({"w": torch.zeros(3)})
    unshard.torch.load_into(layer, file)
    assert layer["w"].tolist() == [0, 1, 2]
    assert not unshard.scan(file)["ok"]
    assert unshard.scan(file, allow=["argparse.Namespace"])["ok"] and unshard.scan(file, fail_on="dangerous")["ok"]
