"""transformers 5 trains experts fused; `--to hf` must write what its own `save_pretrained` publishes."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, read_weights, run
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 16,
    "pad_token_id": None,
    "hidden_size": 16,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
ROUTED = {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
MODELS = {
    **dict.fromkeys(["mixtral", "minimax", "minimax_m2"], {"num_local_experts": 4}),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "olmoe"], {"num_experts": 4}),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe"], ROUTED),
}


def build(model_type):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type]))


@pytest.mark.parametrize("model_type", MODELS)
def test_experts_are_published_one_by_one(model_type, tmp_path, out):
    model = build(model_type)
    model.save_pretrained(tmp_path / "published")
    torch.save(model.state_dict(), tmp_path / "live.pt")
    run("convert", tmp_path / "live.pt", out, "--config", tmp_path / "published")
    assert not any("gate_up_proj" in name for name in read_weights(out))
    assert_same(read_weights(out), read_weights(tmp_path / "published"))


def test_moments_follow_their_experts(tmp_path, out):
    model = build("mixtral")
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.arange(16).view(2, 8)).logits.sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "live.pt")
    model.config.save_pretrained(tmp_path)
    run("convert", tmp_path / "live.pt", out, "--optimizer")
    found = load_file(out / "optimizer/optimizer.safetensors")[
        "model.layers.1.block_sparse_moe.experts.2.w3.weight.exp_avg"
    ]
    assert found.any() and torch.equal(
        found, optimizer.state[model.model.layers[1].mlp.experts.gate_up_proj]["exp_avg"][2, 8:]
    )


def test_without_a_config_or_with_safetensors_they_stay_fused(tmp_path, out):
    model = build("mixtral")
    torch.save(model.state_dict(), tmp_path / "live.pt")
    assert "the experts stay fused" in run("convert", tmp_path / "live.pt", out).stderr
    assert_same(read_weights(out), model.state_dict())
    model.config.save_pretrained(tmp_path)
    run("convert", tmp_path / "live.pt", out, "--to=safetensors", "--force")
    assert_same(read_weights(out), model.state_dict())
