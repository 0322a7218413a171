"""An output appears whole or not at all, and replaces nothing but an earlier output."""

import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from support import BINARY, assert_same, converts_exactly, expected, read_weights, refusal, run, snapshot, source_of

SEED = "deepspeed/seed-zero2-bf16-w8"
TRAINER = "deepspeed/trainer-llama-zero2-w2"


def test_an_earlier_output_needs_force_and_goes_whole(out):
    run("convert", source_of(SEED), out, "--max-shard-size=200", "--optimizer")
    assert "--force" in refusal(source_of(SEED), out)
    converts_exactly(source_of(SEED), out, SEED, "--force")
    assert sorted(path.name for path in out.parent.rglob("*")) == [".unshard.json", "model.safetensors", "out"]


def test_a_failed_replacement_keeps_the_old_output(tmp_path, out):
    run("convert", source_of(SEED), out)
    before = snapshot(out)
    torch.save({"w": torch.tensor([1e9])}, tmp_path / "large.pt")
    refusal(tmp_path / "large.pt", out, "--force", "--dtype=fp16")
    assert snapshot(out) == before


@pytest.mark.parametrize("name", ["notes.txt", "optimizer/notes.txt"])
def test_force_spares_files_that_we_did_not_write(name, out):
    run("convert", source_of(SEED), out, "--optimizer")
    (out / name).write_text("mine")
    before = snapshot(out)
    assert name in refusal(source_of(SEED), out, "--force")
    assert snapshot(out) == before


@pytest.mark.parametrize(
    "inner",
    [".", "checkpoint-3", "checkpoint-3/model.safetensors", "checkpoint-3/global_step3/mp_rank_00_model_states.pt"],
)
def test_force_spares_the_source(inner, copy_of):
    root = copy_of(TRAINER)
    before = snapshot(root)
    assert "source" in run("convert", root, root / inner, "--force", status=2).stderr
    assert snapshot(root) == before


def test_an_output_cannot_replace_itself(out):
    run("convert", source_of(SEED), out)
    assert "source" in refusal(out, out, "--force", "--dtype=bf16")


def test_the_destination_may_lie_inside_the_source(copy_of):
    root = copy_of(TRAINER) / "checkpoint-3"
    before = snapshot(root)
    for _ in range(2):
        converts_exactly(root, root / "hf", TRAINER, "--force")
    shutil.rmtree(root / "hf")
    assert snapshot(root) == before


def test_a_name_that_the_trainer_would_delete_is_a_warning(copy_of):
    root = copy_of(TRAINER)
    assert "checkpoint-*" in run("convert", root, root / "checkpoint-3-hf").stderr


def test_missing_parents_are_made_and_unmade(tmp_path, out):
    torch.save({"w": torch.tensor([1e9])}, tmp_path / "large.pt")
    run("convert", tmp_path / "large.pt", out / "a" / "b", "--dtype=fp16", status=2)
    assert list(out.parent.iterdir()) == []
    converts_exactly(source_of(SEED), out / "a" / "b", SEED)


def test_the_current_folder_is_filled_in_place(out):
    out.mkdir()
    inode = out.stat().st_ino
    run("convert", source_of(SEED), ".", "--optimizer", cwd=out)
    assert (out.stat().st_ino, sorted(os.listdir(out))) == (inode, [".unshard.json", "model.safetensors", "optimizer"])
    assert_same(read_weights(out), expected(SEED))


def test_a_link_is_written_through(tmp_path, out):
    (tmp_path / "link").symlink_to(out)
    for _ in range(2):
        converts_exactly(source_of(SEED), tmp_path / "link", SEED, "--force")
    assert (tmp_path / "link").is_symlink() and (out / "model.safetensors").exists()


@pytest.fixture
def writing(tmp_path, out):
    """A conversion that is under way, and too slow to end before the test stops it."""
    torch.save({"w": torch.ones(1).expand(1 << 28)}, tmp_path / "slow.pt")
    command = [BINARY, "convert", tmp_path / "slow.pt", out, "--memory=64KiB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not list(out.parent.glob(".unshard-*/new/model.safetensors")):
            assert process.poll() is None
            time.sleep(0.001)
        yield process
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_cleans_up(number, writing, out):
    writing.send_signal(number)
    assert writing.wait() == -number and "interrupted" in writing.stderr.read()
    assert list(out.parent.iterdir()) == []


def test_the_next_run_clears_what_a_killed_one_left(writing, out):
    writing.kill()
    writing.wait()
    assert not out.exists()
    converts_exactly(source_of(SEED), out, SEED)
    assert list(out.parent.iterdir()) == [out]
