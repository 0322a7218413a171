"""Every command against a real S3 server, with rclone as the other client."""

import subprocess

import pytest
import torch
from s3_server import BUCKET, RCLONE
from support import FIXTURES, about, run, run_json, snapshot, source_of

CASES = ["deepspeed/trainer-opt-tied-zero3-w2", "deepspeed/universal-from-zero2-w3", "pytorch/dcp-zstd"]
CASES += ["pytorch/ranks-fsdp2", "pytorch/torch-legacy", "megatron/mcore-dist-llama-tp2pp2"]


@pytest.fixture
def env(s3_environment):
    return s3_environment


def copy(source, destination, env):
    subprocess.run([RCLONE, "copy", source, destination], env=env, check=True)


def test_bucket_to_bucket_equals_disk_to_disk(env, tmp_path):
    for case in CASES:
        copy(FIXTURES / case / "ckpt", f"s3:{BUCKET}/{case}/ckpt", env)
        source = f"s3://{BUCKET}/{case}/{about(case)['path']}"
        run("convert", source, f"s3://{BUCKET}/out/{case}", env=env)
        run("convert", source_of(case), tmp_path / "local" / case)
        assert run_json("inspect", source, env=env)["tensors"] == run_json("inspect", source_of(case))["tensors"]
        run("verify", source, env=env)
        run("diff", source, source_of(case), env=env)
    copy(f"s3:{BUCKET}/out", tmp_path / "remote", env)
    assert snapshot(tmp_path / "remote") == snapshot(tmp_path / "local")


def test_a_run_in_a_bucket_is_listed_and_scanned(env):
    copy(source_of("deepspeed/zero2-bf16-two-tags-w2"), f"s3:{BUCKET}/tags", env)
    assert run("latest", f"s3://{BUCKET}/tags", "--verify", env=env).stdout == f"s3://{BUCKET}/tags/global_step10\n"
    assert "global_step9" in run("list", f"s3://{BUCKET}/tags", env=env).stdout
    assert len(run_json("scan", f"s3://{BUCKET}/tags", env=env, status=1)["files"]) == 6


@pytest.mark.parametrize("target", ["torch", "unshard"])
def test_files_of_several_parts(target, env, tmp_path):
    torch.save({"a": torch.randn(2_000_001), "b": torch.randn(1500, 1500).T}, tmp_path / "large.pt")
    run("convert", tmp_path / "large.pt", f"s3://{BUCKET}/{target}/out", "--to", target, env=env)
    run("convert", tmp_path / "large.pt", tmp_path / "local" / "out", "--to", target)
    copy(f"s3:{BUCKET}/{target}", tmp_path / "remote", env)
    assert snapshot(tmp_path / "remote") == snapshot(tmp_path / "local")
    run("diff", f"s3://{BUCKET}/{target}/out", tmp_path / "large.pt", env=env)


def test_wrong_keys_are_an_error(env):
    error = run("inspect", f"s3://{BUCKET}/ready", env=env | {"AWS_SECRET_ACCESS_KEY": "wrong"}, status=2).stderr
    assert "403" in error and "credentials" in error
