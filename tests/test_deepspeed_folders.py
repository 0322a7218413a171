"""Folders as users have them give the clean result."""

import json
import shutil

import pytest
from support import FIXTURES, assert_same, converts_exactly, expected, read_weights, refusal, run, run_json, source_of

SEED = "deepspeed/seed-zero2-bf16-w8"
TWO_TAGS = "deepspeed/zero2-bf16-two-tags-w2"
TRAINER = "deepspeed/trainer-llama-zero2-w2"


@pytest.mark.parametrize(
    "inner",
    ["", "latest", "global_step3", "global_step3/", "global_step3/mp_rank_00_model_states.pt"]
    + ["global_step3/bf16_zero_pp_rank_5_mp_rank_00_optim_states.pt", "global_step3/../global_step3/."],
)
def test_any_path_into_the_run(inner, out):
    converts_exactly(f"{source_of(SEED)}/{inner}", out, SEED)


@pytest.mark.parametrize("inner", ["", "checkpoint-3", "checkpoint-3/global_step3"])
def test_any_path_into_a_trainer_run_finds_masters_and_config(inner, out):
    converts_exactly(FIXTURES / TRAINER / "ckpt" / inner, out, TRAINER)
    assert (out / "config.json").exists()


@pytest.mark.parametrize("source", [".", "mp_rank_00_model_states.pt"])
def test_from_inside_the_tag_folder(source, out):
    run("convert", source, out, cwd=source_of(TRAINER) / "global_step3")
    assert_same(read_weights(out), expected(TRAINER))
    assert (out / "config.json").exists()


@pytest.mark.parametrize("inner", ["", "best modèle"])
def test_a_renamed_tag_folder(inner, copy_of, out):
    root = copy_of(SEED, "my run é 日本")
    (root / "global_step3").rename(root / "best modèle")
    converts_exactly(root / inner, out, SEED)


@pytest.mark.parametrize(
    "text", [None, b"", b"global_step10\r\n", b"\xef\xbb\xbfglobal_step10\n", "global_step10\r\n".encode("utf-16")]
)
def test_latest_as_editors_leave_it(text, copy_of, out):
    root = copy_of(TWO_TAGS)
    (root / "latest").unlink() if text is None else (root / "latest").write_bytes(text)
    converts_exactly(root, out, TWO_TAGS)


def test_latest_is_followed_and_a_tag_overrides_it(copy_of):
    root = copy_of(TWO_TAGS)
    (root / "latest").write_text("global_step9")
    assert run_json("inspect", root)["step"] == 9
    assert run_json("inspect", root, "--tag", "global_step10")["step"] == 10
    assert "global_step10, global_step9" in run("inspect", root, "--tag", "nine", status=2).stderr


def test_an_older_step_never_stands_in_for_the_one_that_latest_names(copy_of, out):
    root = copy_of(TWO_TAGS)
    shutil.rmtree(root / "global_step10")
    assert "--tag: global_step9" in refusal(root, out)
    (root / "global_step9").rename(root / "global_step9.bak")
    assert "--tag: global_step9.bak" in refusal(root, out)


def test_tags_without_an_order_need_a_choice(copy_of, out):
    root = copy_of(TWO_TAGS)
    (root / "latest").unlink()
    (root / "global_step9").rename(root / "best")
    assert "--tag: best, global_step10" in refusal(root, out)


def test_latest_cannot_lead_out_of_its_folder(copy_of, tmp_path, out):
    copy_of(SEED)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "latest").write_text("../run/global_step3")
    assert "outside its own folder" in refusal(tmp_path / "other", out)


def test_links_as_in_the_hub_cache(tmp_path, out):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(path for path in source_of(TRAINER).rglob("*") if path.is_file()):
        link = tmp_path / "snapshot" / file.relative_to(source_of(TRAINER))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(file, tmp_path / "blobs" / f"{number:040x}"))
    converts_exactly(tmp_path / "snapshot" / "global_step3" / "mp_rank_00_model_states.pt", out, TRAINER)
    assert not (out / "generation_config.json").is_symlink()


@pytest.mark.parametrize("inner", ["global_step3", "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"])
def test_a_link_made_by_hand(inner, tmp_path, out):
    (tmp_path / "best").symlink_to(source_of(TRAINER) / inner)
    converts_exactly(tmp_path / "best", out, TRAINER)
    assert (out / "config.json").exists()


def test_litter_is_ignored(copy_of, out):
    root = copy_of(TRAINER) / "checkpoint-3"
    shutil.copytree(root / "global_step3", root / "global_step3.bak")
    (root / "latest").unlink()
    (root / "global_step3" / "zero").mkdir()
    for file in [path for path in root.rglob("*") if path.is_file()]:
        (file.parent / f"._{file.name}").write_bytes(b"\0\5\x16\7")
        (file.parent / f"{file.name}.bak").write_bytes(b"old")
    converts_exactly(root, out, TRAINER)
    assert json.loads((out / ".unshard.json").read_text())["files"] == [
        "generation_config.json",
        "config.json",
        "model.safetensors",
    ]


def test_shards_of_a_larger_earlier_run_are_ignored(copy_of, out):
    case, name = "deepspeed/zero2-bf16-frozen-w2", "global_step3/bf16_zero_pp_rank_5_mp_rank_00_optim_states.pt"
    root = copy_of(case)
    shutil.copy(source_of(SEED) / name, root / name)
    assert "earlier run" in converts_exactly(root, out, case)["warnings"][0]


@pytest.mark.parametrize(
    ("case", "theirs"),
    [(SEED, "*rank_[4-7]_*"), ("deepspeed/zero3-bf16-frozen-w3", "*rank_2_*"), ("pytorch/dcp-hsdp", "__[23]_*")]
    + [("pytorch/ranks-fsdp2", "*rank_1.pt"), ("deepspeed/moe-zero2-bf16-ep2-w4", "*_[23]_mp_rank*")],
)
def test_also_joins_the_folders_of_several_nodes(case, theirs, copy_of, tmp_path, out):
    root, other = copy_of(case), tmp_path / "node2"
    for file in list(root.rglob(theirs)):
        (other / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        file.rename(other / file.relative_to(root))
    assert "--also" in refusal(root, out)
    converts_exactly(root, out, case, "--also", other)
