"""`verify`: no alarm on what is intact, and a finding with its file, rank and tensor for what is not."""

import json
import shutil
import zipfile
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support import FIXTURES, edit_pickle, flip_bit, member_range, run, run_json, source_of, swap_files

CASES = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*/about.json"))
NAN, INF = float("nan"), float("inf")


def findings(source, *args):
    result = run_json("verify", source, *args, status=1)
    assert not result["ok"] and not result["resumable"]
    return result["findings"]


def places(source, *args):
    return [(found["kind"], found["rank"], found["tensors"]) for found in findings(source, *args)]


def shard(folder, rank):
    (path,) = folder.rglob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return path


def groups_of(folder):
    """The names in each parameter group, in the order of its flat buffer."""
    return [group["params"] for group in run_json("inspect", folder)["optimizer"]["groups"]]


@pytest.mark.parametrize("case", CASES)
def test_only_the_broken_fixtures_raise_an_alarm(case):
    must = json.loads((FIXTURES / case / "about.json").read_text())["must"]
    is_sound = must in ("convert", "inspect")
    assert run_json("verify", source_of(case), status=0 if is_sound else 1)["ok"] == is_sound
    if must != "fail-verify":
        run("verify", source_of(case), "--quick", status=0 if is_sound else 1)


def test_it_says_whether_training_can_resume_and_what_it_could_not_check():
    assert "can resume" in run("verify", source_of("deepspeed/zero2-bf16-frozen-w2")).stdout
    assert run_json("verify", source_of("deepspeed/zero2-bf16-frozen-w2"))["unchecked"] == []
    text = run("verify", source_of("pytorch/hf-single")).stdout
    assert "weights only" in text and "model.safetensors: there are no checksums" in text


def test_it_goes_on_past_the_first_bad_checksum(copy_of):
    folder = copy_of("deepspeed/zero3-bf16-w4")
    for rank in (1, 3):
        flip_bit(shard(folder, rank), member_range(shard(folder, rank), "data/1").start)
    found = findings(folder)
    assert sorted((one["kind"], one["rank"], one["file"]) for one in found) == [
        ("checksum", rank, str(shard(folder, rank))) for rank in (1, 3)
    ]
    assert all(one["tensors"] for one in found)
    assert run_json("verify", folder, "--quick")["ok"]


def test_it_goes_on_past_files_that_stop_the_reader(copy_of):
    folder = copy_of("deepspeed/zero3-bf16-w4")
    shard(folder, 0).write_bytes(shard(folder, 0).read_bytes()[:-30])
    flip_bit(shard(folder, 2), member_range(shard(folder, 2), "data/1").start)
    shard(folder, 3).unlink()
    found = findings(folder)
    assert [(one["kind"], one["rank"]) for one in found] == [("incomplete", None), ("damaged", 0), ("checksum", 2)]
    assert "rank 3" in found[0]["message"]


def test_both_of_two_swapped_ranks_are_named(copy_of):
    folder = copy_of("deepspeed/zero3-bf16-w4")
    swap_files(shard(folder, 1), shard(folder, 2))
    assert places(folder) == places(folder, "--quick") == [("damaged", 1, []), ("damaged", 2, [])]


@pytest.mark.parametrize(
    ("name", "member"),
    [("rng_state_1.pth", "data/0"), ("scheduler.pt", "data.pkl"), ("training_args.bin", "serialization_id")],
)
def test_checksums_of_files_that_hold_no_weights_count_too(copy_of, name, member):
    folder = copy_of("deepspeed/trainer-llama-zero2-w2") / "checkpoint-3"
    flip_bit(folder / name, member_range(folder / name, member).start + 3)
    assert [(one["kind"], one["file"]) for one in findings(folder)] == [("checksum", str(folder / name))]


@pytest.mark.parametrize(
    ("slot", "value", "kind"),
    [("exp_avg", NAN, "nan"), ("exp_avg", -INF, "infinity"), ("exp_avg_sq", -1e-9, "negative_moment")],
)
def test_a_senseless_moment_is_traced_to_its_rank(copy_of, slot, value, kind):
    folder = copy_of("deepspeed/zero3-bf16-w4")

    def spoil(saved):
        saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0][slot][0] = value

    edit_pickle(shard(folder, 2), spoil)
    assert places(folder) == [(kind, 2, [f"{groups_of(folder)[0][0]}.{slot}"])]


def test_padding_may_hold_anything(copy_of):
    folder = copy_of("deepspeed/zero2-bf16-padding-only-rank-w4")

    def spoil(saved):
        optimizer = saved["optimizer_state_dict"]
        padded = [group for group, padding in enumerate(optimizer["group_paddings"]) if padding]
        assert padded
        for group in padded:
            optimizer["base_optimizer_state"]["state"][group]["exp_avg_sq"][-1] = NAN

    edit_pickle(shard(folder, 3), spoil)
    run("verify", folder)


def test_one_master_that_does_not_round_to_its_weight_is_found(copy_of):
    folder = copy_of("deepspeed/zero2-bf16-frozen-w2")
    edit_pickle(
        shard(folder, 0),
        lambda saved: saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data[1].add_(1),
    )
    assert places(folder) == [("master_mismatch", 0, [groups_of(folder)[0][0]])]


