import runpy
import subprocess
import sys

import pytest
from support import ROOT, free_port

import unshard

# What each example's last argument counts, in steps. The guides' tests run the one that diverges.
UNITS = {"training_loop": 1, "transformers_trainer": 1, "lightning_callback": 10}


@pytest.mark.parametrize("example", [ROOT / f"examples/{name}.py" for name in UNITS], ids=lambda path: path.stem)
def test_each_example_runs_and_resumes(example, tmp_path, monkeypatch, capsys):
    for steps in (10, 20):
        monkeypatch.setattr(sys, "argv", [str(example), str(tmp_path / "run"), str(steps // UNITS[example.stem])])
        runpy.run_path(str(example))
        assert unshard.open(tmp_path / "run").step == steps
    assert "resumed from step 10" in capsys.readouterr().out


@pytest.mark.slow
def test_the_loop_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = [ROOT / "tests/package/old_torch_on_cpu.py", ROOT / "examples/training_loop.py"]
    subprocess.run(
        [*torchrun, f"--master-port={free_port()}", *program, tmp_path, "10"],
        check=True,
        timeout=600,
    )
    assert (unshard.open(tmp_path).step, unshard.open(tmp_path).world) == (10, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    ["", "import unshard.lightning", "import sys; sys.modules['lightning'] = None; import unshard.lightning"],
    ids=["imported first", "imported after us", "the only one installed"],
)
def test_the_callback_follows_a_program_that_uses_pytorch_lightning(tmp_path, start):
    text = (ROOT / "examples/lightning_callback.py").read_text()
    program = text.replace("import lightning\n", "import pytorch_lightning as lightning\n")
    assert program != text
    for epochs in ("1", "2"):
        command = [sys.executable, "-c", f"{start}\n{program}", tmp_path, epochs]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout
    assert "resumed from step 10" in output and "over all 20 batches" in output
