"""Layouts that need a GPU or an old release to write, built from real files by the rules of the upstream source."""

import argparse
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, assert_same, read_weights, refusal, run, run_json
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


def test_the_first_published_models_have_neither_arguments_nor_a_version(tmp_path, out):
    wanted = load_file(CASES / GPT2 / "expected/hf/model.safetensors")
    modules = {
        "ln_1": "input_layernorm",
        "attn.c_attn": "attention.query_key_value",
        "attn.c_proj": "attention.dense",
        "ln_2": "post_attention_layernorm",
        "mlp.c_fc": "mlp.dense_h_to_4h",
        "mlp.c_proj": "mlp.dense_4h_to_h",
        "ln_f": "final_layernorm",
        r"transformer\.h": "transformer.layers",
        "transformer.wte": "embedding.word_embeddings",
        "transformer.wpe": "embedding.position_embeddings",
    }
    # GPT-2's own rows are all queries, all keys, all values, as that version's are.
    layers = {name: tensor.t() if ".h." in name else tensor for name, tensor in wanted.items()}
    save_rank(tmp_path, "00", {"language_model": renamed(layers, modules)})
    run("convert", tmp_path, out, "--config", CASES / GPT2 / "expected/hf")
    assert_same(load_file(out / "model.safetensors"), wanted)


@pytest.mark.parametrize(
    "name",
    [
        "language_model.output_layer.linear.weight",
        "decoder.layers.0.mixer.norm.weight",
        "decoder.layers.0.self_attention.core_attention.softmax_offset",
        "decoder.layers.0.self_attention.linear_kv_down_proj.weight",
    ],
)
def test_tensors_that_are_split_by_rows(name, tmp_path, out):
    whole = torch.randn(6, 3)
    for rank, share in enumerate(whole.chunk(2)):
        save_rank(tmp_path, f"{rank:02d}", {name: share})
    run("convert", tmp_path, out, "--to=safetensors")
    assert_same(read_weights(out), {name: whole})


def test_experts_in_one_tensor_are_not_taken_for_copies(tmp_path, out):
    for rank in "00_000", "00_001":
        model = {"decoder.layers.0.mlp.experts.linear_fc2.weight": torch.randn(2, 3, 4)}
        save_rank(tmp_path, rank, model | {"decoder.final_layernorm.weight": torch.ones(3)})
    assert "one tensor for several experts" in refusal(tmp_path, out, "--to=safetensors")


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


def save_with_buffers(root, stored, state, groups=({"step": 1},), **args):
    optimizer = {"optimizer": {"param_groups": list(groups)}}
    save_rank(root, "00", stored, optimizer=optimizer, args=argparse.Namespace(**args), checkpoint_version=3.0)
    torch.save(state, root / "mp_rank_00" / "distrib_optim.pt")


@pytest.mark.parametrize("release", ["0.4", "0.6", "0.7"])
def test_flat_buffers_without_gaps(release, tmp_path, out):
    masters = {"decoder.layers.0.mlp.linear_fc1.weight": torch.randn(7, 3), "output_layer.weight": torch.randn(5, 3)}
    buckets = [master.flatten() for master in reversed(masters.values())]
    key = (torch.bfloat16, torch.float32)
    padded = [torch.cat([bucket, torch.full([1], torch.nan)]) for bucket in buckets]
    if release == "0.4":
        state = {"per_bucket_numel": [{torch.float32: [16, 22]}], 0: {torch.float32: {"param": padded}}}
    elif release == "0.6":
        state = {"per_bucket_numel_unpadded": [{key: [15, 21]}], 0: {key: {"param": padded}}}
    else:
        state = {"buckets_coalesced": True, 0: {key: {"param": torch.cat(buckets), "numel_unpadded": 36}}}
    save_with_buffers(tmp_path, {name: master.bfloat16() for name, master in masters.items()}, state)
    run("convert", tmp_path, tmp_path / "resized", "--to=megatron", "--world=5")
    for source in tmp_path, tmp_path / "resized":
        run("convert", source, out, "--to=safetensors", "--force")
        assert_same(read_weights(out), masters)
    if release == "0.4":
        resized = load(tmp_path / "resized/mp_rank_00/distrib_optim.pt")
        assert resized["per_bucket_numel"] == [{torch.float32: [15, 25]}]
        assert [len(bucket) for bucket in resized[0][torch.float32]["param"]] == [15, 25]


def coalesced(*buffers):
    flat = [{(dtype, torch.float32): {"param": torch.cat(masters[::-1]).flatten()}} for dtype, masters in buffers]
    return {"buckets_coalesced": True, **dict(enumerate(flat))}


def test_fp8_parameters_between_layers_in_bf16(tmp_path, out):
    masters = {f"decoder.layers.{layer}.mlp.linear_fc2.weight": torch.randn(8, 8) for layer in range(3)}
    first, inner, last = masters.values()
    stored = dict(zip(masters, [first.bfloat16(), inner.to(torch.float8_e4m3fn).bfloat16(), last.bfloat16()]))
    state = coalesced((torch.bfloat16, [first, last]), (torch.uint8, [inner]))
    ends = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 1, "num_layers_at_end_in_bf16": 1}
    save_with_buffers(tmp_path, stored, state, fp8_param_gather=True, num_layers=3, **ends)
    run("convert", tmp_path, out, "--to=safetensors")
    assert_same(read_weights(out), masters)


