"""Damage gives an error that names the file and the cause, and leaves nothing behind."""

import random
import resource
import shutil

import pytest
import torch
from support import (
    assert_same,
    converts_exactly,
    edit_pickle,
    expected,
    flip_bit,
    member_range,
    read_weights,
    refusal,
    run,
    run_json,
    source_of,
    swap_files,
)

SEED = "deepspeed/seed-zero2-bf16-w8"
ZERO3 = "deepspeed/zero3-bf16-frozen-w3"
TWO_TAGS = "deepspeed/zero2-bf16-two-tags-w2"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5957\n"


def shard(root, rank):
    (path,) = root.glob(f"*/*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return path


@pytest.mark.parametrize(
    ("case", "lost", "named"),
    [
        (SEED, "*rank_7_*", "rank 7"),
        (SEED, "*rank_0_*", "rank 0"),
        (SEED, "*optim*", "rank 0 to rank 7"),
        (SEED, "*model_states*", "mp_rank_00_model_states.pt"),
        (ZERO3, "*rank_2_*optim*", "rank 2"),
        (ZERO3, "*rank_2_*model*", "rank 2"),
        ("deepspeed/v0.15-moe-zero2-bf16-ep2-w4", "*zero_pp*", "rank 0"),
        ("deepspeed/moe-zero2-bf16-ep2-w4", "layer_1_expert_3*", "expert 3"),
        ("deepspeed/moe-zero0-bf16-ep2-w2", "expp_rank_1*", "rank 1"),
        ("deepspeed/pipe-zero1-bf16-tied-pp2-w4", "*mp_rank_01*", "rank 1"),
        ("deepspeed/pipe-zero1-bf16-tied-pp2-w4", "layer_02*", "layer 2"),
        ("deepspeed/pipe-zero0-fp32-pp2-w2", "layer_02*", "none of the model's weights"),
        ("deepspeed/autotp-zero2-bf16-tp2-w4", "*mp_rank_01*", "rank 1"),
        ("deepspeed/universal-from-zero2-w3", "embed.weight/fp32.pt", "embed.weight"),
        ("pytorch/dcp-fsdp2-uneven", "__2_*", "rank 2"),
        ("pytorch/dcp-no-collectives", "__2*", "no file holds the range"),
        ("pytorch/dcp-no-collectives", "__1.metadata", "rank 1"),
        ("pytorch/dcp-hf-sharded", "shard-00002*", "rank 1"),
        ("pytorch/ranks-fsdp-tp", "*rank_3.pt", "rank 3"),
        ("pytorch/ranks-sharded-tensor", "*rank_0.pt", "rank 0"),
        ("pytorch/hf-sharded", "model-00002*", "model-00002"),
    ],
)
def test_a_missing_file(case, lost, named, copy_of, out):
    root = copy_of(case)
    for file in list(root.rglob(lost)):
        file.unlink()
    assert named in refusal(root, out)


def test_the_stored_weights_outlive_the_shards(copy_of, out):
    root = copy_of(SEED)
    shard(root, 7).unlink()
    assert "--weights stored" in refusal(root, out)
    assert "rank 7" in run("convert", root, out, "--weights", "stored").stderr
    assert_same(read_weights(out), {name: master.bfloat16() for name, master in expected(SEED).items()})


@pytest.mark.parametrize("case", [SEED, ZERO3, "deepspeed/zero2-bf16-prezip-w2"])
def test_swapped_ranks(case, copy_of, out):
    root = copy_of(case)
    swap_files(shard(root, 0), shard(root, 1))
    error = refusal(root, out)
    assert shard(root, 0).name in error and "swapped" in error


def test_swapped_ranks_under_round_robin_in_files_that_do_not_know_their_names(copy_of, out):
    root = copy_of("deepspeed/zero2-bf16-round-robin-w3")
    values = [torch.load(shard(root, rank), weights_only=False) for rank in range(3)]
    for rank, value in zip([1, 0, 2], values):
        with shard(root, rank).open("wb") as file:
            torch.save(value, file)
    assert "swapped" in refusal(root, out)


@pytest.mark.parametrize("pattern", ["*rank_0_*", "*rank_1_*", "mp_rank*"])
def test_a_file_of_another_step(pattern, copy_of, out):
    root = copy_of(TWO_TAGS)
    (older,) = (root / "global_step9").glob(pattern)
    shutil.copy(older, root / "global_step10")
    error = refusal(root, out)
    assert f"{older.name}: the" in error and "another step" in error


def test_a_shard_of_another_run_at_the_same_step(copy_of, out):
    def scramble(value):
        for partition in value["optimizer_state_dict"]["single_partition_of_fp32_groups"]:
            partition.data.add_(1)

    root = copy_of(SEED)
    edit_pickle(shard(root, 3), scramble)
    assert f"{shard(root, 3).name}: its masters do not match" in refusal(root, out)


def test_weights_that_training_code_changed_after_the_step_are_only_a_warning(copy_of, out):
    root = copy_of(SEED)
    edit_pickle(
        root / "global_step3" / "mp_rank_00_model_states.pt", lambda value: value["module"]["embed.weight"].zero_()
    )
    assert "do not round" in converts_exactly(root, out, SEED)["warnings"][0]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        (SEED, "*rank_3_*"),
        (SEED, "mp_rank*"),
        (ZERO3, "*rank_1_*model*"),
        ("deepspeed/zero3-bf16-prezip-w2", "*1_mp*optim*"),
    ]
    + [("pytorch/dcp-fsdp2", "__1_0.distcp"), ("pytorch/dcp-fsdp2", ".metadata"), ("pytorch/hf-single", "model.*")],
)
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda data: data[:-9], "cut short"), (lambda data: data[: len(data) // 2], "cut short")]
    + [(lambda _: b"", "empty"), (lambda _: LFS_POINTER, "Git LFS"), (lambda _: b"<!doctype html><p>404", "web page")],
    ids=["end", "half", "empty", "lfs", "page"],
)
def test_a_file_that_is_not_whole(case, pattern, spoil, cause, copy_of, out):
    root = copy_of(case)
    (file,) = root.rglob(pattern)
    file.write_bytes(spoil(file.read_bytes()))
    error = refusal(root, out)
    assert file.name in error and cause in error


@pytest.mark.parametrize("case", [SEED, ZERO3])
@pytest.mark.parametrize("args", [[], ["--dtype", "fp16"], ["--include", "head.bias", "--include", "*.down.weight"]])
def test_a_flipped_bit_in_a_master(case, args, copy_of, out):
    root = copy_of(case)
    file = shard(root, 1)
    state = torch.load(file, weights_only=False)["optimizer_state_dict"]
    master = (state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"])[0]
    flip_bit(file, file.read_bytes().index(master.detach().numpy().tobytes()) + 3, 0x40)
    if "--include" in args and case == SEED:
        args = ["--include", "blocks.0.up.weight"]
    error = refusal(root, out, *args)
    assert file.name in error and "checksum" in error


def test_a_flipped_bit_in_a_moment_matters_only_if_moments_are_wanted(copy_of, out):
    root = copy_of(SEED)
    file = shard(root, 2)
    moment = torch.load(file, weights_only=False)["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"]
    flip_bit(file, file.read_bytes().index(moment.numpy().tobytes()))
    assert "checksum" in refusal(root, out, "--optimizer")
    converts_exactly(root, out, SEED)


def test_a_flipped_bit_in_a_pickle(copy_of, out):
    root = copy_of(SEED)
    flip_bit(shard(root, 4), member_range(shard(root, 4), "data.pkl")[100])
    assert "`data.pkl` fails its checksum" in refusal(root, out)


@pytest.mark.parametrize(
    "case", [ZERO3, "deepspeed/zero0-fp16-fused-w1", "pytorch/dcp-zstd", "pytorch/ranks-hsdp", "pytorch/torch-deflate"]
)
def test_no_flipped_bit_gives_a_wrong_model(case, copy_of, out):
    root, generator = copy_of(case), random.Random(0)
    files = sorted(path for path in root.rglob("*") if path.suffix in (".pt", ".distcp"))
    for _ in range(60):
        file = generator.choice(files)
        place = generator.randrange(file.stat().st_size), 1 << generator.randrange(8)
        flip_bit(file, *place)
        result = run("convert", root, out, "--to=safetensors", "--force", status=(0, 2))
        if result.returncode == 0:
            assert_same(read_weights(out), expected(case))
        flip_bit(file, *place)


def test_a_destination_that_cannot_grow(out):
    error = refusal(source_of(SEED), out, limits={resource.RLIMIT_FSIZE: 1000})
    assert f"{out}/model.safetensors" in error and "File too large" in error


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.update(ds_autoep_layers=[{}]), "AutoEP"),
        (lambda model: model["ds_config"]["zero_optimization"].update(mics_shard_size=2), "MiCS"),
    ],
)
def test_a_layout_that_we_do_not_read_is_refused_by_name(change, named, copy_of, out):
    root = copy_of(ZERO3)
    edit_pickle(root / "global_step3" / "zero_pp_rank_0_mp_rank_00_model_states.pt", change)
    assert named in refusal(root, out)


