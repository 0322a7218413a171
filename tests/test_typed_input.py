"""Flags, paths and files as people type and edit them."""

import json
import os

import pytest
import torch
import transformers
from support import assert_same, read_weights, refusal, run, run_json, snapshot, source_of

ZERO = source_of("deepspeed/zero2-bf16-tied-w4")


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("--dtype bfloat16", "--dtype bf16"),
        ("--dtype Float16 --weights STORED", "--dtype fp16 --weights stored"),
        ("--to DeepSpeed", "--to zero"),
        ("--to FSDP", "--to dcp"),
    ],
)
def test_other_words_for_a_flag_s_value(tmp_path, typed, plain):
    run("convert", ZERO, tmp_path / "typed", *typed.split())
    run("convert", ZERO, tmp_path / "plain", *plain.split())
    assert snapshot(tmp_path / "typed") == snapshot(tmp_path / "plain")


@pytest.mark.parametrize("typed", ["fp8", "float8_e4m3fn"])
def test_eight_bits_as_a_dtype_lead_to_quantize(typed, out):
    error = run("convert", ZERO, out, "--dtype", typed, status=2).stderr
    assert "--quantize fp8-block" in error and "similar value" not in error


def test_a_tilde_and_a_file_address(copy_of, tmp_path, out):
    saved = copy_of("pytorch/hf-single", "my model")
    run("convert", saved.as_uri(), "~/Model.SafeTensors", env=os.environ | {"HOME": str(tmp_path)}, cwd=out.parent)
    assert_same(read_weights(tmp_path / "Model.SafeTensors"), read_weights(saved))
    run("convert", "~/my model", out.as_uri(), env=os.environ | {"HOME": str(tmp_path)}, cwd=out.parent)
    assert os.listdir(out.parent) == ["out"]
    assert "file:///absolute" in refusal("file://host/model", out.with_name("other"))


def test_a_gguf_destination_is_refused_with_the_way_to_it(out):
    error = refusal(ZERO, out.with_suffix(".GGUF"))
    assert "--to hf" in error and "convert_hf_to_gguf.py" in error


def test_a_part_of_every_name_can_be_dropped(tmp_path, out):
    torch.save({"ema.norm.weight.slow": torch.ones(2)}, tmp_path / "run.pt")
    run("convert", tmp_path / "run.pt", out, "--rename", "ema=", "--rename", "slow=")
    assert list(read_weights(out)) == ["norm.weight"]


@pytest.mark.parametrize(
    "text",
    [
        '{"bf16": {"enabled": "TRUE"}, "zero_optimization": {"stage": "3", "sub_group_size": "20"}}',
        '{"bf16": {"enabled": 1}, "dump_state": null, "zero_optimization": {"stage": 3.0, "sub_group_size": 2e1,},}',
        '{"bf16": {"enabled": true},  # new\n"zero_optimization": {"stage": 3, /* small */ "sub_group_size": 20}}',
        "\ufeff{bf16: {\r\n  enabled: yes\r\n}\r\nzero_optimization: {\r\n  stage: 3\r\n  sub_group_size: 20\r\n}}",
    ],
)
def test_a_deepspeed_config_as_deepspeed_reads_it(tmp_path, text):
    plain = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3, "sub_group_size": 20}}
    for name, content in [("typed", text), ("plain", json.dumps(plain))]:
        (tmp_path / "ds.json").write_text(content)
        run("convert", ZERO, tmp_path / name, "--to=zero", "--ds-config", tmp_path / "ds.json")
    typed, plain = (snapshot(tmp_path / name) for name in ("typed", "plain"))
    assert typed.keys() == plain.keys()
    shards = [
        torch.load(next(tmp_path.glob(f"{name}/*/*rank_0_*optim_states.pt")), weights_only=False)
        for name in ("typed", "plain")
    ]
    torch.testing.assert_close(*(shard["optimizer_state_dict"]["fp32_flat_groups"] for shard in shards))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"zero_optimization": {"stage": "three"}}', "zero_optimization.stage"),
        ('{"zero_optimization": {"stage": 2}, "fp16": {"enabled": "maybe"}}', "fp16.enabled"),
        ('{"zero_optimization": {"stage": 2}', "neither JSON nor Hjson"),
        ("[" * 100_000, "1,000 levels"),
    ],
    ids=["stage", "switch", "cut", "deep"],
)
def test_a_deepspeed_config_that_deepspeed_refuses(tmp_path, out, text, message):
    (tmp_path / "ds.json").write_text(text)
    assert message in refusal(ZERO, out, "--to=zero", "--ds-config", tmp_path / "ds.json")


@pytest.mark.parametrize(("name", "target"), [("trainer_state.json", "trainer"), ("generation_config.json", "hf")])
@pytest.mark.parametrize("edit", [lambda text: text[:-1] + ",}", "// mine\n{}".format, "\ufeff{}".format])
def test_edited_json_is_a_finding_and_is_written_plain(copy_of, out, name, target, edit):
    saved = copy_of("pytorch/hf-trainer") / "checkpoint-2"
    text = (saved / name).read_text().strip()
    (saved / name).write_text(edit(text))
    assert [finding["file"] for finding in run_json("verify", saved, status=1)["findings"]] == [str(saved / name)]
    run("convert", saved, out, "--to", target)
    assert json.loads((out / name).read_text()) == json.loads(text)


def test_python_s_nan_is_plain_json(copy_of, out):
    saved = copy_of("pytorch/hf-trainer") / "checkpoint-2"
    state = transformers.TrainerState.load_from_json(saved / "trainer_state.json")
    state.log_history.append({"grad_norm": float("nan"), "best": -float("inf")})
    state.save_to_json(saved / "trainer_state.json")
    run("verify", saved)
    run("convert", saved, out, "--to=trainer")
    assert (out / "trainer_state.json").read_bytes() == (saved / "trainer_state.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "text"),
    [("tokenizer.json", '{"model": {"voc'), ("tokenizer.model", ""), ("special_tokens_map.json", "Entry not found")],
)
def test_a_cut_side_file_is_a_finding_and_is_not_copied(copy_of, out, name, text):
    saved = copy_of("pytorch/hf-single")
    (saved / name).write_text(text)
    assert name in run_json("verify", saved, status=1)["findings"][0]["file"]
    assert name in refusal(saved, out)
    run("convert", saved, out, "--to=safetensors")


def test_a_key_for_a_file_with_one_model(out):
    assert "leave --key out" in refusal(source_of("pytorch/torch-state-dict"), out, "--key=ema")
