"""Checkpoints that Megatron and MS-AMP wrote: read exactly, published, and refused when they are not whole."""

import json
import shutil

import conformance
import pytest
import torch
from safetensors.torch import load_file
from support import (
    FIXTURES,
    assert_same,
    cases_of,
    flip_bit,
    member_range,
    read_weights,
    refusal,
    run,
    run_json,
    swap_files,
)
from transformers import AutoModelForCausalLM

INTACT = [case for case in cases_of("megatron") if json.loads((case / "about.json").read_text())["must"] == "convert"]
CASES = FIXTURES / "megatron"
LLAMA = CASES / "mcore-dist-llama-tp2pp2"
CORRUPT = CASES / "mcore-dist-reshardable-corrupt"
GRID = "megatron/megatron-legacy2023-gpt2-tp2pp2"
SAVE = "iter_0000003"


def logits(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, experts_implementation="eager")
    assert not any(info.values()), info
    return model(torch.arange(16).view(2, 8)).logits


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def config_folder(tmp_path, case, **changes):
    (tmp_path / "config").mkdir(exist_ok=True)
    (tmp_path / "config" / "config.json").write_text(json.dumps(config_of(case / "expected" / "hf") | changes))
    return tmp_path / "config"


@pytest.mark.parametrize("case", INTACT, ids=lambda case: case.name)
def test_masters_and_moments_are_exact(case, out):
    conformance.check(case, out)


@pytest.mark.parametrize("case", [case for case in INTACT if (case / "expected/hf").exists()], ids=lambda c: c.name)
def test_transformers_gives_the_expected_logits(case, out):
    wanted = case / "expected" / "hf"
    run("convert", case / "ckpt", out)
    assert_same(load_file(out / "model.safetensors"), load_file(wanted / "model.safetensors"))
    assert config_of(out).items() >= config_of(wanted).items()
    assert torch.equal(logits(out), logits(wanted))


def test_shifted_masters_are_refused_and_the_stored_weights_offered(out):
    for flags in [], ["--weights=master"], ["--to=safetensors"], ["--weights=stored", "--optimizer"]:
        error = refusal(CORRUPT / "ckpt", out, *flags)
        assert "does not round to the stored weight" in error and "--weights stored" in error
    run("convert", CORRUPT / "ckpt", out, "--weights=stored")
    wanted = load_file(CORRUPT / "expected/hf/model.safetensors")
    assert_same(read_weights(out), {name: tensor.bfloat16() for name, tensor in wanted.items()})


def test_verify_tells_of_shifted_masters_once():
    result = run("verify", CORRUPT / "ckpt", status=1)
    assert (result.stdout + result.stderr).count("does not round to the stored weight") == 1


@pytest.mark.parametrize(
    ("case", "path"),
    [
        (LLAMA.name, "latest_checkpointed_iteration.txt"),
        (LLAMA.name, f"{SAVE}/__1_0.distcp"),
        (LLAMA.name, f"{SAVE}/common.pt"),
        ("msamp-seed-perrank-dp2", SAVE),
        ("msamp-seed-perrank-dp2", f"{SAVE}/mp_rank_00"),
        ("msamp-seed-perrank-dp2", f"{SAVE}/mp_rank_00_001/optim.pt"),
    ],
)
def test_any_part_stands_for_the_checkpoint(case, path, out):
    run("convert", CASES / case / "ckpt" / path, out, "--to=safetensors")
    assert_same(read_weights(out), load_file(CASES / case / "expected/weights.safetensors"))


def test_the_tracker_picks_the_iteration(copy_of):
    source = copy_of(GRID)
    shutil.copytree(source / SAVE, source / "release")
    (source / "iter_0000009").mkdir()
    tracker = source / "latest_checkpointed_iteration.txt"
    assert SAVE in run("inspect", source).stdout
    assert "release" in run("inspect", source, "--tag=release").stdout
    tracker.write_text("release\n")
    assert "release" in run("inspect", source).stdout
    tracker.write_text("5")
    assert SAVE in run("inspect", source, status=2).stderr
    tracker.unlink()
    assert SAVE in run("inspect", source).stdout


def test_groups_and_steps_are_restored():
    for case in LLAMA, CASES / "msamp-seed-perrank-dp3", FIXTURES / GRID:
        found = run_json("inspect", case / "ckpt")
        decayed, plain = found["optimizer"]["groups"]
        ranks = {tensor["name"]: len(tensor["shape"]) for tensor in found["tensors"]}
        assert {ranks[name] for name in decayed["params"]} == {2} and {ranks[name] for name in plain["params"]} == {1}
        assert (found["step"], decayed["options"]["step"], plain["options"]["weight_decay"]) == (3, 3, 0)


