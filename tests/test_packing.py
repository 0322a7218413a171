"""`--pack` and `--delta-from`: fewer bytes, and the same values bit for bit."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from series import first_step, saved, size_of, trained
from support import assert_same, flip_bit, read_weights, refusal, run, run_json, snapshot, source_of

import unshard
from unshard.torch import apply_delta

ZERO = "deepspeed/trainer-llama-zero2-w2"


def archive(source, out, *flags):
    run("convert", source, out, "--to", "unshard", *flags)
    return out


def values_in(source, **options):
    return {name: tensor.torch() for name, tensor in unshard.open(source, **options).weights.items()}


@pytest.fixture
def steps(tmp_path):
    """The weights of two steps, in `old.safetensors` and `new.safetensors`, and `delta` between them."""
    old = first_step()
    new = trained(old, 1e-6)
    archive(
        saved(new, tmp_path / "new.safetensors"),
        tmp_path / "delta",
        "--delta-from",
        saved(old, tmp_path / "old.safetensors"),
    )
    return old, new


def test_packed_weights_are_smaller_and_the_same_for_any_memory(tmp_path, out):
    weights = first_step()
    source = saved(weights, tmp_path / "source.safetensors")
    summary = run_json("convert", source, tmp_path / "packed", "--to", "unshard", "--pack")
    assert summary["bytes"] == size_of(tmp_path / "packed") < 0.7 * source.stat().st_size
    run("convert", tmp_path / "packed", out, "--to", "safetensors")
    assert_same(read_weights(out), weights)
    for flags in (["--memory", "64KiB"], ["--threads", "7"]):
        assert snapshot(archive(source, tmp_path / flags[1], "--pack", *flags)) == snapshot(tmp_path / "packed")
    checkpoint = unshard.open(tmp_path / "packed")
    assert torch.equal(checkpoint.weights["embed.weight"][120:270, 5:9].torch(), weights["embed.weight"][120:270, 5:9])
    (space,) = run_json("inspect", tmp_path / "packed")["space"]
    assert space["bytes"] == sum(tensor.nbytes for tensor in weights.values()) > 1.4 * space["stored_bytes"]
    assert run_json("verify", tmp_path / "packed")["unchecked"] == []


@pytest.mark.parametrize("case", [ZERO, "pytorch/torch-training", "pytorch/dcp-fsdp2-uneven"])
def test_a_packed_training_state_is_the_plain_one(case, tmp_path):
    plain, packed = (
        archive(source_of(case), tmp_path / "plain"),
        archive(source_of(case), tmp_path / "packed", "--pack"),
    )
    assert snapshot(archive(packed, tmp_path / "unpacked")) == snapshot(archive(plain, tmp_path / "copied"))
    assert json.loads(next(plain.glob("unshard-*.json")).read_text())["version"] == 1


def test_only_a_copy_that_is_its_rounded_master_is_left_out(copy_of, tmp_path):
    def stored_copies(save):
        return [key for key in load_file(next(save.glob("*.safetensors"))) if key.startswith("weights/")]

    source = copy_of(ZERO)
    assert stored_copies(archive(source, tmp_path / "sound")) == []
    (file,) = source.rglob("*model_states.pt")
    state = torch.load(file, weights_only=False)
    name, weight = max(state["module"].items(), key=lambda item: item[1].numel())
    # Between the places that are sampled when the checkpoint is opened.
    weight.view(-1).view(torch.int16)[weight.numel() // 4] += 1
    torch.save(state, file)
    assert stored_copies(archive(source, tmp_path / "changed")) == [f"weights/{name}"]
    assert_same(values_in(tmp_path / "changed", weights="stored"), values_in(source, weights="stored"))


@pytest.mark.parametrize(("rate", "share"), [(0, 0.01), (1e-6, 0.03), (3e-4, 0.4), (1, 0.72)])
def test_a_delta_is_exact_and_as_small_as_the_change(rate, share, tmp_path):
    old = first_step()
    new = trained(old, rate)
    base = saved(old, tmp_path / "old.safetensors")
    delta = archive(saved(new, tmp_path / "new.safetensors"), tmp_path / "delta", "--delta-from", base)
    assert size_of(delta) < share * base.stat().st_size
    assert_same(values_in(delta), new)
    assert run_json("verify", delta)["ok"]


def test_a_delta_takes_any_format_for_its_base_and_keeps_the_optimizer(tmp_path):
    run("convert", source_of(ZERO), tmp_path / "published", "--dtype", "bf16")
    delta = archive(source_of(ZERO), tmp_path / "delta", "--delta-from", tmp_path / "published", "--pack")
    assert snapshot(archive(delta, tmp_path / "whole")) == snapshot(
        archive(archive(source_of(ZERO), tmp_path / "plain"), tmp_path / "copy")
    )
    space = {part["part"]: part for part in run_json("inspect", delta)["space"]}
    assert space["weights"]["stored_bytes"] < space["weights"]["bytes"] / 50


def test_a_delta_moves_with_its_base_and_asks_for_one_that_has_moved(steps, tmp_path, out):
    (tmp_path / "far").mkdir()
    for name in ("delta", "old.safetensors"):
        shutil.move(tmp_path / name, tmp_path / "far")
    (tmp_path / "link").symlink_to("far/delta")
    assert_same(values_in(tmp_path / "link"), steps[1])

    delta, moved = (
        tmp_path / "far" / "delta",
        shutil.move(tmp_path / "far" / "old.safetensors", tmp_path / "moved.safetensors"),
    )
    assert "no longer at" in refusal(delta, out)
    assert "--delta-from" in run("verify", delta, status=2).stderr
    assert "put its base back" in refusal(delta, out, "--to=unshard")
    assert run_json("inspect", delta)["delta"] == {
        "base": str(tmp_path / "far" / "old.safetensors"),
        "depth": None,
        "tensors": 4,
    }
    assert run_json("verify", delta, "--delta-from", moved)["ok"]
    run("diff", delta, tmp_path / "new.safetensors", "--delta-from", moved)
    assert_same(values_in(delta, delta_from=moved), steps[1])


def test_a_base_with_one_other_bit_is_refused_and_is_no_damage(steps, tmp_path, out):
    assert "not the base" in refusal(tmp_path / "delta", out, "--delta-from", tmp_path / "new.safetensors")
    with pytest.raises(unshard.Error, match="not the base"):
        unshard.open(tmp_path / "delta", delta_from=tmp_path / "new.safetensors")
    old, _ = steps
    old["embed.weight"].view(torch.int16)[200, 7] ^= 1
    saved(old, tmp_path / "old.safetensors")
    assert "not the base" in refusal(tmp_path / "delta", out)
    assert "not the base" in run("verify", tmp_path / "delta", status=2).stderr


def test_a_chain_is_at_most_32_deep(tmp_path, out):
    weights = first_step(rows=8)
    last = saved(weights, tmp_path / "first.safetensors")
    for depth in range(1, 33):
        weights = trained(weights, 1e-5)
        last = archive(saved(weights, tmp_path / "step.safetensors"), tmp_path / str(depth), "--delta-from", last)
    assert run_json("inspect", last)["delta"]["depth"] == 32
    assert "at most 32" in refusal(tmp_path / "step.safetensors", out, "--to", "unshard", "--delta-from", last)
    moved = shutil.move(tmp_path / "first.safetensors", tmp_path / "moved.safetensors")
    assert_same(values_in(last, delta_from=moved), weights)


def test_a_run_folder_stands_for_the_save_that_is_its_newest_now(tmp_path):
    (tmp_path / "run").mkdir()
    old = first_step(rows=8)
    archive(saved(old, tmp_path / "old.safetensors"), tmp_path / "run" / "step-1")
    new = trained(old, 1e-4)
    delta = archive(
        saved(new, tmp_path / "new.safetensors"), tmp_path / "run" / "step-2", "--delta-from", tmp_path / "run"
    )
    assert run_json("inspect", delta)["delta"]["base"] == str(tmp_path / "run" / "step-1")
    assert_same(values_in(tmp_path / "run"), new)


def test_no_base_is_replaced_by_its_delta(steps, tmp_path):
    base = archive(tmp_path / "old.safetensors", tmp_path / "base")
    second = archive(tmp_path / "new.safetensors", tmp_path / "second", "--delta-from", base)
    before = snapshot(base)
    for source, flags in [
        ("new.safetensors", ["--delta-from", base]),
        ("new.safetensors", ["--delta-from", second]),
        ("second", []),
    ]:
        run("convert", tmp_path / source, base, "--to", "unshard", "--force", *flags, status=2)
    assert snapshot(base) == before


def test_requests_that_make_no_sense_are_refused(steps, tmp_path, out):
    source = tmp_path / "new.safetensors"
    assert "only to --to unshard" in refusal(source, out, "--pack")
    assert "one process" in refusal(source, out, "--to", "unshard", "--pack", "--resume")
    assert "none of the weights" in refusal(source, out, "--to", "unshard", "--delta-from", source_of(ZERO))
    grown = saved(steps[1] | {"new.weight": torch.ones(3)}, tmp_path / "grown.safetensors")
    summary = run_json("convert", grown, out, "--to", "unshard", "--delta-from", tmp_path / "old.safetensors")
    assert "`new.weight`" in summary["warnings"][0]
    assert_same(values_in(out), load_file(grown))


@pytest.mark.parametrize("is_delta", [False, True])
def test_a_flipped_bit_anywhere_is_found(is_delta, tmp_path):
    old = {name: tensor[:4, :20] if tensor.ndim > 1 else tensor for name, tensor in first_step(rows=8).items()}
    old = {name: tensor.contiguous() for name, tensor in old.items()}
    flags = ["--delta-from", saved(old, tmp_path / "old.safetensors")] if is_delta else ["--pack"]
    save = archive(saved(trained(old, 1e-4), tmp_path / "new.safetensors"), tmp_path / "save", *flags)
    for file in save.glob("unshard-*"):
        for offset in range(0, file.stat().st_size, 3 if file.suffix == ".pack" else 23):
            flip_bit(file, offset, 1 << offset % 8)
            try:
                assert not unshard.verify(save, quiet=True)["ok"], (file.name, offset)
            except unshard.Error as error:
                assert "newer than this unshard" in str(error), (file.name, offset)
            flip_bit(file, offset, 1 << offset % 8)
    assert unshard.verify(save)["ok"]
    pack = next(save.glob("*.pack"))
    pack.write_bytes(pack.read_bytes()[:-1])
    assert "cut short" in run("verify", save, status=1).stdout


def test_packs_and_deltas_in_every_cloud(store, tmp_path, out):
    torch.manual_seed(0)
    old = {"large": torch.randn(3_000_000)}
    new = {"large": old["large"].clone()}
    new["large"][::1000] += 1
    convert = ["convert", "--to", "unshard"]
    run(*convert, saved(old, tmp_path / "old.safetensors"), f"{store.root}/packs/old", "--pack", env=store.env)
    source, base = saved(new, tmp_path / "new.safetensors"), f"{store.root}/packs/old"
    assert run_json(*convert, source, f"{store.root}/packs/new", "--delta-from", base, env=store.env)["bytes"] < 50_000
    run("convert", f"{store.root}/packs/new", out, "--to", "safetensors", env=store.env)
    assert_same(read_weights(out), new)
    summary = run_json(*convert, source, tmp_path / "local", "--delta-from", base, env=store.env)
    assert "another store" in summary["warnings"][0]
    assert "in another store" in run("verify", tmp_path / "local", status=2, env=store.env).stderr
    run("diff", tmp_path / "local", source, "--delta-from", base, env=store.env)


def test_a_base_may_have_the_other_spelling(tmp_path, out):
    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path / "old")
    old = copy.deepcopy(model)
    model.load_state_dict(trained(model.state_dict(), 1e-6))
    source = saved(model.state_dict(), tmp_path / "new.safetensors")
    assert run_json("convert", source, out, "--to", "unshard", "--delta-from", tmp_path / "old")["warnings"] == []
    assert_same(values_in(out), model.state_dict())
    apply_delta(old, out)
    assert_same(old.state_dict(), model.state_dict())


def test_a_delta_without_its_base_is_not_resumable(copy_of, tmp_path):
    saves, delta = copy_of("deepspeed/zero2-bf16-two-tags-w2"), tmp_path / "deltas" / "10"
    run("convert", saves / "global_step10", delta, "--to=unshard", "--delta-from", saves / "global_step9")
    assert run_json("verify", delta, "--quick")["resumable"]
    shutil.rmtree(saves / "global_step9")
    checked = run_json("verify", delta, "--quick")
    assert not checked["resumable"] and "no longer at" in checked["warnings"][0]
    run("latest", delta.parent, "--resumable", status=1)