def test_nvme_offload_is_refused_by_name(copy_of, out):
    root = copy_of(ZERO3)
    (root / "global_step3" / "offloaded_tensors").mkdir()
    assert "NVMe" in refusal(root, out)


def test_tensor_parallel_slices_without_a_map_are_refused(copy_of, out):
    root = copy_of("deepspeed/autotp-zero2-bf16-tp2-w4")
    edit_pickle(
        root / "global_step3" / "mp_rank_00_model_states.pt", lambda model: model.pop("universal_checkpoint_info")
    )
    assert "tensor parallelism" in refusal(root, out)


def test_tensor_parallel_slices_join_by_patterns_where_there_is_no_geometry(copy_of, out):
    case = "deepspeed/autotp-zero2-bf16-tp2-w4"
    root = copy_of(case)
    file = root / "global_step3" / "mp_rank_00_model_states.pt"
    edit_pickle(file, lambda model: model["universal_checkpoint_info"].pop("affine_map"))
    converts_exactly(root, out, case)


def test_a_lone_shard_is_not_taken_for_a_model(tmp_path, out):
    shutil.copy(shard(source_of(SEED), 0), tmp_path / "model.pt")
    assert "DeepSpeed optimizer shard" in refusal(tmp_path / "model.pt", out)


def test_an_error_is_one_json_object(tmp_path, out):
    error = run_json("convert", tmp_path / "nowhere", out, status=2)["error"]
    assert (error["kind"], error["place"]) == ("not_found", str(tmp_path / "nowhere"))
    assert run_json("convert", "--dtype", "int4", status=2)["error"]["kind"] == "invalid"


