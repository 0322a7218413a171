"""`--to megatron`, judged by the files that MS-AMP itself wrote at other sizes."""

import argparse
import io
import os
import pickle
import types

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, assert_same, read_weights, refusal, run, run_json

CASES = FIXTURES / "megatron"
RANK = "iter_0000003/mp_rank_00"


class Foreign:
    """Stands for a class of Megatron or MS-AMP."""

    def __init__(self, *args):
        self.args = args


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        is_foreign = module.split(".")[0] in ("megatron", "msamp")
        return type(name, (Foreign,), {}) if is_foreign else super().find_class(module, name)


def load(path):
    module = types.SimpleNamespace(__name__="foreign", Unpickler=Unpickler, load=pickle.load)
    return torch.load(path, weights_only=False, pickle_module=module)


def plain(value):
    """A tree that `==` compares, without the gradients that MS-AMP saves by accident."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key != "_grad"}
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    if isinstance(value, Foreign | argparse.Namespace):
        return type(value).__name__, plain(vars(value))
    return value.tolist() if hasattr(value, "tolist") else value


def assert_same_state(out, case):
    run("convert", out, out.with_name("back"), "--to=safetensors", "--optimizer")
    assert_same(read_weights(out.with_name("back")), load_file(CASES / case / "expected/weights.safetensors"))
    moments = load_file(out.with_name("back") / "optimizer.safetensors")
    assert_same(moments, load_file(CASES / case / "expected/optimizer.safetensors"))


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("case", ["msamp-seed-rank0-dp2", "msamp-seed-perrank-dp2", "msamp-seed-perrank-dp3"])
def test_the_rank_0_file_is_that_of_ms_amp(case, world, out):
    summary = run_json("convert", CASES / case / "ckpt", out, "--to=megatron", "--world", world)
    assert summary["not_written"] == []
    own = CASES / f"msamp-seed-rank0-dp{world}" / "ckpt"
    found, wanted = load(out / RANK / "distrib_optim.pt"), load(own / RANK / "distrib_optim.pt")
    assert list(found) == [0] and list(found[0]) == list(wanted[0]) == [torch.float32, torch.uint8]
    for dtype, buffer in wanted[0].items():
        # The padding is NaN in MS-AMP's file, and zero in ours.
        assert_same(found[0][dtype], {slot: flat.nan_to_num(0.0) for slot, flat in buffer.items()})

    found, wanted = load(out / RANK / "model_optim_rng.pt"), load(own / RANK / "model_optim_rng.pt")
    source = load(next((CASES / case / "ckpt" / RANK).glob("model_*.pt")))
    assert vars(found["args"]).keys() == vars(source["args"]).keys()
    assert (found["args"].data_parallel_size, found["args"].world_size) == (world, world)
    assert plain([found["model"], found["rng_state"]]) == plain([source["model"], source["rng_state"]])
    for key in "optimizer", "opt_param_scheduler", "iteration", "checkpoint_version":
        assert plain(found[key]) == plain(wanted[key])
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "3"


@pytest.mark.parametrize(
    ("case", "world", "ranks"),
    [
        ("msamp-seed-rank0-dp3", 11, 11),
        ("megatron-legacy2023-swiglu-tp2dp2", 7, 14),
        ("megatron-legacy2023-gpt2-tp2pp2", 2, 8),
        ("megatron-legacy-llama-pp2dp2", 64, 128),
    ],
)
def test_every_layout_keeps_its_state(case, world, ranks, out):
    summary = run_json("convert", CASES / case / "ckpt", out, "--to=megatron", "--world", world)
    assert summary["not_written"] == []
    assert any("global batch size" in warning for warning in summary["warnings"]) == (world != 2)
    assert {load(file)["args"].world_size for file in out.rglob("model_optim_rng.pt")} == {ranks}
    if "2023-swiglu" in case:
        assert load(out / RANK / "distrib_optim.pt")[0][torch.float32]["param"].shape == (1295,)
    assert_same_state(out, case)


def test_the_default_bucket_size_moves_with_the_world(copy_of, out):
    case = "megatron-legacy-llama-pp2dp2"
    source = copy_of(f"megatron/{case}")
    for file in source.rglob("model_optim_rng.pt"):
        saved = load(file)
        known = {key: value for key, value in vars(saved["args"]).items() if not isinstance(value, Foreign)}
        args = argparse.Namespace(**known | {"ddp_bucket_size": None})
        torch.save({"args": args} | {key: saved[key] for key in ("iteration", "model", "optimizer")}, file)
    run("convert", source, out, "--to=megatron", "--world=64")
    (buffer,) = load(out / "iter_0000003/mp_rank_00_000/distrib_optim.pt")[0].values()
    # One bucket of 256 + 512 + 64 + 320 + 192 + 64, and the tied embedding's own.
    assert buffer["numel_unpadded"] == len(buffer["param"]) == 1408 + 384
    assert_same_state(out, case)


def test_transformer_engines_state_is_kept_and_a_size_that_experts_cannot_share_is_named(tmp_path, out):
    args = argparse.Namespace(expert_model_parallel_size=2, pipeline_model_parallel_size=1)
    for expert in range(2):
        model = {"decoder.final_layernorm.weight": torch.ones(2), "_extra_state": io.BytesIO(b"\xff scales")}
        (tmp_path / f"{RANK}_00{expert}").mkdir(parents=True)
        torch.save({"args": args, "iteration": 3, "model": model}, tmp_path / f"{RANK}_00{expert}/model_optim_rng.pt")
    for world, count in (4, 0), (3, 1):
        summary = run_json("convert", tmp_path / f"{RANK}_000", out, "--to=megatron", "--world", world, "--force")
        assert sum("2 expert-parallel" in warning for warning in summary["warnings"]) == count
    assert load(out / f"{RANK}_001/model_optim_rng.pt")["model"]["_extra_state"].getvalue() == b"\xff scales"


def test_a_foreign_class_needs_allowing(tmp_path, out):
    (tmp_path / RANK).mkdir(parents=True)
    args = argparse.Namespace(data_parallel_size=1, hook=os.path.basename)
    torch.save({"args": args, "iteration": 3, "model": {"w": torch.ones(2)}}, tmp_path / RANK / "model_optim_rng.pt")
    (dropped,) = run_json("convert", tmp_path / RANK, out, "--to=megatron", "--world=2")["not_written"]
    assert "args.hook" in dropped and vars(load(out / RANK / "model_optim_rng.pt")["args"]) == {"data_parallel_size": 2}
    run("convert", tmp_path / RANK, out, "--to=megatron", "--allow-global=posixpath.basename", "--force")
    assert load(out / RANK / "model_optim_rng.pt")["args"] == args


@pytest.mark.parametrize(
    ("case", "world", "reason"),
    [
        ("mcore-dist-moe-ep2", 2, "any data-parallel size"),
        ("msamp-plain-o2", 2, "needs a Megatron checkpoint"),
        ("msamp-seed-rank0-dp1", 0, "--world"),
        ("msamp-seed-rank0-dp1", 10**12, "--world"),
    ],
)
def test_what_cannot_be_written_is_refused(case, world, reason, out):
    assert reason in refusal(CASES / case / "ckpt", out, "--to=megatron", "--world", world)
