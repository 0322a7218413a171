"""The callback under the real Trainer."""

import functools
import os
import signal
from unittest import mock

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from packaging.version import Version
from support import assert_same
from torch import nn
from training import on_ranks, whole_state

import unshard
from unshard.lightning import CheckpointCallback
from unshard.torch import Checkpointer

BATCHES = 4
HAS_AVERAGING = Version(lightning.__version__) >= Version("2.6")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Loader:
    """Each rank's own batches, from where it left off."""

    position = 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        self.position %= BATCHES
        while self.position < BATCHES:
            self.position += 1
            generator = torch.Generator().manual_seed(self.position + 100 * int(os.environ.get("RANK", 0)))
            yield torch.randn(6, 4, generator=generator), torch.randint(0, 3, (6,), generator=generator)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SparseCounts(torchmetrics.Metric):
    def __init__(self):
        super().__init__(sync_on_compute=False)
        self.add_state("counts", torch.zeros(3), "sum")
        self.counts = self._defaults["counts"] = torch.zeros(3).to_sparse()

    def update(self, labels):
        self.counts = self.counts + labels.bincount(minlength=3).float().to_sparse()

    def compute(self):
        counts = self.counts.to_dense()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(counts)
        return counts


class Module(lightning.LightningModule):
    def __init__(self, fail=lambda module, hook: None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 3))
        kind = {"task": "multiclass", "num_classes": 3}
        self.scores = torchmetrics.MetricCollection([torchmetrics.Accuracy(**kind), torchmetrics.Recall(**kind)])
        self.losses, self.worst = torchmetrics.CatMetric(compute_on_cpu=True), torchmetrics.MaxMetric()
        self.labels = SparseCounts()
        self.fail, self.epochs = fail, {}

    def measure(self, inputs, labels):
        logits = self.net(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.scores.update(logits, labels), self.losses.update(loss.detach()), self.worst.update(loss.detach())
        self.labels.update(labels)
        return loss

    def results(self):
        others = {
            name: getattr(self, name).compute().reshape(-1).sort().values for name in ("losses", "worst", "labels")
        }
        return {name: value.tolist() for name, value in (self.scores.compute() | others).items()}

    def training_step(self, batch):
        loss = self.measure(*batch)
        self.fail(self, "step")
        return loss

    def validation_step(self, batch):
        self.fail(self, "validation")

    def on_train_epoch_end(self):
        self.fail(self, "epoch end")
        self.epochs[self.current_epoch] = self.results()
        for metric in (self.scores, self.losses, self.worst, self.labels):
            metric.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7]), "interval": "step"}]


def fit(folder, fail=lambda module, hook: None, every=None, accumulate=1, validate=False):
    torch.manual_seed(0)
    module, options = Module(fail), {}
    if torch.distributed.is_initialized():
        options = {"devices": 2, "strategy": DDPStrategy(cluster_environment=TorchElasticEnvironment())}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=accumulate,
        callbacks=[CheckpointCallback(folder, every)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    with mock.patch.object(lightning.Trainer, "save_checkpoint", side_effect=AssertionError):
        trainer.fit(module, Loader(), Loader() if validate else None)
    return module.epochs, whole_state(module, trainer.optimizers[0]), trainer.global_step


def failing(step, where):
    def fail(module, hook):
        if (module.global_step, hook) == (step, where):
            raise ZeroDivisionError

    return fail


def assert_same_end(found, wanted):
    assert {1, 2} <= found[0].keys() and found[0].items() <= wanted[0].items()
    assert_same(found[1], wanted[1])
    assert found[2] == wanted[2]


@pytest.mark.parametrize(
    ("step", "where", "options"),
    [
        (6, "step", {}),
        (4, "step", {}),
        (8, "epoch end", {}),
        (3, "step", {"accumulate": 2}),
        (8, "validation", {"validate": True}),
    ],
)
def test_an_exception_saves_and_the_run_goes_on_as_if_uninterrupted(tmp_path, step, where, options):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", failing(step, where), **options)
    assert unshard.open(tmp_path / "run").step == step
    assert_same_end(fit(tmp_path / "run", **options), fit(tmp_path / "whole", **options))


class Usual(lightning.LightningModule):
    """As most are written: it leaves resetting its metric to Lightning, and its rate follows the validation."""

    def __init__(self, fail):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
        self.accuracy, self.late = torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.SumMetric()
        self.fail, self.epochs = fail, {}

    def training_step(self, batch):
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "loss": loss}, on_epoch=True)
        self.fail(self, "step")
        return loss

    def on_train_epoch_start(self):
        self.late.reset()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.late.update(outputs["loss"])
        self.fail(self, "batch end")

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
        self.fail(self, "validation")

    def on_train_epoch_end(self):
        self.fail(self, "epoch end")
        logged = self.trainer.callback_metrics | {"late": self.late.compute()}
        self.epochs[self.current_epoch] = [float(logged[name]) for name in ("accuracy", "loss", "val_loss", "late")]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def fit_usual(folder, fail=lambda module, hook: None, every=None, own_generator=False, **options):
    torch.manual_seed(0)
    module, rows = Usual(fail), torch.utils.data.TensorDataset(torch.randn(24, 4), torch.randint(0, 3, (24,)))
    generator = torch.Generator().manual_seed(1) if own_generator else None
    loaders = [torch.utils.data.DataLoader(rows, 6, shuffle, generator=generator) for shuffle in (True, False)]
    stopping = EarlyStopping("val_loss", min_delta=9, patience=9)
    averaging = [lightning.pytorch.callbacks.WeightAveraging()] if HAS_AVERAGING else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[CheckpointCallback(folder, every), stopping, *averaging],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **{"max_epochs": 3} | options,
    )
    trainer.fit(module, *loaders)
    counts = trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped, stopping.wait_count
    return (
        module.epochs,
        whole_state(module, trainer.optimizers[0]),
        (counts, trainer.optimizers[0].param_groups[0]["lr"]),
    )


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return functools.cache(lambda **options: fit_usual(tmp_path_factory.mktemp("whole"), **options))