def test_a_universal_checkpoint_whose_masters_were_scrambled(copy_of, out):
    root = copy_of("deepspeed/universal-from-zero2-w3")
    for file in root.rglob("blocks.*/fp32.pt"):
        edit_pickle(file, lambda saved: saved.update(param=saved["param"].flip(0)))
    assert "round_robin_gradients" in refusal(root, out)


def test_a_universal_checkpoint_of_two_steps(copy_of, out):
    root = copy_of("deepspeed/universal-from-zero2-w3")
    torch.save(torch.tensor(1.0), next(root.rglob("head.bias/step.pt")))
    assert "head.bias: the file is from another step" in refusal(root, out)


def test_stage_3_shards_that_lag_their_model_files_are_a_warning(copy_of, out):
    root = copy_of(ZERO3)
    for file in root.rglob("*model_states.pt"):
        edit_pickle(file, lambda model: model.update(global_steps=9))
    assert "another step" in run_json("convert", root, out)["warnings"][0]


def test_a_numbered_file_of_hugging_face_pieces_is_missing(copy_of, out):
    root = copy_of("pytorch/dcp-hf-sharded")
    for file in list(root.glob("shard-*")):
        file.rename(root / file.name.replace("of-00001", "of-00002"))
    assert "file 2 of rank 0" in refusal(root, out)
