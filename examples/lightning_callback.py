"""Lightning, saving in the background and on an exception. Run it again with more epochs, and it resumes.

python examples/lightning_callback.py RUN_DIR 2
"""

import sys

import lightning
import torch
import torchmetrics
from torch import nn

from unshard.lightning import CheckpointCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(16, 1)
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        found, wanted = self.net(inputs), inputs.sum(1, keepdim=True)
        self.error.update(found, wanted)
        return nn.functional.mse_loss(found, wanted)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.05)


checkpoints = CheckpointCallback(sys.argv[1])
trainer = lightning.Trainer(
    max_epochs=int(sys.argv[2]), callbacks=[checkpoints], enable_checkpointing=False, logger=False, devices=1
)
module = Regression()
trainer.fit(module, torch.utils.data.DataLoader(torch.randn(80, 16), batch_size=8))
if checkpoints.resumed:
    print(f"resumed from step {checkpoints.resumed.step}")
print(f"mean error over all {module.error.update_count} batches: {module.error.compute():.3f}")