def test_a_config_trims_the_vocabulary_of_weights_and_moments(tmp_path, out):
    run("convert", LLAMA / "ckpt", out, "--config", config_folder(tmp_path, LLAMA, vocab_size=29), "--optimizer")
    assert torch.allclose(logits(out), logits(LLAMA / "expected/hf")[..., :29], atol=1e-6)
    moments, wanted = (
        load_file(out / "optimizer/optimizer.safetensors"),
        load_file(LLAMA / "expected/optimizer.safetensors"),
    )
    assert torch.equal(moments["lm_head.weight.exp_avg"], wanted["output_layer.weight.exp_avg"][:29])
    fused = wanted["decoder.layers.1.self_attention.linear_qkv.weight.exp_avg_sq"].view(2, 16, 16)
    assert torch.equal(moments["model.layers.1.self_attn.k_proj.weight.exp_avg_sq"], fused[:, 8:12].flatten(0, 1))


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 33},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"intermediate_size": 24},
        {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
        {"model_type": "qwen3"},
        {"attention_bias": True},
    ],
    ids=str,
)
def test_the_config_of_another_model_is_refused(changes, tmp_path, out):
    assert "does not fit" in refusal(LLAMA / "ckpt", out, "--config", config_folder(tmp_path, LLAMA, **changes))


def test_a_config_cannot_change_the_model_unnoticed(tmp_path, out):
    config = config_folder(tmp_path, LLAMA, rope_theta=1e4, tie_word_embeddings=True)
    assert (
        "rope_theta = 10000.0, but the run used 500000.0"
        in run("convert", LLAMA / "ckpt", out, "--config", config).stderr
    )
    assert config_of(out)["tie_word_embeddings"] is False


def test_a_config_with_other_rotary_scaling_is_a_warning(tmp_path, out):
    config = config_folder(tmp_path, LLAMA, rope_scaling={"type": "linear", "factor": 2})
    assert "is linear by 2, but the run's was none" in run("convert", LLAMA / "ckpt", out, "--config", config).stderr


def test_a_config_with_experts_does_not_fit_a_dense_model(tmp_path, out):
    config = config_folder(tmp_path, LLAMA, model_type="mixtral", num_local_experts=2)
    assert "no place for `decoder.layers.0.mlp.linear_fc1.weight`" in refusal(LLAMA / "ckpt", out, "--config", config)


def test_what_transformers_would_fill_at_random_is_listed(out):
    assert run_json("convert", LLAMA / "ckpt", out)["missing"] == []
    left_out = ["--exclude=embedding.*", "--exclude=decoder.layers.1.mlp.linear_fc2.weight"]
    summary = run_json("convert", LLAMA / "ckpt", out, *left_out, "--force")
    assert summary["missing"] == ["model.embed_tokens.weight", "model.layers.1.mlp.down_proj.weight"]


@pytest.mark.parametrize("target", ["safetensors", "torch", "dcp"])
def test_megatrons_names_are_published_from_other_formats(target, tmp_path, out):
    run("convert", LLAMA / "ckpt", tmp_path / "whole", "--to", target)
    run("convert", tmp_path / "whole", out, "--config", config_folder(tmp_path, LLAMA))
    assert_same(read_weights(out), load_file(LLAMA / "expected/hf/model.safetensors"))


def test_a_run_can_hold_pytorchs_own_format(tmp_path, out):
    case = FIXTURES / "pytorch" / "dcp-single-process"
    run("convert", case / json.loads((case / "about.json").read_text())["path"], tmp_path / "run" / SAVE, "--to=dcp")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("3")
    run("convert", tmp_path / "run", out, "--to=safetensors")
    assert_same(read_weights(out), load_file(case / "expected/weights.safetensors"))


def test_a_tied_head_is_copied_for_a_config_that_unties_it(tmp_path, out):
    case = CASES / "mcore-dist-modelspace-tp2dp2"
    run("convert", case / "ckpt", out, "--config", config_folder(tmp_path, case, tie_word_embeddings=False))
    assert torch.equal(logits(out), logits(case / "expected/hf"))


