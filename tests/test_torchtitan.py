"""The real torchtitan 0.4 writes what we read, and loads what we write. UNSHARD_ALL_FAMILIES=1 takes every family."""

import functools
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FIXTURES, ROOT, assert_same, read_weights, run, run_json, source_of
from titan import families
from titan.server import call

import unshard.torch

pytestmark = pytest.mark.slow
# For each family, the parallelism of the job that saves, and of the one that loads.
LAYOUTS = {
    "llama-tied": ({"dp": 2, "ema": True}, {"tp": 2}),
    "qwen3-moe": ({"dp": 2, "ep": 2}, {"pp": 2}),
    "deepseek-v3-mtp": ({"dp": 2}, {"dp": 2, "ep": 2}),
    "gpt-oss": ({"tp": 2, "ep": 2}, {"dp": 2}),
}
if os.environ.get("UNSHARD_ALL_FAMILIES"):
    LAYOUTS |= dict.fromkeys(("llama", "mistral", "qwen3"), ({"dp": 2, "tp": 2}, {"pp": 2}))
    LAYOUTS["deepseek-v3"] = ({"dp": 2, "tp": 2, "ep": 2}, {"pp": 2})
MOMENTS = ("exp_avg", "exp_avg_sq")


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """For a family: the model that a run began with, the step that it saved, and what it held then."""

    @functools.cache
    def train(family):
        folder = tmp_path_factory.mktemp(family)
        model = families.make(family, folder / "model")
        saved = call("save", model, folder, **LAYOUTS[family][0])
        return model, folder / "checkpoint" / "step-2", saved

    return train


def assert_close(logits, model):
    """A right conversion differs by about 1e-6, and one with two rows swapped by more than 0.01."""
    torch.testing.assert_close(logits, families.logits(model), rtol=0, atol=2e-4)


def moments_of(held):
    """transformers' names for them. The adapter also gives the copies in a predicting layer some."""
    moments = {f"{name}.{slot}": tensor for slot in MOMENTS for name, tensor in held[slot].items()}
    copies = (".embed_tokens.", ".shared_head.head.")
    return {name: t for name, t in moments.items() if ".layers." not in name or not any(c in name for c in copies)}


def published_moments(source, folder, model):
    run("convert", source, folder, "--optimizer", "--config", model)
    (file,) = folder.rglob("optimizer.safetensors")
    return {name: tensor for name, tensor in load_file(file).items() if name.endswith(MOMENTS)}


def assert_trains_on(resumed):
    state, after = resumed["state"], resumed["next"]
    assert after["train_state.step"] == state["train_state.step"] + 1
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert not torch.equal(after["norm.weight"], state["norm.weight"])


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_save_is_published_as_torchtitans_own_adapter_does(run_of, family, out):
    model, step, saved = run_of(family)
    summary = run_json("convert", step, out, "--config", model)
    assert summary["source"]["step"] == 2 and {"optimizer state", "dataloader"} <= set(summary["not_written"])
    assert_same(load_file(out / "model.safetensors"), saved["weights"])
    assert_close(saved["logits"], out)
    run("diff", step, out)


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_run_goes_through_transformers_names_and_resumes_at_another_layout(run_of, family, tmp_path):
    model, step, saved = run_of(family)
    run("convert", step, tmp_path / "live", "--to=dcp", "--config", model, "--model-key=model")
    assert_same(published_moments(tmp_path / "live", tmp_path / "published", model), moments_of(saved))
    summary = run_json("convert", tmp_path / "live", tmp_path / "back", "--to=torchtitan", "--config", model)
    assert any('`exclude_from_loading=["dataloader"]`' in note for note in summary["notes"])
    resumed = call("load", model, tmp_path / "back", resumes=True, **LAYOUTS[family][1])
    assert_same(resumed["state"], {key: value for key, value in saved["state"].items() if not key.startswith("ema.")})
    assert_close(resumed["logits"], tmp_path / "published")
    assert_trains_on(resumed)


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_published_model_loads_and_gives_transformers_logits(family, tmp_path, out):
    model = families.make(family, tmp_path / "model")
    summary = run_json("convert", model, out, "--to=torchtitan")
    assert not summary["warnings"] and any("model only" in note for note in summary["notes"])
    loaded = call("load", model, out, **LAYOUTS[family][1])
    assert_close(loaded["logits"], model)
    assert_same(loaded["weights"], load_file(model / "model.safetensors"))


