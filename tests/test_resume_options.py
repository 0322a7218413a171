"""What the targets for resuming keep, list and refuse."""

import argparse
import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from resume.inert import load_inert
from safetensors.torch import load_file
from support import assert_same, edit_pickle, expected, refusal, run, run_json, snapshot, source_of
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

ZERO2, FUSED, MOE = (
    f"deepspeed/{name}" for name in ("zero2-bf16-frozen-w2", "zero2-fp16-fused-w3", "moe-zero2-bf16-ep2-w4")
)
TRAINER = "deepspeed/trainer-llama-zero3-w3"


def shard(folder, rank=0):
    (path,) = folder.glob(f"*/*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return load_inert(path)["optimizer_state_dict"]


def model_file(folder):
    return load_inert(min(folder.glob("*/*mp_rank_00_model_states.pt")))


def as_json(folder, config):
    (folder / "config").write_text(json.dumps(config))
    return folder / "config"


def training_file(path, optimizer=torch.optim.AdamW, **state):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = optimizer(model.named_parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **state}, path)
    return path


@pytest.mark.parametrize(
    "name",
    [
        "zero1-fp16-w2",
        "zero2-bf16-aligned-w3",
        "zero2-bf16-round-robin-w3",
        "zero2-bf16-padding-only-rank-w4",
        "zero2-fp16-fused-w3",
        "moe-zero2-bf16-ep2-w4",
    ],
)
def test_the_same_layout_gives_deepspeeds_own_shards(name, out):
    source = source_of(f"deepspeed/{name}")
    world = run_json("convert", source, out, "--to=zero")["source"]["world"]
    for rank in range(world):
        torch.testing.assert_close(*(tensors_in(shard(folder, rank)) for folder in (out, source)), rtol=0, atol=0)
        assert without_tensors(shard(out, rank)) == without_tensors(shard(source, rank))


def tensors_in(shard):
    return shard["single_partition_of_fp32_groups"], shard["base_optimizer_state"]["state"]


def without_tensors(shard):
    return {
        **shard,
        "single_partition_of_fp32_groups": None,
        "base_optimizer_state": shard["base_optimizer_state"]["param_groups"],
    }


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        ("pytorch/hf-single", "--to=zero --stage=2 --world=2", "new optimizer"),
        ("pytorch/dcp-fsdp2", "--to=zero", "pass --stage"),
        ("pytorch/torch-named-optimizer", "--to=zero --stage=1", "--world"),
        (ZERO2, "--to=zero --no-optimizer", "new optimizer"),
        (ZERO2, "--to=zero --stage=0", "1, 2 or 3"),
        (ZERO2, "--to=zero --world=0", "out of range"),
        (ZERO2, "--to=zero --ep=2", "no `deepspeed.moe` layer"),
        (ZERO2, "--stage=3", "applies only to --to zero, universal"),
        (ZERO2, "--to=dcp --model-key=state --optimizer-key=state", "two things"),
        (ZERO2, "--to=universal --rename=head=../head", "names that can be those of files"),
        (MOE, "--to=zero --world=3", "does not divide the 3 ranks"),
        (MOE, "--to=zero --world=3 --ep=3", "experts of a layer"),
    ],
)
def test_refusals(case, flags, words, out):
    assert words in refusal(source_of(case), out, *flags.split())


def test_a_numbered_optimizer_needs_a_list_where_no_table_gives_the_order(copy_of, out):
    (source,) = copy_of("pytorch/hf-trainer").iterdir()
    (source / "config.json").unlink()
    assert "only numbered" in refusal(source, out, "--to=zero", "--stage=2", "--world=2")
    assert "pass it to --trained" in refusal(source, out, "--to=dcp")


