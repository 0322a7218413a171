import os

import torch
from s3_server import BUCKET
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
    assert [found["step"] for found in run_json("list", run_dir, env=env)["checkpoints"]] == [3, 4]

    other = torch.nn.Linear(1200, 1200)
    other_optimizer = torch.optim.AdamW(other.parameters())
    with Checkpointer(run_dir) as saver:
        assert saver.resume(model=other, optimizer=other_optimizer).step == 4
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state[other.weight], optimizer.state[model.weight])
