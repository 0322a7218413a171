"""`load_into` against `from_pretrained`, for models whose names or buffers differ between transformers 4 and 5."""

import contextlib
import copy

import accelerate
import peft
import pytest
import torch
import transformers
from support import assert_same
from torch.distributed.fsdp import fully_shard
from training import on_ranks, whole_state

import unshard
from unshard.torch import load_into

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32, "num_key_value_heads": 2}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
ROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
SETTINGS = {
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT | {"head_dim": 8},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": TEXT | ROPE,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16},
    },
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8},
    "BertForMaskedLM": SIZES | {"vocab_size": 32},
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 16, "d_ff": 8, "decoder_start_token_id": 0},
}
PLACES = {"cpu": contextlib.nullcontext, "meta": lambda: torch.device("meta"), "empty": accelerate.init_empty_weights}
TOKENS = torch.tensor([[1, 5, 7, 2]])


def publish(name, folder):
    """The class, and what `from_pretrained` makes of a model of it with random weights."""
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**copy.deepcopy(SETTINGS[name])))
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.1)
    model.save_pretrained(folder)
    return kind, kind.from_pretrained(folder)


def fresh(kind, folder, place="meta"):
    with PLACES[place]():
        return kind(kind.config_class.from_pretrained(folder)).eval()


def assert_same_model(model, wanted):
    assert_same(model.state_dict(), wanted.state_dict())
    assert_same(dict(model.named_buffers()), dict(wanted.named_buffers()))
    # Only the first name of a tie is listed.
    assert dict(model.named_parameters()).keys() == dict(wanted.named_parameters()).keys()
    assert torch.equal(model(TOKENS, labels=TOKENS).logits, wanted(TOKENS, labels=TOKENS).logits)


@pytest.mark.parametrize("name", SETTINGS)
def test_published_and_live_names_load_as_in_from_pretrained(tmp_path, name):
    kind, wanted = publish(name, tmp_path / "published")
    torch.save(wanted.state_dict(), tmp_path / "live.pt")
    for place, source in [*((place, "published") for place in PLACES), ("meta", "live.pt")]:
        model, random_state = fresh(kind, tmp_path / "published", place), torch.get_rng_state()
        load_into(model, tmp_path / source)
        assert torch.equal(torch.get_rng_state(), random_state)
        assert_same_model(model, wanted)


def test_the_same_under_fsdp(tmp_path):
    kind, wanted = publish("Gemma3ForConditionalGeneration", tmp_path)

    def work(rank):
        model = fresh(kind, tmp_path)
        for module in (*model.model.language_model.layers, model.model.vision_tower, model):
            fully_shard(module)
        load_into(model, tmp_path)
        assert_same(whole_state(model), wanted.state_dict())
        assert_same(dict(model.named_buffers()), dict(wanted.named_buffers()))

    on_ranks(2, work)


def test_the_same_under_peft(tmp_path):
    kind, base = publish("Gemma3ForConditionalGeneration", tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    wanted = peft.get_peft_model(base, config).eval()
    wanted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = peft.get_peft_model(fresh(kind, tmp_path / "base"), config).eval()
    for name, module in model.named_modules():
        if "lora_" in name:
            module.to_empty(device="cpu")
    for source in ("base", "adapter"):
        assert not load_into(model, tmp_path / source, strict=False).unexpected_keys
    assert_same_model(model, wanted)


def test_a_buffer_that_the_constructor_does_not_make_is_not_guessed(tmp_path):
    kind, _ = publish("BertForMaskedLM", tmp_path)
    model = fresh(kind, tmp_path)
    model.bert.embeddings.register_buffer("shift", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(unshard.MismatchError, match="no checkpoint holds `bert.embeddings.shift`,"):
        load_into(model, tmp_path)
    assert not torch.nn.Linear(1, 1).weight.is_meta
