"""Our command beside DeepSpeed's own function."""

import json

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from safetensors.torch import load_file
from support import assert_same, run, source_of


def contents(folder):
    files = [file for file in folder.iterdir() if file.suffix != ".json"]
    return {name: t for file in files for name, t in (torch.load if file.suffix == ".bin" else load_file)(file).items()}


@pytest.mark.parametrize("case", ["zero3-bf16-frozen-w3", "zero2-bf16-tied-w4", "lightning-2.0-zero3-w2"])
@pytest.mark.parametrize("flag", [None, "safe_serialization", "exclude_frozen_parameters"])
def test_the_same_files_and_tensors(case, flag, tmp_path, out):
    source, theirs = source_of(f"deepspeed/{case}"), tmp_path / "theirs"
    convert_zero_checkpoint_to_fp32_state_dict(str(source), str(theirs), **({flag: True} if flag else {}))
    run("zero-to-fp32", source, out, *([f"--{flag}"] if flag else []))
    assert {file.name for file in out.iterdir()} == {file.name for file in theirs.iterdir()} | {".unshard.json"}
    assert_same(contents(out), contents(theirs))


def test_shards_and_a_tag(tmp_path, out):
    source, theirs = source_of("deepspeed/zero2-bf16-two-tags-w2"), tmp_path / "theirs"
    convert_zero_checkpoint_to_fp32_state_dict(str(source), str(theirs), max_shard_size="0.4KB", tag="global_step9")
    run("zero-to-fp32", source, out, "--max_shard_size", "0.4KB", "-t", "global_step9", "-d")
    assert_same(contents(out), contents(theirs))
    weight_map = json.loads((out / "pytorch_model.bin.index.json").read_text())["weight_map"]
    assert weight_map == {name: file.name for file in out.glob("pytorch_model-0*.bin") for name in torch.load(file)}
