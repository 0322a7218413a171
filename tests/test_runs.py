"""`list` and `latest` on each kind of run folder."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import FIXTURES, run, run_json, source_of

STEPS = (9, 10, 100)


def weights(value=1.0):
    return {"fc.weight": torch.full((4, 4), value)}


def trainer(folder, step):
    shutil.copytree(FIXTURES / "pytorch/hf-trainer/ckpt/checkpoint-2", saved := folder / f"checkpoint-{step}")
    (saved / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return saved, (saved / "trainer_state.json").unlink


def deepspeed(folder, step):
    (tag,) = (FIXTURES / "deepspeed/zero2-bf16-frozen-w2/ckpt").glob("global_step*")
    shutil.copytree(tag, saved := folder / f"tag-{chr(ord('z') - step % 23)}-step{step}")
    model = torch.load(saved / "mp_rank_00_model_states.pt", weights_only=False)
    torch.save(model | {"global_steps": step}, saved / "mp_rank_00_model_states.pt")
    (folder / "latest").write_text(saved.name)
    return saved, next(saved.glob("*rank_1_*")).unlink


def megatron(folder, step):
    shutil.copytree(
        FIXTURES / "megatron/mcore-dist-gpt2-reshardable/ckpt/iter_0000003", saved := folder / f"iter_{step:07}"
    )
    torch.save({"iteration": step}, saved / "common.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    return saved, (saved / "__1_0.distcp").unlink


def distributed(folder, step):
    dcp.save(weights(), checkpoint_id=(saved := folder / f"step-{step}"))
    return saved, (saved / ".metadata").unlink


def lightning(folder, step):
    (saved := folder / "checkpoints" / f"epoch=0-step={step}.ckpt").parent.mkdir(exist_ok=True)
    torch.save({"state_dict": weights(), "global_step": step}, saved)
    return saved, lambda: os.truncate(saved, 200)


def plain(folder, step):
    torch.save(weights(), saved := folder / f"ckpt_{step}.pt")
    return saved, lambda: os.truncate(saved, 0)


def ours(folder, step, attempt=1):
    torch.save({"model": weights(), "step": step}, source := folder.with_name(f"{folder.name}-source.pt"))
    run("convert", source, saved := folder / f"step-{step:08}-attempt-{attempt}-0a1b2c3d", "--to=unshard")
    return saved, next(path for path in saved.glob("*.json") if not path.name.startswith(".")).unlink


@pytest.mark.parametrize("save", [ours, trainer, deepspeed, megatron, distributed, lightning, plain])
def test_the_newest_is_by_step_and_must_be_complete(tmp_path, save):
    # Written newest first, so that neither names nor times give the order.
    (newest, tear), (middle, _), (oldest, _) = [save(tmp_path, step) for step in reversed(STEPS)]
    (tmp_path / "runs").mkdir()
    (tmp_path / "train.log").write_text("loss 2.5")
    assert run("latest", tmp_path).stdout == f"{newest}\n"

    tear()
    listed = run_json("list", tmp_path)["checkpoints"]
    assert [(one["path"], one["step"], one["complete"]) for one in listed] == [
        (str(path), step, path != newest) for path, step in zip((oldest, middle, newest), STEPS)
    ]
    files = [middle] if middle.is_file() else list(middle.iterdir())
    assert listed[1]["bytes"] == sum(file.stat().st_size for file in files)
    assert listed[2]["problem"] in run("list", tmp_path).stdout
    result = run("latest", tmp_path)
    assert (result.stdout, result.stderr) == (f"{middle}\n", f"passed over {newest}: {listed[2]['problem']}\n")


def test_a_run_of_ours_that_was_rolled_back_keeps_its_new_saves(tmp_path):
    ours(tmp_path, 900, attempt=1)
    assert run("latest", ours(tmp_path, 500, attempt=2)[0].parent).stdout.endswith("-attempt-2-0a1b2c3d\n")


def test_verify_finds_the_last_step_before_the_nans_began(tmp_path):
    for step in range(1, 7):
        dcp.save(weights(float("nan") if step > 3 else 1.0), checkpoint_id=tmp_path / f"step_{step}")
    assert run_json("latest", tmp_path)["step"] == 6
    result = run_json("latest", tmp_path, "--verify")
    assert (result["step"], [one["step"] for one in result["passed_over"]]) == (3, [6, 5, 4])
    assert "`fc.weight`: 16 values are NaN" in result["passed_over"][0]["problem"]


def test_no_complete_checkpoint_is_a_finding_and_no_folder_an_error(tmp_path):
    assert run("latest", tmp_path, status=1).stdout == ""
    assert run_json("list", tmp_path) == {"checkpoints": []}
    (tmp_path / "checkpoint-5").mkdir()
    result = run_json("latest", tmp_path, status=1)
    assert (result["path"], [one["step"] for one in result["passed_over"]]) == (None, [5])
    run("latest", tmp_path / "absent", status=2)


def test_a_cut_trainer_state_is_unfinished_too_and_the_final_model_is_no_checkpoint(tmp_path):
    (first, _), (second, _) = trainer(tmp_path, 1), trainer(tmp_path, 2)
    os.truncate(second / "trainer_state.json", 7)
    for name in ("model.safetensors", "config.json", "trainer_state.json", "training_args.bin"):
        shutil.copy(first / name, tmp_path)
    assert [one["complete"] for one in run_json("list", tmp_path)["checkpoints"]] == [True, False]


def test_second_names_are_listed_once_and_a_torn_one_is_mentioned(tmp_path):
    saved, _ = lightning(tmp_path, 5)
    (saved.parent / "best.ckpt").symlink_to(saved.name)
    (torn := saved.parent / "last.ckpt").write_bytes(saved.read_bytes()[:300])
    os.utime(saved, (0, 0))
    assert [one["path"] for one in run_json("list", saved.parent)["checkpoints"]] == [str(torn), str(saved)]
    assert f"passed over {torn}" in run("latest", saved.parent).stderr


@pytest.mark.parametrize(
    "case", ["pytorch/dcp-fsdp2", "pytorch/hf-sharded", "pytorch/ranks-fsdp2", "deepspeed/trainer-llama-zero2-w2"]
)
def test_one_checkpoint_lists_as_one(case):
    (only,) = run_json("list", source_of(case))["checkpoints"]
    assert only["complete"]
