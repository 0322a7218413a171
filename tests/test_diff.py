"""`diff`, against torch's own arithmetic."""

import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, flip_bit, member_range, run, run_json, source_of


@pytest.fixture
def compare(tmp_path):
    def tensors(a, b, *args, status):
        torch.save(a, tmp_path / "a.pt")
        save_file(b, tmp_path / "b.safetensors")
        result = run_json("diff", tmp_path / "a.pt", tmp_path / "b.safetensors", *args, status=status)
        assert result["same"] == (status == 0)
        return {tensor["name"]: tensor for tensor in result["tensors"]}

    return tensors


@pytest.mark.parametrize(
    "case",
    [
        "deepspeed/zero3-bf16-tied-buffers-w3",
        "deepspeed/moe-zero2-bf16-ep2-w4",
        "megatron/mcore-dist-gpt2-reshardable",
        "pytorch/dcp-fsdp-tp",
        "pytorch/hf-tied",
        "pytorch/torch-dtypes",
        "pytorch/torch-views",
    ],
)
def test_a_checkpoint_is_identical_to_the_live_model_that_it_was_saved_from(case):
    result = run_json("diff", source_of(case), FIXTURES / case / "expected" / "weights.safetensors")
    assert {tensor["change"] for tensor in result["tensors"]} == {"identical"}


@pytest.mark.parametrize("case", ["megatron/mcore-dist-llama-tp2pp2", "deepspeed/trainer-llama-lora-zero3-w2"])
def test_names_are_mapped_as_for_publishing(case, out):
    run("convert", source_of(case), out)
    assert "--to hf" in run("diff", out, source_of(case)).stdout
    run("diff", source_of(case), out)


def test_optimizer_state_is_compared_where_both_have_it(out):
    source = source_of("deepspeed/zero2-bf16-frozen-w2")
    run("convert", source, out.with_suffix(".pt"), "--optimizer")
    assert any(
        one["name"].endswith(".exp_avg_sq") for one in run_json("diff", source, out.with_suffix(".pt"))["tensors"]
    )

    saved = torch.load(out.with_suffix(".pt"))
    next(iter(saved["optimizer"]["state"].values()))["exp_avg"].add_(1)
    torch.save(saved, out.with_suffix(".pt"))
    tensors = run_json("diff", source, out.with_suffix(".pt"), status=1)["tensors"]
    assert [one["name"].rsplit(".")[-1] for one in tensors if one["change"] != "identical"] == ["exp_avg"]
    run("diff", source, out.with_suffix(".pt"), "--no-optimizer")

    run("convert", source, out)
    assert "optimizer state was not compared" in run("diff", source, out).stdout
    run("diff", source, out, "--optimizer", status=2)


def test_two_steps_of_a_run_differ():
    folder = source_of("deepspeed/zero2-bf16-two-tags-w2")
    first, second = sorted(path for path in folder.iterdir() if path.is_dir())
    text = run("diff", first, second, status=1).stdout
    assert "DIFFERENT" in text and "values changed" in text


def test_a_tag_is_for_the_side_that_has_tags(out):
    folder = source_of("deepspeed/zero2-bf16-two-tags-w2")
    older = min(
        path.name for path in folder.iterdir() if path.is_dir() and path.name != (folder / "latest").read_text()
    )
    run("convert", folder, out, "--tag", older)
    run("diff", out, folder, "--tag", older)
    run("diff", out, folder, status=1)
    run("diff", out, folder, "--tag", "absent", status=2)


def test_every_kind_of_difference_is_named(compare):
    one = torch.ones(3, 4)
    a = {"same": one, "values": one * 2, "shape": one * 3, "dtype": one * 4, "a": one * 5, "zero": one * 0}
    b = {"same": one, "values": one * 3, "shape": one.t().clone().contiguous(), "dtype": (one * 4).half(), "b": one * 5}
    found = compare(a, b | {"zero": one * -0.0}, status=1)
    assert {name: tensor["change"] for name, tensor in found.items()} == {
        **{name: name for name in ("values", "shape", "dtype")},
        **{"same": "identical", "a": "only_a", "b": "only_b", "zero": "close"},
    }
    assert (found["dtype"]["dtypes"], found["dtype"]["max_abs"]) == (["fp32", "fp16"], 0)
    assert found["shape"]["shapes"] == [[3, 4], [4, 3]]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int16]
)
def test_distances_are_torchs(compare, dtype):
    torch.manual_seed(0)
    a = torch.randn(1001, 333) * 10
    b = a.clone()
    b[500:] += torch.randn(501, 333)
    a, b = a.t().contiguous().t().to(dtype), b.to(dtype)
    found, apart = compare({"w": a}, {"w": b}, status=1)["w"], a.double() - b.double()
    assert (found["max_abs"], found["changed"]) == (apart.abs().max().item(), apart.count_nonzero().item())
    assert found["relative"] == pytest.approx((apart.norm() / a.double().norm()).item(), rel=1e-9)


@pytest.mark.parametrize(("atol", "rtol"), [(0.5, 0), (0.49, 0), (0, 0.2), (0, 0.19), (0.25, 0.1), (0.24, 0.1)])
def test_tolerances_are_those_of_allclose(compare, atol, rtol):
    a, b = torch.full((100,), 2.0), torch.full((100,), 2.5)
    is_close = torch.allclose(a.double(), b.double(), atol=atol, rtol=rtol)
    compare({"w": a}, {"w": b.bfloat16()}, "--atol", atol, "--rtol", rtol, status=0 if is_close else 1)


def test_no_tolerance_hides_a_nan_and_no_rounding_a_large_integer(compare):
    a = {"nan": torch.tensor([1, float("nan")] * 20), "new": torch.ones(40), "big": torch.tensor([2**62])}
    b = {"nan": a["nan"], "new": a["nan"].clone(), "big": a["big"] + 11}
    found = compare(a, b, "--atol", 10, status=1)
    assert [tensor["change"] for tensor in found.values()] == ["identical", "values", "values"]
    assert (found["new"]["not_finite"], found["big"]["max_abs"]) == (20, 11)


def test_damage_and_bad_bounds_are_errors_not_differences(copy_of):
    source, (file,) = source_of("pytorch/torch-state-dict"), copy_of("pytorch/torch-state-dict").iterdir()
    run("diff", source, file, "--atol", "-1", status=2)
    flip_bit(file, member_range(file, "data/0").start)
    assert "checksum" in run("diff", source, file, status=2).stderr


def test_masters_against_a_rounded_model_point_to_the_stored_weights(out):
    source = source_of("deepspeed/trainer-llama-zero2-w2")
    run("convert", source, out, "--dtype=model")
    assert "--weights stored" in run("diff", source, out, status=1).stdout
    run("diff", source, out, "--weights=stored")
