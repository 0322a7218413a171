"""`--to megatron-dist` from every kind of source, and its output as a source. Megatron judges it in another file."""

import argparse
import json
import pickletools
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from arithmetic import WIDE, config_of, edit_json, put_mxfp4_experts, saved, tiny_model
from megatron_core.client import flags_of
from megatron_core.families import make
from safetensors.torch import load_file, save_file
from support import FIXTURES, assert_same, cases_of, read_weights, refusal, run, run_json, source_of
from transformers import AutoModelForCausalLM

from unshard.torch import load_into

TO = "--to=megatron-dist"
MOE = "megatron/mcore-dist-moe-ep2"
RUNS = [
    case.name
    for case in cases_of("megatron")
    if case.name.startswith(("mcore", "megatron", "msamp-seed-rank0-dp2")) and "corrupt" not in case.name
]


def keys_of(run_folder):
    (folder,) = [path for path in run_folder.iterdir() if path.is_dir()]
    return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata


def common_of(run_folder):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(next(run_folder.glob("*/common.pt")), weights_only=True)


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def published(source, folder, *flags):
    """The masters and the moments under the model's names."""
    run("convert", source, folder, "--optimizer", *flags)
    return read_weights(folder) | load_file(folder / "optimizer/optimizer.safetensors")


@pytest.fixture
def dense(tmp_path):
    return make("qwen3", tmp_path / "model")


@pytest.mark.parametrize("case", RUNS)
def test_every_layout_keeps_its_masters_and_moments(case, tmp_path, out):
    source = source_of(f"megatron/{case}")
    summary = run_json("convert", source, out, TO)
    assert summary["target"] == "megatron-dist" and summary["optimizer"]
    assert common_of(out)["content_metadata"]["distrib_optim_sharding_type"] == "fully_reshardable"
    assert run_json("verify", out)["ok"]
    assert run_json("inspect", out)["step"] == 3
    config = FIXTURES / "megatron" / case / "expected" / "hf"
    if config.exists():
        flags = ("--config", config)
        assert_same(published(out, tmp_path / "new", *flags), published(source, tmp_path / "old", *flags))
    else:
        # transformers has no such model, and the old names differ from the new.
        assert values_of(out, tmp_path / "new") == values_of(source, tmp_path / "old")


def values_of(source, folder):
    run("convert", source, folder, "--to=safetensors", "--optimizer")
    tensors = [tensor for file in folder.glob("*.safetensors") for tensor in load_file(file).values()]
    return sorted(tensor.float().flatten().tolist() for tensor in tensors)


def test_expert_parallelism_decides_the_chain(tmp_path):
    for flags, links in [((), [0, 1]), (("--ep=1",), ["optimizer", "param_state_sharding_type"])]:
        run("convert", source_of(MOE), tmp_path / "run", TO, "--force", *flags)
        assert list(common_of(tmp_path / "run")["optimizer"]) == links


def test_a_model_without_an_optimizer_is_a_release(dense, out):
    summary = run_json("convert", dense, out, TO)
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert any("model only" in note for note in summary["notes"])
    assert {"--swiglu", "--qk-layernorm", "--disable-bias-linear"} <= set(flags_of(summary))
    assert config_of(out) == config_of(dense)
    assert "optimizer state" in run_json("convert", source_of(MOE), out, TO, "--no-optimizer", "--force")["not_written"]
    assert not any(key.startswith("optimizer") for key in keys_of(out))


def test_the_index_names_only_what_the_strict_unpickler_of_later_releases_takes(dense, out):
    run("convert", dense, out, TO)
    operations = pickletools.genops((out / "release/.metadata").read_bytes())
    modules = {argument.split()[0] for operation, argument, _ in operations if operation.name == "GLOBAL"}
    assert {module.split(".")[0] for module in modules} == {"torch"}