def test_state_that_flat_buffers_cannot_hold_is_refused(tmp_path, out):
    flags = ("--to=zero", "--stage=2", "--world=2")
    factored = training_file(tmp_path / "factored.pt", torch.optim.Adafactor)
    assert "ZeRO files cannot hold" in refusal(factored, out, *flags)
    uneven = training_file(tmp_path / "uneven.pt")
    edit_pickle(uneven, lambda saved: saved["optimizer"]["state"][2]["step"].add_(4))
    assert "one `step` for a whole group" in refusal(uneven, out, *flags)


def test_a_config_that_contradicts_a_flag_is_refused(tmp_path, out):
    config = as_json(tmp_path, {"zero_optimization": {"stage": 3}})
    assert "contradicts" in refusal(source_of(ZERO2), out, "--to=zero", "--stage=2", "--ds-config", config)


def test_the_config_decides_precision_scaler_and_the_kind_of_step(tmp_path, out):
    fp16 = {"enabled": True, "initial_scale_power": 9}
    config = {"zero_optimization": {"stage": 2}, "fp16": fp16, "optimizer": {"type": "AdamW"}, "gradient_clipping": 0.5}
    run("convert", source_of(ZERO2), out, "--to=zero", "--ds-config", as_json(tmp_path, config))
    state, module = shard(out), model_file(out)["module"]
    assert (state["loss_scaler"]["state"]["cur_scale"], state["dynamic_loss_scale"], state["clip_grad"]) == (
        512,
        True,
        0.5,
    )
    assert type(state["base_optimizer_state"]["state"][0]["step"]) is int
    assert state["base_optimizer_state"]["param_groups"][0]["bias_correction"]
    name = next(iter(model_file(out)["param_shapes"][0]))
    assert_same({name: module[name]}, {name: expected(ZERO2)[name].half()})


def test_dtype_never_touches_masters_and_a_lost_scale_is_listed(out):
    summary = run_json("convert", source_of(FUSED), out, "--to=zero", "--dtype=bf16")
    assert {tensor.dtype for tensor in model_file(out)["module"].values()} == {torch.bfloat16}
    assert any("loss_scaler" in item for item in summary["not_written"])
    run("convert", out, out.with_suffix(".pt"))
    assert_same(torch.load(out.with_suffix(".pt")), expected(FUSED))


@pytest.mark.parametrize("target", ["zero", "universal", "dcp"])
def test_a_foreign_object_is_listed_unless_it_is_allowed(target, copy_of, out):
    source = copy_of(ZERO2)
    (path,) = source.glob("*/mp_rank_00_model_states.pt")
    edit_pickle(path, lambda saved: saved.update(run={"args": argparse.Namespace(lr=1), "name": "kept"}))
    summary = run_json("convert", source, out, "--to", target)
    assert "run.args (it needs --allow-global argparse.Namespace)" in summary["not_written"]
    assert not any(b"argparse" in data for data in snapshot(out).values())
    run("convert", source, out, "--to", target, "--allow-global=argparse.Namespace", "--force")
    run("convert", out, back := out.with_name("back"), "--to=zero", "--world=1", "--allow-global=argparse.Namespace")
    assert model_file(back)["run"] == {"args": {"class": "argparse.Namespace", "state": {"lr": 1}}, "name": "kept"}