def test_the_logits_show_a_table_without_the_rotary_permutation(tmp_path, out):
    model = families.make("llama", tmp_path / "model")
    table = (ROOT / "crates/unshard/tables/torchtitan/llama.toml").read_text().splitlines()
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/llama.toml").write_text("\n".join(line for line in table if "interleave" not in line))
    run("convert", model, out, "--to=torchtitan", "--tables", tmp_path / "tables")
    assert (call("load", model, out)["logits"] - families.logits(model)).abs().max() > 0.1


def test_its_own_save_is_rewritten_without_a_config_and_with_all_its_state(run_of, out):
    model, step, saved = run_of("llama-tied")
    summary = run_json("convert", step, out, "--to=torchtitan")
    assert (summary["not_written"], summary["warnings"]) == ([], [])
    assert_same(call("load", model, out, resumes=True, excluded=(), dp=2, ema=True)["state"], saved["state"])


def test_the_moving_average_is_published_with_its_tie(run_of, out):
    model, step, saved = run_of("llama-tied")
    assert any("--key" in w and "ema" in w for w in run_json("convert", step, out, "--config", model)["warnings"])
    summary = run_json("convert", step, out, "--config", model, "--key=ema", "--force")
    assert_same(load_file(out / "model.safetensors"), saved["ema"])
    assert summary["tied"] == {"lm_head.weight": "model.embed_tokens.weight"} and "model" in summary["not_written"]
    assert "ema.decay_0p5" in run("inspect", step, "--key=ema.decay_0p9", status=2).stderr


@pytest.mark.parametrize("is_config_given", [True, False])
def test_a_megatron_run_goes_on_in_torchtitan_with_its_moments(is_config_given, tmp_path, out):
    case = "megatron/mcore-dist-llama-tp2pp2"
    model = FIXTURES / case / "expected" / "hf"
    summary = run_json("convert", source_of(case), out, "--to=torchtitan", *["--config", model] * is_config_given)
    resumed = call("load", out, out, resumes=True, dp=2)
    assert_same(resumed["weights"], read_weights(model))
    assert_close(resumed["logits"], model)
    assert_same(moments_of(resumed), published_moments(source_of(case), tmp_path / "published", model))
    counters = ("train_state.step", "lr_scheduler.last_epoch", "optimizer.state.norm.weight.step")
    assert {resumed["state"][key].item() for key in counters} == {summary["source"]["step"]}
    assert_trains_on(resumed)


def test_a_save_serves_wherever_names_are_matched(run_of, tmp_path, out):
    model, step, saved = run_of("qwen3-moe")
    live = transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager").eval()
    unshard.torch.load_into(live, step)
    torch.testing.assert_close(live(families.tokens(96)[None]).logits[0], saved["logits"], rtol=0, atol=2e-4)

    (tmp_path / "part").mkdir()
    trained = {"model.norm.weight": torch.full([32], 2.0)}
    save_file(trained, tmp_path / "part/model.safetensors")
    run("convert", tmp_path / "part", out, "--base", step, "--config", model)
    assert_same(read_weights(out), saved["weights"] | trained)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_loader_that_goes_by_position_gets_transformers_order(run_of, is_listed, tmp_path, out):
    model, step, saved = run_of("llama-tied")
    live = transformers.AutoModelForCausalLM.from_pretrained(model)
    parameters = dict(live.named_parameters())
    (tmp_path / "trained").write_text("\n".join(parameters))
    run("convert", step, out, "--to=trainer", "--config", model, *["--trained", tmp_path / "trained"] * is_listed)
    # The Trainer's two groups.
    groups = [[p for name, p in parameters.items() if ("norm" in name) == is_norm] for is_norm in (False, True)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    optimizer.load_state_dict(torch.load(out / "optimizer.pt"))
    assert_same({name: optimizer.state[p]["exp_avg"] for name, p in parameters.items()}, saved["exp_avg"])
