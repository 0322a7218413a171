"""`average`, judged by the same sum in fp64."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from arithmetic import WIDE, config_of, load, places_apart, saved, tiny_model
from peft import LoraConfig, get_peft_model
from support import assert_same, read_weights, run, run_json, source_of

import unshard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def mean(states, ratios, dtype):
    sums = {name: sum(state[name].double() * ratio for state, ratio in zip(states, ratios)) for name in states[0]}
    return {name: (total / sum(ratios)).to(dtype) for name, total in sums.items()}


def is_close(found, wanted):
    assert sorted(found) == sorted(wanted)
    return all(places_apart(found[name], wanted[name]).max() <= 1 for name in wanted)


def refused(*args):
    error = run("average", *args, status=2).stderr
    assert "\nhint: " in error, error
    return error


@pytest.fixture
def steps(tmp_path):
    """The folder of a run with three checkpoints, and their weights."""
    models = [tiny_model(seed=seed) for seed in range(3)]
    for step, model in zip([9, 10, 100], models):
        saved(model, tmp_path / "run" / f"step-{step}")
        (tmp_path / "run" / f"step-{step}" / "tokenizer.json").write_text(f"[{step}]")
    return tmp_path / "run", [model.state_dict() for model in models]


@pytest.mark.parametrize(
    ("args", "ratios"),
    [
        ([], [1, 1, 1]),
        (["--ratios", "7,2,1"], [0.7, 0.2, 0.1]),
        (["--ratios", "-1,0,3"], [-1, 0, 3]),
        (["--ema=0.9"], [0.81, 0.09, 0.1]),
    ],
)
def test_the_mean_is_that_of_fp64(args, ratios, steps, out):
    folder, states = steps
    summary = run_json("average", folder, out, "--last=3", *args)
    assert is_close(load(out).state_dict(), mean(states, ratios, torch.bfloat16))
    assert not is_close(read_weights(out), mean(states, [1, 2, 1], torch.bfloat16))
    assert [one["ratio"] for one in summary["averaged"]] == pytest.approx([ratio / sum(ratios) for ratio in ratios])
    assert (out / "tokenizer.json").read_text() == "[100]"
    run("average", folder, out, "--last=3", *args, "--dtype=fp32", "--force")
    wanted = mean(states, ratios, torch.float32)
    torch.testing.assert_close(read_weights(out), wanted, rtol=2e-7, atol=1e-16)


def test_formats_dtypes_and_ties_may_differ(tmp_path, out):
    dtypes = [torch.float16, torch.float32, torch.bfloat16]
    models = [tiny_model(dtype=dtype, seed=seed, tie_word_embeddings=True) for seed, dtype in enumerate(dtypes)]
    torch.save(models[0].state_dict(), tmp_path / "first.pt")
    dcp.save(models[1].state_dict(), checkpoint_id=tmp_path / "second")
    unshard.average(
        [tmp_path / "first.pt", tmp_path / "second", saved(models[2], tmp_path / "third")], out, ratios=[1, 2, 3]
    )
    assert is_close(load(out).state_dict(), mean([model.state_dict() for model in models], [1, 2, 3], torch.float32))


def test_live_and_published_names_are_one_model(tmp_path, out):
    models = [tiny_model("mixtral", seed=seed, num_local_experts=2) for seed in range(2)]
    torch.save(models[0].state_dict(), tmp_path / "live.pt")
    wanted = mean([model.state_dict() for model in models], [1, 1], torch.bfloat16)
    sources = [tmp_path / "live.pt", saved(models[1], tmp_path / "published")]
    for order in (sources, sources[::-1]):
        run("average", *order, out, "--force", "--config", sources[1])
        assert_same(load(out).state_dict(), wanted)


def test_masters_are_averaged(tmp_path, out):
    source = source_of("deepspeed/zero2-bf16-two-tags-w2")
    states = []
    for tag in ("global_step9", "global_step10"):
        run("convert", source / tag, tmp_path / tag)
        states.append(read_weights(tmp_path / tag))
    floats = [{name: value for name, value in state.items() if value.dtype == torch.float32} for state in states]
    for args, dtype in [([], torch.float32), (["--dtype=model"], torch.bfloat16)]:
        run("average", source, out, "--last=2", "--force", *args)
        assert_same({name: read_weights(out)[name] for name in floats[0]}, mean(floats, [1, 1], dtype))


def test_odd_tensors(tmp_path):
    mask = torch.tensor([0, -torch.inf])
    for seed in range(2):
        state = {"count": torch.tensor(seed), "mask": mask, "one": torch.tensor(1.0 + seed), "none": torch.ones(0, 3)}
        torch.save(state | {"turned": torch.arange(6.0).view(2, 3).T * seed}, tmp_path / f"{seed}.pt")
    run("average", tmp_path / "0.pt", tmp_path / "1.pt", tmp_path / "mean.pt")
    wanted = {"count": torch.tensor(1), "mask": mask, "one": torch.tensor(1.5), "none": torch.ones(0, 3)}
    assert_same(torch.load(tmp_path / "mean.pt"), wanted | {"turned": torch.arange(6.0).view(2, 3).T / 2})


def test_adapters_are_averaged_only_as_merged_models(tmp_path, out):
    base = saved(tiny_model(), tmp_path / "base")
    merged = []
    for seed in range(2):
        model = tiny_model().float()
        torch.manual_seed(seed)
        adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        saved(adapted, tmp_path / f"adapter{seed}")
        merged.append(adapted.merge_and_unload().state_dict())
    assert "--merge" in refused(tmp_path / "adapter0", tmp_path / "adapter1", out)
    run("average", tmp_path / "adapter0", tmp_path / "adapter1", out, "--merge", "--base", base)
    assert is_close(load(out).state_dict(), mean(merged, [1, 1], torch.bfloat16))


def test_quantised_checkpoints_are_averaged_by_their_values(tmp_path, out):
    for seed in range(2):
        run(
            "convert",
            saved(tiny_model(seed=seed, **WIDE), tmp_path / "plain"),
            tmp_path / f"{seed}",
            "--quantize=fp8-block",
        )
    run("average", tmp_path / "0", tmp_path / "1", out)
    states = [load(tmp_path / name, torch.float32).state_dict() for name in "01"]
    assert_same(read_weights(out), mean(states, [1, 1], torch.bfloat16))
    assert "quantization_config" not in config_of(out)


def test_an_unfinished_save_is_passed_over(steps, out):
    folder, states = steps
    torn = shutil.copytree(folder / "step-100", folder / "step-50")
    (torn / "model.safetensors").write_bytes((torn / "model.safetensors").read_bytes()[:-9])
    summary = run_json("average", folder, out, "--last=2")
    assert is_close(read_weights(out), mean(states[1:], [1, 1], torch.bfloat16))
    assert "step-50" in summary["warnings"][0]


def test_what_cannot_be_averaged_is_refused(steps, tmp_path, out):
    folder, _ = steps
    two = [folder / "step-9", folder / "step-10"]
    assert "at least 2" in refused(two[0], out)
    assert "too few" in refused(folder, out, "--last=4")
    assert "one run folder" in refused(*two, out, "--last=2")
    assert "sum is not zero" in refused(*two, out, "--ratios=1,-1")
    assert "sum is not zero" in refused(*two, out, "--ratios=1,nan")
    assert "one number for each" in refused(*two, out, "--ratios=1,2,3")
    assert "both say" in refused(*two, out, "--ratios=1,2", "--ema=0.5")
    assert "0 to 1" in refused(*two, out, "--ema=2")
    assert "only --to hf" in refused(*two, out, "--to=zero")
    assert "model.layers.1" in refused(two[0], saved(tiny_model(num_hidden_layers=1), tmp_path / "other"), out)
    assert "[32, 40]" in refused(saved(tiny_model(intermediate_size=40), tmp_path / "other"), two[0], out)
    # No source may be replaced, though only the last is converted.
    refused(*two, two[0], "--force")
    assert not out.exists()


@pytest.mark.parametrize(("newest", "has_optimizer"), [("step_10.pt", False), ("last.pt", True)])
def test_a_forgotten_destination_does_not_replace_the_newest_checkpoint(newest, has_optimizer, tmp_path):
    model = torch.nn.Linear(2, 2)
    state = {"model": model.state_dict()}
    if has_optimizer:
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        state["optimizer"] = optimizer.state_dict()
    files = [tmp_path / name for name in ("step_8.pt", "step_9.pt", newest)]
    for file in files:
        torch.save(state, file)
    before = files[-1].read_bytes()
    assert "the last argument is the destination" in refused(*files, "--force")
    assert files[-1].read_bytes() == before
    for _ in range(2):
        run("average", *files, tmp_path / "mean.pt", "--force")