def test_without_args_a_config_describes_the_model(tmp_path, out):
    case = CASES / "mcore-dist-library-dpzero"
    assert "--config" in refusal(case / "ckpt", out)
    shutil.copy(case / "model-config.json", tmp_path / "config.json")
    run("convert", case / "ckpt", out, "--config", tmp_path)
    fused = load_file(case / "expected/weights.safetensors")["decoder.layers.0.self_attention.linear_qkv.weight"]
    assert torch.equal(read_weights(out)["model.layers.0.self_attn.v_proj.weight"], fused[18:])
    assert logits(out).isfinite().all()
    summary = run_json("convert", case / "ckpt", out, "--config", tmp_path, "--exclude=output_layer.*", "--force")
    assert summary["missing"] == ["lm_head.weight"] and "lm_head.weight" not in read_weights(out)


def test_a_model_that_transformers_lacks_points_to_safetensors(out):
    error = refusal(CASES / "megatron-legacy2023-swiglu-tp2dp2" / "ckpt", out)
    assert "normalization" in error and "--to safetensors" in error


@pytest.mark.parametrize("folder", ["mp_rank_00_000", "mp_rank_01_001"])
def test_a_missing_rank_is_named_and_can_come_from_another_node(folder, copy_of, tmp_path, out):
    source = copy_of(GRID)
    (tmp_path / "node" / SAVE).mkdir(parents=True)
    shutil.move(source / SAVE / folder, tmp_path / "node" / SAVE)
    assert f"stage {folder[-1]}, tensor-parallel rank {folder[-1]} is missing" in refusal(source, out)
    run("convert", source, out, "--to=safetensors", "--also", tmp_path / "node")
    assert_same(read_weights(out), load_file(FIXTURES / GRID / "expected/weights.safetensors"))


@pytest.mark.parametrize("other", ["mp_rank_01_000", "mp_rank_00_001"])
def test_swapped_ranks_are_refused(other, copy_of, out):
    source = copy_of(GRID)
    swap_files(source / SAVE / "mp_rank_00_000/model_optim_rng.pt", source / SAVE / other / "model_optim_rng.pt")
    assert "belongs to another rank" in refusal(source, out)


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("megatron-legacy2023-swiglu-tp2dp2", "mp_rank_00/distrib_optim.pt", "mp_rank_01/distrib_optim.pt"),
        ("megatron-legacy-llama-pp2dp2", "mp_rank_00_000/distrib_optim.pt", "mp_rank_00_001/distrib_optim.pt"),
        ("msamp-seed-perrank-dp3", "mp_rank_00_001/optim.pt", "mp_rank_00_002/optim.pt"),
    ],
)
def test_swapped_or_missing_optimizer_files_leave_the_stored_weights(case, first, second, copy_of, out):
    source = copy_of(f"megatron/{case}")
    swap_files(source / SAVE / first, source / SAVE / second)
    assert "--weights stored" in refusal(source, out, "--to=safetensors")
    (source / SAVE / first).unlink()
    assert "is missing" in refusal(source, out, "--to=safetensors")
    run("convert", source, out, "--to=safetensors", "--weights=stored")
    wanted = load_file(CASES / case / "expected/weights.safetensors")
    for name, stored in read_weights(out).items():
        is_fp8 = ".linear.weight" in name
        assert torch.allclose(stored, wanted[name], 1 / 16, 1e-4) if is_fp8 else stored.equal(wanted[name].bfloat16())


def test_a_flipped_bit_in_a_flat_buffer_fails_its_checksum(copy_of, out):
    source = copy_of("megatron/msamp-seed-rank0-dp2")
    file = source / SAVE / "mp_rank_00/distrib_optim.pt"
    flip_bit(file, member_range(file, "data/0")[3], 0x40)
    assert "checksum" in refusal(source, out)


def test_dequantised_values_are_cast_as_torch_casts_them(out):
    for dtype, flag in (torch.bfloat16, "bf16"), (torch.float16, "fp16"):
        run("convert", CASES / "msamp-plain-o2/ckpt", out, "--dtype", flag, "--force")
        wanted = load_file(CASES / "msamp-plain-o2/expected/weights.safetensors")
        assert_same(read_weights(out), {name: tensor.to(dtype) for name, tensor in wanted.items()})


def test_megatrons_names_in_a_trainers_files_are_warned_of(tmp_path):
    assert "--names live" in run("convert", LLAMA / "ckpt", tmp_path / "own", "--to=trainer").stderr
    live = run("convert", LLAMA / "ckpt", tmp_path / "live", "--to=trainer", "--names=live")
    assert "Megatron's names" not in live.stderr
