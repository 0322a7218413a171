"""Weights are held against their config, and transformers loads whatever is written with status 0."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support import assert_same, refusal, run, run_json

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_key_value_heads": 2, "moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}


def llama(kind=tf.LlamaForCausalLM, **settings):
    return kind(tf.LlamaConfig(**SIZES | settings))


def mixtral(**settings):
    return tf.MixtralForCausalLM(
        tf.MixtralConfig(**SIZES, num_key_value_heads=2, **{"num_local_experts": 4} | settings)
    )


def bert(kind=tf.BertForMaskedLM, **settings):
    return kind(tf.BertConfig(**SIZES | settings))


def bart(**settings):
    sizes = {f"{side}coder_{size}": 2 for side in ("en", "de") for size in ("layers", "ffn_dim", "attention_heads")}
    return tf.BartForConditionalGeneration(tf.BartConfig(vocab_size=32, d_model=16, **sizes | settings))


def llava(**settings):
    vision = tf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    return tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**SIZES | settings))
    )


@pytest.fixture
def trained(tmp_path):
    """Saves the state of `model`, and gives the words that convert it with the config of `start`."""

    def save(model, start):
        start.save_pretrained(tmp_path / "start")
        torch.save(model if isinstance(model, dict) else model.state_dict(), tmp_path / "trained.pt")
        return tmp_path / "trained.pt", "--config", tmp_path / "start"

    return save


def assert_loads_as(folder, model):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    loaded, report = getattr(tf, name).from_pretrained(folder, output_loading_info=True)
    assert type(loaded) is type(model) and not report["missing_keys"]
    assert_same(loaded.state_dict(), model.state_dict())


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


AMENDED = {
    "added tokens": lambda: (llama(vocab_size=40), llama(), "32 tokens and the weights 40"),
    "added tokens in BERT": lambda: (bert(vocab_size=40), bert(), "32 tokens and the weights 40"),
    "added tokens in LLaVA": lambda: (llava(vocab_size=40), llava(), "32 tokens and the weights 40"),
    "a reward head": lambda: (llama(tf.LlamaForSequenceClassification, num_labels=1), llama(), "1 labels"),
    "a head for a tied one, and added tokens": lambda: (
        llama(tf.LlamaForSequenceClassification, num_labels=3, vocab_size=40),
        llama(tie_word_embeddings=True),
        "3 labels",
    ),
    "a tagger": lambda: (llama(tf.LlamaForTokenClassification), llama(), "LlamaForTokenClassification"),
    "a classifier of BERT": lambda: (bert(tf.BertForSequenceClassification, num_labels=5), bert(), "5 labels"),
    "a head on a base model": lambda: (bert(tf.BertForQuestionAnswering), bert(tf.BertModel), "QuestionAnswering"),
    "a base model": lambda: (llama(tf.LlamaModel), llama(), "LlamaModel"),
}


@pytest.mark.parametrize("case", AMENDED)
def test_what_a_run_may_change_is_written_into_the_config(case, trained, out):
    model, start, words = AMENDED[case]()
    source, *config = trained(model, start)
    summary = run_json("convert", source, out, *config)
    assert any(words in note for note in summary["notes"]) and len(summary["warnings"]) == 1, "only of the tokenizer"
    assert_loads_as(out, model)
    assert run_json("verify", out)["warnings"] == []


@pytest.mark.parametrize("prefix", ["net.", "model.", "agent.policy."])
@pytest.mark.parametrize("build", [llama, mixtral, llava])
def test_a_lone_prefix_is_dropped(prefix, build, trained, out):
    model = build()
    source, *config = trained(model.state_dict(prefix=prefix) | {"v_head.weight": torch.ones(1, 16)}, model)
    summary = run_json("convert", source, out, *config)
    assert any(f"`{prefix}`" in note for note in summary["notes"])
    assert any("no place for v_head.weight" in warning for warning in summary["warnings"])
    assert_loads_as(out, model)
    assert load_file(out / "model.safetensors").keys() > load_file(config[1] / "model.safetensors").keys()


def without(model, word):
    return {name: tensor for name, tensor in model.state_dict().items() if word not in name}


MISFITS = {
    "more layers": lambda: (llama(num_hidden_layers=3), llama(), "too few layers for model.layers.2"),
    "fewer layers": lambda: (llama(num_hidden_layers=1), llama(), "random values for model.layers.1"),
    "another width": lambda: (llama(intermediate_size=20), llama(), "[24, 16]"),
    "other heads": lambda: (llama(num_key_value_heads=1), llama(), "k_proj"),
    "a smaller vocabulary": lambda: (llama(vocab_size=30), llama(), "embed_tokens"),
    "other experts": lambda: (mixtral(num_local_experts=6), mixtral(), "other shapes"),
    "no biases": lambda: (llama(), llama(attention_bias=True), "q_proj.bias"),
    "no head": lambda: (without(llama(), "lm_head"), llama(), "random values for lm_head.weight"),
    "a head of its own": lambda: (llama(), llama(tie_word_embeddings=True), "tie_word_embeddings: false"),
    "other labels": lambda: (
        bert(tf.BertForSequenceClassification, num_labels=5),
        bert(tf.BertForSequenceClassification, num_labels=3),
        "classifier.weight",
    ),
    "another model": lambda: (bert(), llama(), "--rename"),
    "two models": lambda: (torch.nn.ModuleDict({"policy": llama(), "reference": llama()}), llama(), "--include"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_any_other_misfit_is_an_error_unless_it_is_allowed(case, trained, out):
    model, start, words = MISFITS[case]()
    source, *config = trained(model, start)
    error = refusal(source, out, *config)
    assert words in error and "--allow-misfit" in error
    assert "do not fit the config" in run("convert", source, out, *config, "--allow-misfit").stderr
    # It is never damage.
    if case == "a head of its own":
        return
    assert "no damage was found" in run("verify", out, status=2).stderr
    assert run_json("verify", out, "--allow-misfit")["warnings"]


def test_what_only_warns(trained, out):
    source, *config = trained(llama(attention_bias=True), llama())
    assert "no place for model.layers.0.self_attn.q_proj.bias" in run("convert", source, out, *config).stderr
    assert "random values for lm_head" in run("convert", source, out, *config, "--force", "--exclude=lm_head.*").stderr
    edit_config(config[1], num_hidden_layers=1, num_nextn_predict_layers=1)
    assert "no place for" in run("convert", source, out, *config, "--force").stderr
    edit_config(config[1], num_hidden_layers=5, architectures=["MyLlama"])
    assert "own class" in run("convert", source, out, *config, "--force").stderr
    edit_config(config[1], model_type="mine")
    assert "no table has `mine`" in run("convert", source, out, *config, "--force").stderr


def test_a_second_head_is_told_with_the_flag_that_keeps_it(trained, out):
    model = llama(tf.LlamaForSequenceClassification, num_labels=1)
    source, *config = trained(model.state_dict() | {"lm_head.weight": torch.ones(32, 16)}, llama())
    assert "--exclude '*lm_head.*' makes" in run("convert", source, out, *config).stderr
    run("convert", source, out, *config, "--force", "--exclude=*lm_head.*")
    assert_loads_as(out, model)


def test_a_grown_vocabulary_pads_the_bias_of_the_logits(trained, out):
    (model := bart()).resize_token_embeddings(40, mean_resizing=False)
    source, *config = trained(model.state_dict() | {"final_logits_bias": torch.zeros(1, 32)}, bart())
    run("convert", source, out, *config)
    assert_loads_as(out, model)


def test_what_the_config_does_not_tie_is_stored(trained, tmp_path, out):
    model = bart()
    source, *config = trained(model, bart(tie_word_embeddings=False))
    run("convert", source, out, *config)
    assert_loads_as(out, model)
    run("verify", out)

    run("convert", source, tied := tmp_path / "tied", *trained(model, model)[1:])
    edit_config(tied, tie_word_embeddings=False)
    assert "model.encoder.embed_tokens.weight" in run("verify", tied, status=2).stderr


def test_an_expert_that_a_published_model_lacks(tmp_path, out):
    mixtral().save_pretrained(saved := tmp_path / "model")
    weights = load_file(saved / "model.safetensors")
    save_file(
        {name: tensor for name, tensor in weights.items() if ".experts.3." not in name}, saved / "model.safetensors"
    )
    assert "do not fit the config" in refusal(saved, out)


def test_a_training_save_is_sound_whatever_its_config(copy_of):
    step = copy_of("pytorch/hf-trainer") / "checkpoint-2"
    edit_config(step, num_hidden_layers=9)
    assert "do not fit" in run("verify", step).stderr
    assert run_json("latest", step.parent, "--verify")["path"] == str(step)


def test_a_quantization_config_must_agree_with_the_weights(trained, tmp_path, out):
    model = llama()
    source, *config = trained(model, model)
    run("convert", source, tmp_path / "fp8", *config, "--quantize=fp8-channel")
    assert "quantization_config is left out" in run("convert", source, out, "--config", tmp_path / "fp8").stderr
    assert_loads_as(out, model)
    assert "has no quantization_config" in refusal(tmp_path / "fp8", tmp_path / "other", *config)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["glm4_moe", "t5"])
def test_a_cast_leaves_in_fp32_what_transformers_does(family, dtype, trained, tmp_path, out):
    if family == "t5":
        model = tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=8, num_layers=1))
    else:
        model = tf.Glm4MoeForCausalLM(tf.Glm4MoeConfig(**SIZES, **EXPERTS))
    source, *config = trained(model, model)
    type(model).from_pretrained(config[1], dtype=dtype).save_pretrained(right := tmp_path / "right")
    for words in ([source, out, *config, "--dtype", dtype], [right, out, "--force"]):
        run("convert", *words)
        assert_same(load_file(out / "model.safetensors"), load_file(right / "model.safetensors"))
        assert type(model).from_pretrained(out).dtype == dtype


@pytest.mark.parametrize("is_fsdp", [False, True])
def test_the_dtype_that_an_fsdp_run_computed_in(is_fsdp, tmp_path, out):
    (model := llama()).save_pretrained(step := tmp_path / "checkpoint-1")
    (step / "trainer_state.json").write_text('{"global_step": 1}')
    torch.save(tf.TrainingArguments(step, bf16=True, use_cpu=True), step / "training_args.bin")
    if is_fsdp:
        torch.save(model.state_dict(), step / "pytorch_model_fsdp.bin")
    run("convert", step, out, "--dtype=model")
    assert_loads_as(out, model.bfloat16() if is_fsdp else model)


def test_the_dtype_of_verl_s_config(copy_of, out):
    actor = copy_of("pytorch/ranks-fsdp2")
    assert "record no dtype" in run("convert", actor, out, "--dtype=model").stdout
    shutil.rmtree(out)
    (actor / "huggingface").mkdir(exist_ok=True)
    (actor / "huggingface/config.json").write_text('{"model_type": "mine", "torch_dtype": "bfloat16"}')
    assert len(run_json("convert", actor, out, "--dtype=model")["dtypes"]) == 1
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