def test_a_rank_reads_no_other_layer_or_expert(tmp_path, out):
    model = make("qwen3-moe", tmp_path / "model")
    run("convert", model, out, TO)
    experts = keys_of(out)["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    assert list(experts.size) == [2, 4, 40, 32]
    assert [list(chunk.sizes) for chunk in experts.chunks] == [[1, 1, 40, 32]] * 8
    run("convert", model, out, TO, "--number-layers", "--force")
    assert list(keys_of(out)["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].size) == [4, 40, 32]


def test_the_output_is_a_source_like_any_other(tmp_path, out):
    model = make("deepseek-v3", tmp_path / "model")
    summary = run_json("convert", model, out, TO)
    assert [name.split()[0] for name in summary["not_written"] if name.startswith("model.")] == [
        "model.layers.2.embed_tokens.weight",
        "model.layers.2.shared_head.head.weight",
    ]
    assert run_json("diff", model, out)["same"] and run_json("verify", out)["ok"]
    right = AutoModelForCausalLM.from_pretrained(model)
    fresh = AutoModelForCausalLM.from_config(right.config)
    load_into(fresh, out, strict=False)
    assert_same(fresh.state_dict(), right.state_dict())
    for target in ("megatron-dist", "unshard", "safetensors", "dcp"):
        run("convert", out, tmp_path / target, f"--to={target}")
        run("convert", tmp_path / target, tmp_path / "back", "--config", model, "--force")
        assert_same(read_weights(tmp_path / "back"), read_weights(model))


@pytest.mark.parametrize(
    "flags", [("--to=trainer",), ("--to=verl", "--world=2"), ("--to=dcp",), ("--to=zero", "--world=2", "--stage=2")]
)
def test_a_run_goes_on_under_the_models_names(flags, tmp_path, out):
    wanted = published(source_of(MOE), tmp_path / "hf", "--names=live")
    # The formats that can hold either names change them for a config.
    config = ("--config", tmp_path / "hf") if flags[0] != "--to=verl" else ()
    assert run_json("convert", source_of(MOE), out, *flags, *config)["names"] == "live"
    assert_same(published(out, tmp_path / "back", "--names=live", *config), wanted)
    if flags == ("--to=trainer",):
        groups = torch.load(out / "optimizer.pt")["param_groups"]
        assert [group["wd_mult"] for group in groups] == [1, 0]


def test_a_cast_spares_the_routers_bias(tmp_path, out):
    run("convert", make("glm4-moe", tmp_path / "model"), out, TO, "--dtype=bf16")
    dtypes = {key: getattr(item, "properties", None) for key, item in keys_of(out).items()}
    assert dtypes["decoder.layers.1.mlp.router.expert_bias"].dtype == torch.float32
    assert dtypes["decoder.layers.1.self_attention.linear_qkv.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("flags", [(), ("--dtype=bf16",)])
def test_an_fp8_release_goes_straight_in(flags, tmp_path, out):
    model = saved(tiny_model("qwen3_moe", **WIDE, num_experts=2, moe_intermediate_size=128), tmp_path / "model")
    run("convert", model, tmp_path / "fp8", "--quantize=fp8-block")
    run("convert", tmp_path / "fp8", out, TO, *flags)
    assert "quantization_config" not in config_of(out)
    dtype = flags or ("--dtype=fp32",)
    run("convert", tmp_path / "fp8", tmp_path / "plain", *dtype)
    run("convert", out, tmp_path / "back", *dtype)
    assert_same(read_weights(tmp_path / "back"), read_weights(tmp_path / "plain"))


def test_an_mxfp4_release_goes_straight_in(tmp_path, out):
    model = make("gpt-oss", tmp_path / "model", intermediate_size=64)
    wanted = {name: tensor.clone() for name, tensor in read_weights(model).items()}
    edit_weights(model, lambda tensors: wanted.update(put_mxfp4_experts(tensors)))
    edit_json(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    run("convert", model, out, TO)
    run("convert", out, tmp_path / "back")
    assert_same(read_weights(tmp_path / "back"), wanted)


def test_gpt2_as_it_was_first_published(tmp_path, out):
    model = make("gpt2", tmp_path / "model")
    wanted = {name: tensor.clone() for name, tensor in read_weights(model).items()}
    bare = {name.removeprefix("transformer."): tensor for name, tensor in wanted.items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, model / "model.safetensors", {"format": "pt"})
    summary = run_json("convert", model, out, TO)
    assert not summary["warnings"] and any("attn.bias" in name for name in summary["not_written"])
    run("convert", out, tmp_path / "back")
    assert_same(load_file(tmp_path / "back/model.safetensors"), wanted)


def test_a_grown_vocabulary_survives_the_way_back(dense, tmp_path, out):
    edit_json(dense / "config.json", vocab_size=80)
    run("convert", dense, out, TO)
    run("convert", out, tmp_path / "back")
    assert_same(read_weights(tmp_path / "back"), read_weights(dense))


@pytest.mark.parametrize(
    "change, words",
    [
        ({"num_hidden_layers": 3}, "layer 2 has no"),
        ({"num_hidden_layers": 1}, "too few layers"),
        ({"intermediate_size": 40}, "another shape"),
        ({"num_key_value_heads": 1}, "sizes are not the config's"),
        ({"model_type": "gemma", "architectures": None}, "no table"),
        ({"attention_bias": True}, "both or neither"),
    ],
)
def test_what_megatron_would_not_load_is_refused(change, words, dense, out):
    edit_json(dense / "config.json", **change)
    assert words in refusal(dense, out, TO)


def test_missing_and_spare_tensors(dense, out):
    edit_weights(dense, lambda tensors: tensors.update({"value_head.weight": tensors.pop("lm_head.weight")}))
    assert "would ask for lm_head.weight" in refusal(dense, out, TO)
    summary = run_json("convert", dense, out, TO, "--allow-misfit")
    assert "value_head.weight" in summary["not_written"] and len(summary["warnings"]) == 2


def test_what_cannot_be_meant_is_refused(dense, out):
    assert "no experts" in refusal(dense, out, TO, "--ep=2")
    assert "--ep 3" in refusal(source_of(MOE), out, TO, "--ep=3")
    assert "only to --to megatron-dist" in refusal(dense, out, "--number-layers")
    (dense / "config.json").unlink()
    assert "--config" in refusal(dense, out, TO)


def test_a_setting_without_a_flag_is_a_warning(dense, out):
    edit_json(dense / "config.json", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    (warning,) = run_json("convert", dense, out, TO)["warnings"]
    assert "rope_type = dynamic" in warning


def test_another_optimizer_than_adam_is_refused(dense, tmp_path, out):
    model = AutoModelForCausalLM.from_pretrained(dense)
    optimizer = torch.optim.SGD(model.named_parameters(), lr=0.1, momentum=0.9)
    model(torch.arange(4)[None]).logits.sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "sgd.pt")
    assert "resumes Adam" in refusal(tmp_path / "sgd.pt", out, TO, "--config", dense)
    run("convert", tmp_path / "sgd.pt", out, TO, "--config", dense, "--no-optimizer")


def test_an_fsdp_dtensor_folder_goes_to_hugging_face(tmp_path, out):
    """Built by the rules of Megatron's `preprocess_fsdp_dtensor_state_dict`, with grouped experts."""
    run("convert", source_of(MOE), tmp_path / "plain", "--to=safetensors")
    model = {}
    for name, tensor in read_weights(tmp_path / "plain").items():
        name = "module." + re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        if re.search(r"linear_fc1\.weight\d*$", name):
            model[f"{name}_w"], model[f"{name}_v"] = tensor.chunk(2)
        else:
            model[name] = tensor
    assert any(name.endswith("linear_fc1.weight3_v") for name in model)
    run("convert", source_of(MOE), tmp_path / "with-args", TO)
    args = common_of(tmp_path / "with-args")["args"]
    state = {"model": model, "args": args, "checkpoint_version": 3.0, "iteration": 3}
    dcp.save(state, checkpoint_id=tmp_path / "run/iter_0000003", no_dist=True)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("3")

    run("convert", source_of(MOE), tmp_path / "wanted")
    run("convert", tmp_path / "run", out)
    assert_same(read_weights(out), read_weights(tmp_path / "wanted"))
    assert json.loads((out / "config.json").read_text()) == config_of(tmp_path / "wanted")
    run("convert", tmp_path / "run", tmp_path / "dist", TO)
    assert run_json("diff", tmp_path / "dist", out)["same"]