@pytest.mark.parametrize(
    ("step", "where", "options"),
    [
        (2, "step", {}),
        (6, "step", {"own_generator": True}),
        (7, "batch end", {}),
        (8, "validation", {}),
        (8, "epoch end", {}),
        (4, "step", {"every": 3}),
        (6, "step", {"val_check_interval": 2, "max_steps": 12}),
    ],
)
def test_a_usual_program_with_a_plain_loader_goes_on_exactly(tmp_path, uninterrupted, step, where, options):
    with pytest.raises(ZeroDivisionError):
        fit_usual(tmp_path / "run", failing(step, where), **options)
    assert unshard.open(tmp_path / "run").step == step
    assert_same_end(fit_usual(tmp_path / "run", **options), uninterrupted(**options))


@pytest.mark.parametrize("short", [{"max_epochs": 1}, {"max_steps": 6}, {"max_steps": 4, "every": 2}])
def test_a_finished_run_can_be_made_longer(tmp_path, uninterrupted, short):
    fit_usual(tmp_path / "run", **short)
    assert_same_end(fit_usual(tmp_path / "run"), uninterrupted())


def test_each_rank_s_metrics_come_back(tmp_path):
    def killed(module, hook):
        if module.global_step == 7:
            module.trainer.callbacks[0]._saver.wait()
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    wanted = on_ranks(2, lambda rank: fit(tmp_path / "whole"))
    on_ranks(2, lambda rank: fit(tmp_path / "run", killed, every=3), dying=[0, 1])
    assert unshard.open(tmp_path / "run").step == 6
    for found, whole in zip(on_ranks(2, lambda rank: fit(tmp_path / "run")), wanted):
        assert_same_end(found, whole)


def test_the_survivor_of_a_dead_rank_saves(tmp_path):
    def killed(module, hook):
        if (module.global_step, module.global_rank) == (2, 0):
            os.kill(os.getpid(), signal.SIGKILL)

    def work(rank):
        with pytest.raises(RuntimeError):
            fit(tmp_path, killed)

    on_ranks(2, work, dying=[0])
    assert unshard.open(tmp_path).step == 2
    assert fit(tmp_path)[2] == 3 * BATCHES


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3), (2, 1)])
def test_metrics_are_merged_at_another_world_size(tmp_path, before, after):
    def first(rank):
        module = Module()
        for batch in Loader():
            module.measure(*batch)
        with Checkpointer(tmp_path) as saver:
            saver.save(1, module)
        return module.results()

    def second(rank):
        module = Module()
        Checkpointer(tmp_path).resume(module)
        return module.results()

    wanted = on_ranks(before, first)[0]
    assert on_ranks(after, second) == [wanted] * after
