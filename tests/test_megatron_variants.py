"""Layouts that need a GPU or an old release to write, built from real files by the rules of the upstream source."""

import argparse
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, assert_same, read_weights, refusal, run
from test_megatron_write import Foreign, load

CASES = FIXTURES / "megatron"
GPT2, LLAMA = "megatron-legacy2023-gpt2-tp2pp2", "megatron-legacy-llama-pp2dp2"


@pytest.fixture
def edited(copy_of):
    """A case whose model files have been through `change`, and have `args` replaced."""

    def edit(case, change=lambda saved: None, **args):
        source = copy_of(f"megatron/{case}")
        for file in source.rglob("model_optim_rng.pt"):
            saved = load(file)
            known = {key: value for key, value in vars(saved["args"]).items() if not isinstance(value, Foreign)}
            saved = {key: saved[key] for key in ("checkpoint_version", "iteration", "model", "optimizer")}
            saved["args"] = argparse.Namespace(**known | args)
            change(saved)
            torch.save(saved, file)
        return source

    return edit


def renamed(state, spellings):
    def rename(name):
        for old, new in spellings.items():
            name = re.sub(old, new, name)
        return name

    return {rename(name): value for name, value in state.items()}


def assert_published(source, case, out):
    run("convert", source, out)
    assert_same(load_file(out / "model.safetensors"), load_file(CASES / case / "expected/hf/model.safetensors"))


def test_transformer_engine_in_megatron_core(edited, out):
    def change(saved):
        fused = {
            r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
            r"pre_mlp_layernorm\.": "mlp.linear_fc1.layer_norm_",
        }
        history = torch.arange(9, dtype=torch.uint8)
        saved["model"] = {key: history if value is None else value for key, value in saved["model"].items()}
        saved["model"] = renamed(saved["model"], fused)

    assert_published(edited(LLAMA, change), LLAMA, out)


def test_transformer_engine_in_2023(edited, out):
    def change(saved):
        model = saved["model"]["language_model"]
        spellings = {
            r"input_layernorm\.": "self_attention.layernorm_qkv.layer_norm_",
            r"query_key_value": "layernorm_qkv",
            r"attention\.dense": "attention.proj",
            r"post_attention_layernorm\.": "layernorm_mlp.layer_norm_",
            r"mlp\.dense_h_to_4h\.": "layernorm_mlp.fc1_",
            r"mlp\.dense_4h_to_h\.": "layernorm_mlp.fc2_",
        }
        model["encoder"] = renamed(model["encoder"], spellings)

    assert_published(edited(GPT2, change), GPT2, out)


@pytest.mark.parametrize("version", [0, 1.0])
def test_the_qkv_order_of_early_versions(version, tmp_path, out):
    heads, size, name = 4, 3, "language_model.transformer.layers.0.attention.query_key_value.weight"
    whole = torch.randn(heads, 3, size, 5)
    for rank, share in enumerate(whole.chunk(2)):
        old = share.transpose(0, 1) if version == 0 else share.transpose(1, 2)
        args = argparse.Namespace(model_parallel_size=2, num_attention_heads=heads)
        save_rank(tmp_path, f"{rank:02d}", {name: old.reshape(-1, 5)}, args=args, checkpoint_version=version)
    run("convert", tmp_path, out, "--to=safetensors")
    assert_same(read_weights(out), {name: whole.view(-1, 5)})


def save_rank(root, numbers, model, **rest):
    (root / f"mp_rank_{numbers}").mkdir()
    torch.save({"model": model} | rest, root / f"mp_rank_{numbers}" / "model_optim_rng.pt")