def test_a_decoupled_learning_rate_has_its_own_group(tmp_path):
    masters = {"decoder.layers.0.mlp.linear_fc2.weight": torch.randn(8, 8), "output_layer.weight": torch.randn(8, 8)}
    groups = [{"is_decoupled_lr": False, "default_config": is_default} for is_default in (True, False)]
    save_with_buffers(tmp_path, masters, coalesced((torch.float32, list(masters.values()))), groups)
    assert [group["params"] for group in run_json("inspect", tmp_path)["optimizer"]["groups"]] == [[n] for n in masters]


def test_remainders_of_masters_are_not_damage(tmp_path, out):
    master = torch.randn(8, 8)
    state = coalesced((torch.bfloat16, [master.view(torch.int16)[:, ::2].float()]))
    save_with_buffers(tmp_path, {"output_layer.weight": master.bfloat16()}, state, use_precision_aware_optimizer=True)
    error = refusal(tmp_path, out, "--to=safetensors")
    assert "precision-aware" in error and "--weights stored" in error
    run("verify", tmp_path)


def test_a_later_expert_rank_of_a_dense_stage_saves_no_buffer(tmp_path, out):
    master = torch.randn(8, 8)
    empty = {"buckets_coalesced": True}
    chain = [{"optimizer": {"param_groups": [{"is_expert_parallel": flag}]}} for flag in (False, True)]
    args = argparse.Namespace(pipeline_model_parallel_size=1, expert_model_parallel_size=2)
    for rank, dense in ("00_000", coalesced((torch.bfloat16, [master]))), ("00_001", None):
        save_rank(tmp_path, rank, {"output_layer.weight": master.bfloat16()}, optimizer=chain, args=args)
        torch.save([dense, empty], tmp_path / f"mp_rank_{rank}" / "distrib_optim.pt")
    run("convert", tmp_path, out, "--to=safetensors")
    assert_same(read_weights(out), {"output_layer.weight": master})


def test_optimizer_state_is_never_taken_in_part(tmp_path, out):
    save_with_buffers(tmp_path, {"output_layer.weight": torch.ones(2, 2)}, {"unknown": 1})
    assert "no flat buffer" in refusal(tmp_path, out, "--to=safetensors")
    torch.save([], tmp_path / "mp_rank_00" / "layer_wise_optimizer_0.pt")
    assert "layer-wise" in refusal(tmp_path, out, "--to=safetensors")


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
    [{"apply_layernorm_1p": True}, {"rotary_interleaved": True}, {"rotary_percent": 0.5}, {"softmax_scale": 0.5}],
    ids=str,
)
def test_arguments_without_a_counterpart_are_refused(args, edited, out):
    error = refusal(edited(LLAMA, **args), out)
    assert f"`{next(iter(args))}`" in error and "--to safetensors" in error


def test_a_sliding_window_makes_a_mistral_model(edited, out):
    source = edited(LLAMA, window_size=(4, 0))
    run("convert", source, out)
    config = json.loads((out / "config.json").read_text())
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 5)
    assert "sliding window" in run("convert", source, out, "--config", CASES / LLAMA / "expected/hf", "--force").stderr


@pytest.mark.parametrize(
    ("extra", "args", "reason"),
    [
        ("layers.1.mlp.linear_fc2.weight", {}, "moe_layer_freq"),
        ("layers.0.mlp.shared_experts.linear_fc2.weight", {}, "moe_shared_expert_gate"),
        (None, {"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        (None, {"moe_mlp_glu_interleave_size": 32}, "moe_mlp_glu_interleave_size"),
    ],
)
def test_experts_that_transformers_has_no_model_for(extra, args, reason, tmp_path, out):
    llama = {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True, "num_attention_heads": 1}
    model = {f"decoder.{name}": torch.ones(2, 2) for name in ["layers.0.mlp.router.weight", extra] if name}
    save_rank(tmp_path, "00", model, args=argparse.Namespace(num_experts=2, **llama, **args), checkpoint_version=3.0)
    assert reason in refusal(tmp_path, out)


@pytest.mark.parametrize(
    ("args", "activation"),
    [
        ({"bias_gelu_fusion": False, "openai_gelu": True}, "gelu_new"),
        ({"bias_gelu_fusion": True, "onnx_safe": True}, "gelu"),
    ],
)
def test_the_form_of_gelu(args, activation, edited, out):
    run("convert", edited(GPT2, **args), out)
    assert json.loads((out / "config.json").read_text())["activation_function"] == activation


def test_rope_scaling_reaches_the_config(edited, out):
    run("convert", edited(LLAMA, use_rope_scaling=True, rope_scaling_factor=32), out)
    scaling = json.loads((out / "config.json").read_text())["rope_scaling"]
    assert (scaling["rope_type"], scaling["factor"]) == ("llama3", 32)


def test_copies_that_differ_between_ranks_fail_verify(edited):
    def change(saved):
        saved["optimizer"] = None
        saved["model"]["language_model"]["encoder"]["layers.0.input_layernorm.bias"][5] += saved["args"].rank

    assert "input_layernorm.bias" in run("verify", edited(GPT2, change), status=1).stdout