def test_the_trainers_own_copy_of_the_weights_is_compared(copy_of):
    folder = copy_of("deepspeed/trainer-llama-zero2-w2")
    (model,) = folder.rglob("model.safetensors")
    weights = load_file(model)
    weights["model.norm.weight"][0] += 1
    save_file(weights, model)
    assert places(folder) == [("copy_mismatch", None, ["model.norm.weight"])]


def test_replicas_that_disagree_are_found(copy_of):
    folder = copy_of("pytorch/ranks-hsdp")
    last = max(folder.glob("model*.pt"))
    flip_bit(last, member_range(last, "data/0").start)
    repair_checksums(last)
    assert [(kind, rank) for kind, rank, _ in places(folder)] == [("copy_mismatch", 3)]


def repair_checksums(path):

    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            where = member_range(path, info.filename)
            found = zlib.crc32(data[where.start : where.stop])
            data = data.replace(info.CRC.to_bytes(4, "little"), found.to_bytes(4, "little"))
    path.write_bytes(data)


@pytest.mark.parametrize("change", [lambda weight: weight[0, 0].add_(1), lambda weight: weight.mul_(1.05)])
def test_a_pipelines_tied_copy_that_drifted_is_found(copy_of, change):
    folder = copy_of("deepspeed/pipe-zero1-bf16-tied-pp2-w4")
    last = max(path for path in folder.rglob("layer_*") if torch.load(path).keys() == {"weight"})
    edit_pickle(last, lambda saved: change(saved["weight"]))
    assert [(one["kind"], one["file"]) for one in findings(folder)] == [("copy_mismatch", str(last))]


def test_copies_that_the_config_ties_must_agree(tmp_path):
    weights = {"model.embed_tokens.weight": torch.ones(4, 4), "lm_head.weight": torch.ones(4, 4).tril()}
    dcp.save(weights, checkpoint_id=tmp_path)
    run("verify", tmp_path)
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    assert places(tmp_path) == [("copy_mismatch", 0, list(weights))]


def test_a_dcp_file_of_another_step_is_told_by_its_counters(tmp_path):
    for step in (10, 20):
        layers = [f"layer{index}.weight" for index in range(8)]
        state = {name: {"step": torch.tensor(float(step)), "exp_avg": torch.zeros(3)} for name in layers}
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": layers}]}
        writer = dcp.FileSystemWriter(tmp_path / str(step), thread_count=3)
        dcp.save({"model": {name: torch.ones(3) for name in layers}, "optimizer": optimizer}, storage_writer=writer)
    run("verify", tmp_path / "20")
    shutil.copy(tmp_path / "10" / "__0_1.distcp", tmp_path / "20")
    (found,) = findings(tmp_path / "20")
    assert found["file"].endswith("__0_1.distcp") and "another step" in found["message"]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64]
)
def test_bad_values_are_counted_and_placed_in_every_dtype(tmp_path, dtype):
    weight = torch.ones(700, 301)
    weight[699, 300] = weight[400, 7] = NAN
    weight[2, 3] = INF
    torch.save({"fc.weight": weight.to(dtype)}, tmp_path / "model.pt")
    assert [one["message"] for one in findings(tmp_path)] == [
        "2 values are NaN, first at [400, 7]",
        "1 value is infinite, first at [2, 3]",
    ]


def test_masks_may_hold_infinities_but_not_nan(tmp_path):
    causal = torch.full((5, 5), -INF).triu(1)
    state = {"attn.bias": causal, "attn.causal": causal.clone(), "attn.alibi_mask": causal + torch.rand(5)}
    torch.save(state | {"best_loss": torch.tensor(INF)}, tmp_path / "model.pt")
    assert "best_loss" in run("verify", tmp_path).stderr
    spoilt = {"attn.mask": causal * 0, "fc.weight": causal.clone(), "bn.running_var": torch.tensor([1, INF])}
    torch.save(state | spoilt, tmp_path / "model.pt")
    assert [tensors for _, _, tensors in places(tmp_path)] == [[name] for name in spoilt]


@pytest.mark.parametrize(
    ("case", "name", "old", "new"),
    [
        ("pytorch/dcp-fsdp2", ".metadata", b"float32", b"floau32"),
        ("pytorch/dcp-llama-tied", ".metadata", b"float32", b"floau32"),
        ("pytorch/hf-single", "model.safetensors", b'6","shape', b'7","shape'),
        ("megatron/msamp-seed-rank0-dp1", "latest_checkpointed_iteration.txt", b"3", b"7"),
    ],
)
def test_a_changed_name_is_damage_and_not_something_new(copy_of, case, name, old, new):
    file = copy_of(case) / name
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    assert len(findings(file.parent)) == 1


def test_swapped_shards_of_a_model_contradict_its_index(copy_of):
    shards = sorted(copy_of("pytorch/hf-sharded").glob("*.safetensors"))
    swap_files(*shards)
    assert [found["file"] for found in findings(shards[0].parent, "--quick")] == list(map(str, shards))


def test_what_cannot_be_checked_is_not_called_damage(tmp_path):
    run("verify", tmp_path / "absent", status=2)
    run("verify", tmp_path, status=2)
    run("verify", source_of("deepspeed/zero3-bf16-w4"), "--tag", "other", status=2)
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(100))
    assert run_json("verify", tmp_path, status=2)["error"]["kind"] == "unsupported"