@pytest.mark.parametrize("kind", ["TEGroupedMLP", "GroupedMLP"])
def test_grouped_experts_over_tensor_and_expert_ranks(kind, tmp_path, out):
    first, second, mlp = torch.randn(4, 12, 5), torch.randn(4, 5, 6), "decoder.layers.0.mlp"
    wanted = {f"{mlp}.router.weight": torch.randn(4, 5), "decoder.final_layernorm.weight": torch.randn(5)}
    for tp, ep in (0, 0), (0, 1), (1, 0), (1, 1):
        ones = first.chunk(2)[ep].view(2, 2, 2, 3, 5)[:, :, tp].flatten(1, 2)
        twos = second.chunk(2)[ep].chunk(2, -1)[tp]
        if kind == "GroupedMLP":
            experts = {"weight1": ones.mT.reshape(5, -1), "weight2": twos.mT.reshape(-1, 5)}
        else:
            experts = {f"linear_fc{n}.weight{e}": own[e] for n, own in ((1, ones), (2, twos)) for e in range(2)}
        save_rank(tmp_path, f"{tp:02d}_{ep:03d}", wanted | {f"{mlp}.experts.{k}": v for k, v in experts.items()})
    for n, stack in (1, first), (2, second):
        wanted |= {f"{mlp}.experts.local_experts.{e}.linear_fc{n}.weight": stack[e] for e in range(4)}
    run("convert", tmp_path, out, "--to=safetensors")
    assert_same(read_weights(out), wanted)


@pytest.mark.parametrize("release", ["0.6", "0.7"])
def test_flat_buffers_without_gaps(release, tmp_path, out):
    masters = {"decoder.layers.0.mlp.linear_fc1.weight": torch.randn(7, 3), "output_layer.weight": torch.randn(5, 3)}
    buckets = [master.flatten() for master in reversed(masters.values())]
    key = (torch.bfloat16, torch.float32)
    if release == "0.6":
        padded = [torch.cat([bucket, torch.full([1], torch.nan)]) for bucket in buckets]
        state = {"per_bucket_numel_unpadded": [{key: [15, 21]}], 0: {key: {"param": padded}}}
    else:
        state = {"buckets_coalesced": True, 0: {key: {"param": torch.cat(buckets), "numel_unpadded": 36}}}
    stored = {name: master.bfloat16() for name, master in masters.items()}
    save_rank(tmp_path, "00", stored, optimizer={"optimizer": {"param_groups": [{"step": 1}]}})
    torch.save(state, tmp_path / "mp_rank_00" / "distrib_optim.pt")
    run("convert", tmp_path, out, "--to=safetensors")
    assert_same(read_weights(out), masters)


def test_a_flat_buffer_in_another_order_is_not_accepted(edited, out):
    def change(saved):
        names = list(saved["model"])
        a, b = (names.index(f"decoder.layers.0.{norm}_layernorm.weight") for norm in ("input", "pre_mlp"))
        names[a], names[b] = names[b], names[a]
        saved["model"] = {name: saved["model"][name] for name in names}

    assert "does not round" in refusal(edited(LLAMA, change), out)


def test_a_tensor_with_an_unknown_split_is_refused_unless_left_out(tmp_path, out):
    same = {"scale": torch.randn(3)}
    for rank in "00", "01":
        save_rank(tmp_path, rank, same | {"adapter.weight": torch.randn(2, 3)})
    assert "`adapter.weight` is split" in refusal(tmp_path, out, "--to=safetensors")
    run("convert", tmp_path, out, "--to=safetensors", "--exclude=adapter.*")
    assert_same(read_weights(out), same)


def test_a_tensor_without_a_mapping_is_named(edited, out):
    source = edited(LLAMA, lambda saved: saved["model"].update({"value_head.weight": torch.ones(1, 12)}))
    error = refusal(source, out, "--weights=stored")
    assert "`value_head.weight`" in error and "--to safetensors" in error


@pytest.mark.parametrize(
    "args",
    [{"apply_layernorm_1p": True}, {"rotary_interleaved": True}, {"rotary_percent": 0.5}, {"window_size": (4, 0)}],
    ids=str,
)
def test_arguments_without_a_counterpart_are_refused(args, edited, out):
    error = refusal(edited(LLAMA, **args), out)
    assert f"`{next(iter(args))}`" in error and "--to safetensors" in error


def test_rope_scaling_reaches_the_config(edited, out):
    run("convert", edited(LLAMA, use_rope_scaling=True, rope_scaling_factor=32), out)
    scaling = json.loads((out / "config.json").read_text())["rope_scaling"]
    assert (scaling["rope_type"], scaling["factor"]) == ("llama3", 32)


def test_copies_that_differ_between_ranks_fail_verify(edited):
    def change(saved):
        saved["optimizer"] = None
        saved["model"]["language_model"]["encoder"]["layers.0.input_layernorm.bias"][5] += saved["args"].rank

    assert "input_layernorm.bias" in run("verify", edited(GPT2, change), status=1).stdout
