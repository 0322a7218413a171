"""Run by torchrun. In each attempt but the last, one rank is killed at another moment of a save."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from training import build, train

from unshard.torch import Checkpointer

STEPS = 6
# The rank that dies, the step that it is saving, and when.
DEATHS = [(1, 2, "before its save"), (0, 3, "while its data is written"), (1, 4, "once its part is on disk")]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder):
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store-{attempt}", rank=rank, world_size=2)
    model, optimizer = build("fsdp")
    with Checkpointer(folder / "run", keep=2) as saver:
        resumed = saver.resume(model, optimizer)
        for step in range(resumed.step + 1 if resumed else 1, STEPS + 1):
            (loss,) = train(model, optimizer, [step])
            with (folder / f"log-{rank}").open("a") as log:
                print(json.dumps([attempt, step, loss]), file=log)
            # So that what is complete when the rank dies does not depend on timing.
            saver.wait()
            dist.barrier()
            victim, fatal_step, moment = DEATHS[attempt] if attempt < len(DEATHS) else (None, None, None)
            is_fatal = (victim, fatal_step) == (rank, step)
            if is_fatal and moment == "before its save":
                die()
            ballast = torch.zeros(1 << 26 if is_fatal and "data" in moment else 1)
            pending = saver.save(step, model, optimizer, per_rank=ballast)
            if is_fatal and "data" in moment:
                while not any(pending.path.glob(f"unshard-{rank:05}-*.safetensors")):
                    pass
                die()
            if is_fatal:
                while len(list(pending.path.glob("*.json"))) < 2:
                    time.sleep(0.01)
                die()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
