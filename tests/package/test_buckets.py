import os
import subprocess

import torch
from s3_server import BUCKET, RCLONE
from support import assert_same, run_json

from unshard.torch import Checkpointer


def test_a_training_loop_saves_prunes_and_resumes_in_a_bucket(s3_environment, monkeypatch):
    env = s3_environment
    for name in os.environ.keys() - env.keys():
        monkeypatch.delenv(name)
    for name in env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.setenv(name, env[name])
    model, run_dir = torch.nn.Linear(1200, 1200), f"s3://{BUCKET}/training"
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(run_dir, keep=2) as saver:
        assert saver.resume(model=model, optimizer=optimizer) is None
        for step in range(1, 5):
            model(torch.randn(1200)).sum().backward()
            optimizer.step()
            saver.save(step, model=model, optimizer=optimizer).wait()
    # SeaweedFS goes on listing a folder for a while after its last object is gone.
    listing = [RCLONE, "lsf", "--recursive", "--files-only", f"s3:{BUCKET}/training"]
    folders = {path.split("/")[0] for path in subprocess.check_output(listing, env=env, text=True).split()}
    assert [run_json("inspect", f"{run_dir}/{folder}", env=env)["step"] for folder in sorted(folders)] == [3, 4]

    other = torch.nn.Linear(1200, 1200)
    other_optimizer = torch.optim.AdamW(other.parameters())
    with Checkpointer(run_dir) as saver:
        assert saver.resume(model=other, optimizer=other_optimizer).step == 4
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state[other.weight], optimizer.state[model.weight])
