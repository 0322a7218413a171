"""`slim` on each kind of run folder. Its behaviour under faults is tested in Rust, with the simulator."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from support import (
    FIXTURES,
    SAMPLE,
    assert_same,
    expected,
    flip_bit,
    member_range,
    read_weights,
    run,
    run_json,
    snapshot,
    source_of,
)

RARER = {
    "hf-trainer",
    "hf-accelerate",
    "lightning-distributed",
    "trainer-llama-lora-zero3-w2",
    "mcore-dist-library-dpzero",
}
CASES = [f"{case.parent.name}/{case.name}" for case in sorted(FIXTURES.glob("*/*")) if case.name in SAMPLE | RARER]
LLAMA = "deepspeed/trainer-llama-zero2-w2"


def actions(result):
    return {step["step"]: step["action"] for step in result["checkpoints"]}


def size_of(folder):
    return sum(map(len, snapshot(folder).values()))


def state_at(step, value=None):
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    torch.nn.init.constant_(model.weight, step if value is None else value)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}


@pytest.fixture
def steps(tmp_path):
    """A run of five steps, each a folder with one file."""
    for step in range(1, 6):
        (tmp_path / f"run/step-{step}").mkdir(parents=True)
        torch.save(state_at(step), tmp_path / f"run/step-{step}/state.pt")
    return tmp_path / "run"


@pytest.mark.parametrize("case", CASES)
def test_each_format_keeps_its_weights_and_loses_its_optimizer(case, copy_of, tmp_path, out):
    step = copy_of(case, "copy") / source_of(case).relative_to(FIXTURES / case / "ckpt")
    if step.is_dir() and not any(step.glob("*rank*")):
        step = Path(run_json("latest", step)["path"])
    (top := tmp_path / "run").mkdir()
    step = step.rename(top / f"step-7{step.suffix}")
    run("convert", step, out, "--dtype=model", "--to=safetensors")
    before = size_of(top)
    plan = run_json("slim", top, "--keep-resumable=0")
    assert size_of(top) == before
    result = run_json("slim", top, "--keep-resumable=0", "--yes")
    assert result == plan | {"dry_run": False} and result["warnings"] == []
    assert result["bytes_freed"] == max(0, before - size_of(top))
    (listed,) = run_json("list", top)["checkpoints"]
    assert listed["complete"] and not listed["resumable"]
    # Megatron's names are mapped only from its own files.
    run("diff", copy_of(case, "again") if "megatron" in case else out, step, "--no-optimizer", "--weights=stored")
    assert set(actions(run_json("slim", top, "--keep-resumable=0", "--yes")).values()) == {"already_slim"}


def test_the_plan_changes_nothing_and_yes_keeps_the_newest_two(steps):
    before = snapshot(steps)
    assert "Nothing was changed; --yes does it" in run("slim", steps).stdout
    assert snapshot(steps) == before
    times = [folder.stat().st_mtime_ns for folder in sorted(steps.iterdir())]
    assert actions(run_json("slim", steps, "--yes")) == {1: "slim", 2: "slim", 3: "slim", 4: "keep", 5: "keep"}
    assert [folder.stat().st_mtime_ns for folder in sorted(steps.iterdir())] == times
    assert set(os.listdir(steps / "step-2")) == {"model.safetensors", ".unshard.json"}
    assert load_file(steps / "step-2/model.safetensors")["weight"].unique().tolist() == [2]
    assert all(snapshot(steps)[name] == before[name] for name in ("step-4/state.pt", "step-5/state.pt"))


@pytest.mark.parametrize("fault", ["a flipped bit", "NaN", "a cut"])
@pytest.mark.parametrize("at", [2, 5])
def test_a_bad_step_is_left_alone_and_does_not_count(steps, fault, at):
    file = steps / f"step-{at}/state.pt"
    if fault == "NaN":
        torch.save(state_at(at, float("nan")), file)
    elif fault == "a cut":
        os.truncate(file, 999)
    else:
        # This is one of Adam's moments, which writing the model would never read.
        flip_bit(file, member_range(file, "data/3")[5])
    before = snapshot(file.parent)
    wanted = {1: "slim", 2: "slim", 3: "slim" if at == 2 else "keep", 4: "keep", 5: "keep", at: "damaged"}
    assert actions(run_json("slim", steps, "--yes", status=1)) == wanted
    assert snapshot(file.parent) == before


def test_a_step_that_is_still_being_written_is_no_damage(steps):
    dcp.save(state_at(6), checkpoint_id=steps / "step-6")
    (steps / "step-6/.metadata").unlink()
    (steps / "step-7").mkdir()
    found = actions(run_json("slim", steps, "--keep-resumable=1", "--yes"))
    assert [found[step] for step in (4, 5, 6, 7)] == ["slim", "keep", "unfinished", "unfinished"]


def test_the_step_that_the_framework_resumes_from_stays(tmp_path):
    (tag,) = (FIXTURES / "deepspeed/zero2-bf16-frozen-w2/ckpt").glob("global_step*")
    for step in (1, 2, 3, 4):
        saved = shutil.copytree(tag, tmp_path / f"global_step{step}") / "mp_rank_00_model_states.pt"
        torch.save(torch.load(saved, weights_only=False) | {"global_steps": step}, saved)
    (tmp_path / "latest").write_text("global_step2")
    next((tmp_path / "global_step4").glob("*rank_1_*")).unlink()
    result = run_json("slim", tmp_path, "--keep-resumable=1", "--yes")
    assert actions(result) == {1: "slim", 2: "keep", 3: "keep", 4: "unfinished"}


@pytest.mark.parametrize("case", [LLAMA, "megatron/mcore-dist-llama-tp2pp2"])
def test_a_run_that_is_all_models_still_stands_for_its_newest(case, copy_of, out):
    run("convert", top := copy_of(case), out, "--dtype=model")
    run("slim", top, "--keep-resumable=0", "--yes")
    run("diff", top, out)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        run_json("latest", top)["path"], output_loading_info=True
    )
    assert not any(report.values())
    assert_same(model.state_dict(), transformers.AutoModelForCausalLM.from_pretrained(out).state_dict())


def test_files_that_only_look_like_training_state_stay(copy_of):
    step = copy_of(LLAMA) / "checkpoint-3"
    names = ["optimizer_notes.pt", "scheduler_v2.pt", "eval-00001-of-00001.json", "global_step3/notes.txt", "eval/a.pt"]
    (step / "eval").mkdir()
    for name in names:
        torch.save(name, step / name)
    run("slim", step.parent, "--keep-resumable=0", "--dtype=fp32", "--yes")
    own = {"config.json", "generation_config.json", "model.safetensors", "trainer_state.json", ".unshard.json"}
    assert set(snapshot(step)) - {"training_args.bin"} == {*names, *own}
    assert all(torch.load(step / name) == name for name in names)
    assert_same(read_weights(step), expected(LLAMA))
    assert json.loads((step / "config.json").read_text())["dtype"] == "float32"


def test_what_others_depend_on_or_own_is_left_alone(steps, tmp_path):
    dcp.save(state_at(1), checkpoint_id=steps / "step-0")
    (steps / "step-0/model.safetensors").write_bytes(b"an export of the user's")
    (steps / "step-1").rename(tmp_path / "elsewhere")
    (steps / "step-1").symlink_to(tmp_path / "elsewhere")
    (steps / "step-3/state.pt").unlink()
    (steps / "step-3/state.pt").symlink_to(steps / "step-2/state.pt")
    before = snapshot(tmp_path)
    result = run_json("slim", steps, "--keep-resumable=3", "--yes")
    assert snapshot(tmp_path) == before
    reasons = {Path(step["path"]).name: step["reason"] for step in result["checkpoints"]}
    assert "model.safetensors" in reasons["step-0"] and "link" in reasons["step-1"]
    plan = run_json("slim", steps)
    assert any("`step-3` needs its state.pt" in warning for warning in plan["warnings"])


def test_what_was_learned_beside_the_model_stays(tmp_path, out):
    saved = state_at(1) | {"ema": state_at(9)["model"], "statistics": {"mean": torch.ones(3), "classes": ["a"]}}
    dcp.save(saved, checkpoint_id=tmp_path / "run/step-1")
    run("slim", tmp_path / "run", "--keep-resumable=0", "--yes")
    for key, flags in (("model", []), ("ema", ["--key=ema"])):
        run("convert", tmp_path / "run/step-1", out, "--force", *flags)
        assert_same(read_weights(out), saved[key])
    assert not list(tmp_path.rglob("*.distcp"))
    kept = [*(tmp_path / "run").rglob("*.safetensors"), *(tmp_path / "run").rglob("*.pt")]
    assert any("mean" in str(load_file(file) if file.suffix != ".pt" else torch.load(file)) for file in kept)


def test_verl_s_actor_and_critic_each_become_a_model(tmp_path, out):
    case = "pytorch/ranks-fsdp2"
    for role in ("actor", "critic"):
        shutil.copytree(source_of(case), tmp_path / "run/global_step_4" / role)
    run("slim", tmp_path / "run", "--keep-resumable=0", "--yes")
    assert not list(tmp_path.rglob("*rank*"))
    for role in ("actor", "critic"):
        run("convert", tmp_path / "run", out, "--key", role, "--force")
        assert_same(read_weights(out), expected(case))


def test_a_lone_file_keeps_all_but_its_optimizer(tmp_path):
    for step in (1, 2):
        state = state_at(step)
        saved = {"state_dict": state["model"], "optimizer_states": [state["optimizer"]], "global_step": step}
        saved |= {"pytorch-lightning_version": "2.5.0", "hyper_parameters": {"width": 64}}
        torch.save(saved, tmp_path / f"epoch=0-step={step}.ckpt")
    shutil.copy(tmp_path / "epoch=0-step=2.ckpt", tmp_path / "last.ckpt")
    assert run_json("slim", tmp_path)["bytes_freed"] == 0, "a copy is no second checkpoint"
    run("slim", tmp_path, "--keep-resumable=1", "--dtype=bf16", "--yes")
    found = torch.load(tmp_path / "epoch=0-step=1.ckpt")
    assert set(found) == set(saved) - {"optimizer_states"} and found["hyper_parameters"] == {"width": 64}
    assert_same({"weight": found["state_dict"]["weight"]}, {"weight": torch.ones(64, 64).bfloat16()})


def test_an_optimizer_s_own_file_goes(tmp_path):
    for step in (1, 2):
        torch.save(state_at(step)["model"], tmp_path / f"model_step{step}.pt")
        torch.save(state_at(step)["optimizer"], tmp_path / f"optim_step{step}.pt")
    before = snapshot(tmp_path)
    run("slim", tmp_path, "--keep-resumable=1", "--yes")
    assert snapshot(tmp_path) == {name: data for name, data in before.items() if name != "optim_step1.pt"}


def test_a_folder_without_checkpoints_is_an_error(tmp_path):
    assert "no checkpoint" in run("slim", tmp_path, "--yes", status=2).stderr


def test_a_delta_and_its_base_are_left_alone(steps, tmp_path):
    shutil.move(steps / "step-3", tmp_path / "third")
    run("convert", tmp_path / "third", steps / "step-3", "--to=unshard", "--delta-from", steps / "step-1")
    assert actions(run_json("slim", steps, "--yes")) == {1: "leave", 2: "slim", 3: "leave", 4: "keep", 5: "keep"}
    run("diff", steps / "step-3", tmp_path / "third")


TAGS = "deepspeed/zero2-bf16-two-tags-w2"


def check_is_left_alone(folder, reason, keep=0):
    before = snapshot(folder)
    result = run_json("slim", folder, f"--keep-resumable={keep}", "--yes")
    assert reason in " ".join(result["warnings"])
    assert snapshot(folder) == before


def test_the_base_of_a_delta_deep_in_the_run_is_left_alone(copy_of):
    top = copy_of(TAGS)
    run("convert", top / "global_step10", top / "deltas/a/10", "--to=unshard", "--delta-from", top / "global_step9")
    check_is_left_alone(top, "base of the delta", keep=1)


@pytest.mark.parametrize("change", ["a further head", "other values in fp16", "more rows"])
def test_a_model_file_that_is_no_copy_of_the_shards_is_left_alone(change, copy_of):
    top = copy_of(LLAMA)
    weights = load_file(top / "checkpoint-3/model.safetensors")
    head = weights["lm_head.weight"]
    weights |= {
        "a further head": {"v_head.weight": torch.ones(1, 8)},
        "other values in fp16": {"lm_head.weight": head.half() + 1},
        "more rows": {"lm_head.weight": torch.cat([head, head])},
    }[change]
    save_file(weights, top / "checkpoint-3/model.safetensors")
    check_is_left_alone(top, "no copy of the shards")


def test_a_folder_of_runs_is_left_alone(copy_of, tmp_path):
    copy_of(TAGS, "runs/first")
    copy_of("deepspeed/zero3-bf16-w4", "runs/second")
    check_is_left_alone(tmp_path / "runs", "a run of its own")


def test_a_step_with_another_checkpoint_inside_is_left_alone(copy_of):
    top = copy_of(LLAMA)
    shutil.copytree(source_of(TAGS) / "global_step9", top / "checkpoint-3/backup")
    check_is_left_alone(top, "another checkpoint, `backup`")


def test_a_step_whose_model_would_take_more_space_is_left_alone(tmp_path):
    for step in (1, 2):
        (tmp_path / f"step-{step}").mkdir()
    torch.save(state_at(1) | {"model": {"weight": torch.ones(100_000)}}, tmp_path / "step-1/state.pt")
    os.link(tmp_path / "step-1/state.pt", tmp_path / "step-2/state.pt")
    check_is_left_alone(tmp_path, "more space")


def test_what_describes_a_scripts_model_is_kept(steps):
    described = {"model_args": {"layers": 2}, "vocab": ["a", "b"]}
    torch.save(state_at(1) | described, steps / "step-1/state.pt")
    run("slim", steps, "--yes")
    assert torch.load(steps / "step-1/other_state.pt") == described


def test_saves_in_an_inner_folder_are_the_runs_for_every_command(steps, tmp_path):
    (project := tmp_path / "project").mkdir()
    steps.rename(project / "checkpoints")
    assert run_json("inspect", project)["step"] == 5


def test_rounding_a_finished_model_is_announced(copy_of):
    plan = run_json("slim", copy_of("pytorch/hf-trainer"), "--keep-resumable=0", "--dtype=bf16")
    assert "their old values are gone" in plan["checkpoints"][-1]["notes"][0]