def test_a_trainer_folder_comes_out_whole(copy_of, out):
    (source,) = copy_of(TRAINER).iterdir()
    (source / "notes.txt").write_text("mine")
    summary = run_json("convert", source, out, "--to=zero", "--world=2")
    for name in ("trainer_state.json", "config.json", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    for name in ("scheduler.pt", "training_args.bin", "rng_state_0.pth", "rng_state_1.pth"):
        assert repr(load_inert(out / name)) == repr(load_inert(source / name))
    assert summary["not_written"] == ["the state of rank 2 (rng_state.pth)", "notes.txt"]
    assert (out / "latest").read_text() == "global_step3"


@pytest.mark.parametrize(
    ("world", "advice"),
    [(1, "1 x 6 or 2 x 3 or 3 x 2 or 6 x 1"), (2, "1 x 3 or 3 x 1"), (4, "cannot be split over 4 ranks")],
)
def test_the_trainer_is_told_how_to_keep_its_global_batch(world, advice, out):
    warning = run("convert", source_of(TRAINER), out, "--to=zero", f"--world={world}").stderr
    assert "skips or repeats data" in warning and "it was 6" in warning and advice in warning
    assert (out / "rng_state.pth").exists() == (world == 1)
    assert model_file(out)["global_steps"] == 3


def test_the_same_world_size_needs_no_warning(out):
    assert run_json("convert", source_of(TRAINER), out, "--to=zero", "--stage=2")["warnings"] == []


def test_stage_2_keeps_each_ranks_state_under_one_key(copy_of, out):
    source = copy_of("deepspeed/zero3-bf16-frozen-w3")
    for rank, path in enumerate(sorted(source.glob("*/*_model_states.pt"))):
        edit_pickle(path, lambda saved, rank=rank: saved.update(position=rank, epoch=5))
    summary = run_json("convert", source, out, "--to=zero", "--stage=2", "--world=2")
    assert summary["not_written"] == ["the state of rank 2 (position)"]
    assert model_file(out)["unshard_rank_state"] == {"0": {"position": 0}, "1": {"position": 1}}
    run("convert", out, back := out.with_name("back"), "--to=zero", "--stage=3")
    assert [load_inert(path)["position"] for path in sorted(back.glob("*/*_model_states.pt"))] == [0, 1]


def test_buffers_can_be_named_where_the_source_does_not(tmp_path, out):
    source = training_file(tmp_path / "run.pt")
    edit_pickle(source, lambda saved: saved["model"].update(table=torch.ones(3), loss_weight=torch.ones(2)))
    flags = ("--to=zero", "--stage=3", "--world=2")
    notes = run_json("convert", source, out, *flags)["notes"]
    assert any("as buffers, table; as frozen parameters, loss_weight" in note for note in notes)
    run("convert", source, out, *flags, "--buffers=loss_weight", "--force")
    assert (model_file(out)["buffer_names"], list(model_file(out)["frozen_param_shapes"])) == (
        ["loss_weight"],
        ["table"],
    )


def test_a_tag_of_the_users_own_is_kept(copy_of, out):
    source = copy_of(ZERO2)
    (source / "global_step3").rename(source / "best")
    (source / "latest").write_text("best")
    run("convert", source, out, "--to=zero", "--world=3")
    assert (out / "latest").read_text() == "best" and "ds_tag" not in model_file(out)


@pytest.mark.parametrize("stage", [2, 3])
def test_ds_to_universal_writes_the_scripts_files(stage, out):
    (theirs,) = source_of(f"deepspeed/universal-from-zero{stage}-w{5 - stage}").glob("global_step*")
    run("convert", theirs, native := out.with_name("native"), "--to=zero")
    run("ds-to-universal", "--input_folder", native / "global_step3", "--output_folder", out, "--num_merge_workers=1")
    assert (out.parent / "latest_universal").read_text() == out.name
    assert snapshot(out).keys() - {".unshard.json"} == snapshot(theirs).keys()
    for path in theirs.glob("zero/*/exp_avg.pt"):
        ours, wanted = torch.load(out / path.relative_to(theirs)), torch.load(path)
        assert torch.equal(*(value["param"] if stage == 2 else value for value in (ours, wanted)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_keeps_the_sources_keys_and_plain_state(tmp_path, out):
    assert "`app.model`" in " ".join(
        run_json("convert", source_of("pytorch/dcp-stateful-app"), out, "--to=dcp")["notes"]
    )
    schedule = {"milestones": {30: 1}, "empty": {}, "last_epoch": 4}
    source = training_file(tmp_path / "run.pt", scheduler=schedule)
    run(
        "convert",
        source,
        out,
        "--to=dcp",
        "--force",
        "--model-key=app.net",
        "--optimizer-key=app.opt",
        "--world=3",
        "--max-shard-size=1kB",
    )
    dcp_to_torch_save(out, tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert_same(whole["app"]["net"], torch.load(source)["model"])
    assert whole["scheduler"] == schedule
    assert whole["app"]["opt"]["param_groups"][0]["params"] == list(whole["app"]["net"])


def test_dcp_also_holds_what_torch_2_2_asks_for(out):
    """Its loader wants `param_groups` as one item, and looks it up without asking whether it is listed."""
    run("convert", source_of(FUSED), out, "--to=dcp")
    metadata = pickle.loads((out / ".metadata").read_bytes())
    assert isinstance(metadata.state_dict_metadata["optimizer.param_groups"], dcp.BytesStorageMetadata)
    assert dcp.metadata.MetadataIndex("optimizer.param_groups") in metadata.storage_data
    assert metadata.state_dict_metadata["optimizer.state.embed.weight.step"].size == ()
    assert "optimizer.param_groups.1.amsgrad" in metadata.planner_data


def test_torch_takes_the_optimizer_of_a_torch_file(out):
    """FusedAdam's groups and integer steps, into torch's AdamW, which then steps on from them."""
    run("convert", source_of(FUSED), file := out.with_suffix(".pt"), "--optimizer")
    saved = torch.load(file, weights_only=True)
    params = {name: torch.nn.Parameter(tensor) for name, tensor in saved["model"].items()}
    groups = [{"params": [params[name] for name in group["params"]]} for group in saved["optimizer"]["param_groups"]]
    optimizer = torch.optim.AdamW(groups)
    optimizer.load_state_dict(saved["optimizer"])
    moments = {
        f"{name}.{slot}": optimizer.state[p][slot] for name, p in params.items() for slot in ("exp_avg", "exp_avg_sq")
    }
    assert_same(moments, expected(FUSED, "optimizer"))
    sum(param.sum() for param in params.values()).backward()
    optimizer.step()
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.003]


def as_list(folder, text):
    (folder / "names").write_text(text.replace(" ", "\n"))
    return "--trained", folder / "names"


def equal_layers(path, *groups, unused=()):
    """Saves three layers of one shape, with an optimizer of numbered groups. Returns each parameter's first moment."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    optimizer = torch.optim.AdamW([{"params": [model[layer].weight for layer in group]} for group in groups])
    model(torch.ones(2)).sum().backward()
    for layer in unused:
        model[layer].weight.grad = None
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters() if p in optimizer.state}


def first_moments(source, file):
    run("convert", source, file, "--optimizer")
    return {name: slots["exp_avg"] for name, slots in torch.load(file)["optimizer"]["state"].items()}


@pytest.mark.parametrize(
    ("groups", "unused", "names"),
    [
        ([[2, 0]], [], "module.2.weight module.0.weight"),
        ([[1], [], [2, 0]], [], "1.weight  2.weight 0.weight"),
        ([[0, 1, 2]], [0], "1.weight 2.weight"),
    ],
)
def test_a_list_names_the_optimizers_numbers(groups, unused, names, tmp_path, out):
    moments = equal_layers(tmp_path / "run.pt", *groups, unused=unused)
    run("convert", tmp_path / "run.pt", out, "--to=zero", "--stage=2", "--world=3", *as_list(tmp_path, names))
    assert_same(first_moments(out, tmp_path / "back.pt"), moments)
    assert [name for group in model_file(out)["param_shapes"] for name in group] == names.replace("module.", "").split()


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("0.weight 1.weight 2.weight", "blocks of 1, 2 names"),
        ("0.weight  1.weight", "expected 3 names, found 2"),
        ("0.weight  1.weight 1.weight", "listed twice"),
        ("0.weight  1.weight 3.weight", "no such weight"),
        ("", "found 0"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(names, words, tmp_path, out):
    equal_layers(tmp_path / "run.pt", [1], [0, 2])
    assert words in refusal(tmp_path / "run.pt", out, "--to=dcp", *as_list(tmp_path, names))


def llama_names(source):
    """The names of a Llama's parameters, in the model's order."""
    parts = ["embed", "layers", "q_", "k_", "v_", "o_", "gate", "up_", "down", "input", "post", "norm", "lm_head"]

    def position(name):
        last = next(index for index in range(len(parts))[::-1] if f".{parts[index]}" in f".{name}")
        return (1, int(name.split(".")[2]), last) if "layers" in name else (last,)

    return sorted(load_file(source / "model.safetensors"), key=position)


def test_a_list_in_another_order_is_refused_where_shapes_show_it(tmp_path, out):
    source = source_of("pytorch/hf-trainer")
    names = sorted(llama_names(source))
    assert "cannot be the optimizer's parameter" in refusal(
        source, out, "--to=dcp", *as_list(tmp_path, " ".join(names))
    )


def test_a_plain_trainer_run_keeps_its_loss_scale_and_its_unused_parameters(copy_of, tmp_path, out):
    (source,) = copy_of("pytorch/hf-trainer").iterdir()
    names = llama_names(source)
    torch.save({"scale": 128.0, "growth_factor": 2.0}, source / "scaler.pt")
    edit_pickle(source / "optimizer.pt", lambda saved: saved["state"].pop(0))
    run("convert", source, named := tmp_path / "named", "--to=trainer", *as_list(tmp_path, " ".join(names)))

    config = {"zero_optimization": {"stage": 3}, "fp16": {"enabled": "auto"}}
    run("convert", named, out, "--to=zero", "--ds-config", as_json(tmp_path, config))
    assert (shard(out)["loss_scaler"]["state"]["cur_scale"], shard(out)["dynamic_loss_scale"]) == (128, True)
    assert next(iter(model_file(out)["param_shapes"][0])) == names[0]

    run("convert", named, out, "--to=trainer", "--layout=fsdp-full", "--force")
    unused = torch.load(out / "optimizer.bin")["state"][names[0]]
    assert (unused["step"], unused["exp_avg"].any(), unused["exp_avg_sq"].any()) == (0, False, False)


def test_fsdps_own_weights_count_over_the_published_ones(tmp_path, out):
    run("convert", source_of(TRAINER), source := tmp_path / "full", "--to=trainer", "--layout=fsdp-full")
    shutil.copy(source_of("pytorch/hf-trainer") / "model.safetensors", source)
    run("convert", source, out, "--to=trainer")
    assert_same(load_file(out / "model.safetensors"), expected(TRAINER))


def test_an_order_that_is_not_the_models_is_a_warning_and_can_be_set(tmp_path, out):
    source, flags = training_file(tmp_path / "run.pt"), ("--to=zero", "--stage=2", "--world=1")
    names = torch.load(source)["optimizer"]["param_groups"][0]["param_names"]
    edit_pickle(
        source, lambda saved: [saved["optimizer"]["param_groups"][0][k].reverse() for k in ("params", "param_names")]
    )
    assert "has `1.bias` before `1.weight`" in run("convert", source, out, *flags).stderr
    assert list(model_file(out)["param_shapes"][0]) == names[::-1]
    assert not run_json("convert", source, out, *flags, "--force", *as_list(tmp_path, " ".join(names)))["warnings"]
    assert list(model_file(out)["param_shapes"][0]) == names


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor parallelism"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 2}}, "MiCS"),
    ],
)
def test_a_config_for_files_that_we_do_not_write_is_refused(setting, words, tmp_path, out):
    config = as_json(tmp_path, {"zero_optimization": {"stage": 2}, **setting})
    assert words in refusal(source_of(ZERO2), out, "--to=zero", "--ds-config", config)


def test_lightning_keeps_its_precision_under_a_config_without_one(tmp_path, out):
    config = as_json(tmp_path, {"zero_optimization": {"stage": 2}})
    run("convert", source_of("deepspeed/lightning-zero2-w2"), half := tmp_path / "half", "--to=zero", "--dtype=fp16")
    run("convert", half, out, "--to=zero", "--ds-config", config)
    assert shard(out)["dynamic_loss_scale"] is True


def test_a_job_without_deepspeeds_scheduler_gets_torchs(copy_of, tmp_path, out):
    (source,) = copy_of("deepspeed/trainer-llama-zero2-w2").iterdir()
    (source / "scheduler.pt").unlink()
    (path,) = source.glob("*/mp_rank_00_model_states.pt")
    edit_pickle(path, lambda saved: saved.update(lr_scheduler={"last_batch_iteration": 2}))
    run("convert", source, out, "--to=zero", "--ds-config", as_json(tmp_path, {"zero_optimization": {"stage": 2}}))
    assert model_file(out)["lr_scheduler"]["last_epoch"] == 3


def test_the_trainer_gets_two_groups_from_a_scripts_one(tmp_path, out):
    run("convert", training_file(tmp_path / "run.pt", step=1), out, "--to=trainer")
    groups = torch.load(out / "optimizer.pt")["param_groups"]
    assert [group["param_names"] for group in groups] == [["0.weight", "1.weight"], ["0.bias", "1.bias"]]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flattens", [False, True])
def test_dcp_comes_back_from_our_format_with_the_keys_that_its_job_asks_for(flattens, tmp_path, out):
    def state():
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.AdamW(model.parameters() if flattens else model.named_parameters())
        model(torch.rand(3)).sum().backward()
        optimizer.step()
        parts = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flattens))
        return {"app": dict(zip(("net", "opt"), parts))}

    dcp.save(saved := state(), checkpoint_id=tmp_path / "saved")
    run("convert", tmp_path / "saved", tmp_path / "safe", "--to=unshard")
    run("convert", tmp_path / "safe", out, "--to=dcp")
    dcp.load(loaded := state(), checkpoint_id=out)
    assert repr(loaded) == repr(saved)


def test_our_format_lists_what_else_is_in_a_trainer_folder(copy_of, out):
    (source,) = copy_of(TRAINER).iterdir()
    (source / "notes.txt").write_text("mine")
    assert run_json("convert", source, out, "--to=unshard")["not_written"] == ["notes.txt"]


def test_arguments_of_a_foreign_class_still_give_the_global_batch(copy_of, out):
    (source,) = copy_of("pytorch/hf-trainer").iterdir()
    micro = json.loads((source / "trainer_state.json").read_text())["train_batch_size"]
    torch.save(argparse.Namespace(gradient_accumulation_steps=6), source / "training_args.bin")
    assert f"it was {6 * micro}, so" in run("convert", source, out, "--to=trainer", "--world=3").stderr
    (source / "training_args.bin").unlink()
    warning = run("convert", source, out, "--to=trainer", "--world=3", "--force").stderr
    assert f"it was {micro} if the run did not accumulate" in warning


def test_a_run_under_deepspeeds_scheduler_gets_the_rate_that_torchs_ask_for(copy_of, tmp_path, out):
    source = copy_of(ZERO2)
    (path,) = source.glob("*/mp_rank_00_model_states.pt")
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": [0.5, 0.25]}}
    edit_pickle(path, lambda saved: saved["ds_config"].update(scheduler=scheduler))
    run("convert", source, out, "--to=dcp")
    run("convert", out, file := tmp_path / "back.pt", "--optimizer")
    assert [group["initial_lr"] for group in torch.load(file)["optimizer"]["param_groups"]] == [0.5, 0.25]


def test_the_trainer_goes_on_from_the_optimizers_step_where_there_is_no_other(tmp_path, out):
    run("convert", training_file(tmp_path / "run.pt"), out, "--to=trainer")
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == 1
