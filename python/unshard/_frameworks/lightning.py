"""The private API of Lightning that the callback uses. Lightning's loops are private as a whole."""

import contextlib
import importlib
import sys
from functools import partial
from typing import Any

from .checks import require_api, require_version

# Lightning is published under two names, and each package has classes of its own.
NAMES = ("lightning.pytorch", "pytorch_lightning")
TRAINER = (
    "_checkpoint_connector._get_loops_state_dict()",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.restore_callbacks()",
    "_checkpoint_connector.restore_datamodule()",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_logger_connector.epoch_end_reached()",
    "fit_loop._combined_loader",
    "fit_loop._restarting",
    "fit_loop.epoch_loop._num_ready_batches_reached()",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.advance(fetcher)",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.batch_progress.total.completed",
    "fit_loop.epoch_loop.batch_progress.total.processed",
    "fit_loop.epoch_loop.batch_progress.total.started",
    "fit_loop.epoch_loop.done",
    "fit_loop.epoch_loop.on_advance_end(fetcher)",
    "fit_loop.epoch_loop.on_run_start(fetcher)",
    "fit_loop.epoch_loop.restarting",
    "fit_loop.epoch_loop.run(fetcher)",
    "fit_loop.epoch_loop.val_loop.run()",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_progress.increment_completed()",
    "fit_loop.epoch_progress.increment_processed()",
    "fit_loop.on_advance_end()",
    "fit_loop.on_run_end()",
)
TRAINER_SINCE_2_5 = ("fit_loop.epoch_loop.on_iteration_done()",)
TRAINER_IN_2_4 = (
    "fit_loop.epoch_progress.load_state_dict(state)",
    "fit_loop.on_advance_start()",
    "fit_loop.setup_data()",
)
PACKAGE = (
    "loops.fetchers._PrefetchDataFetcher()",
    "trainer.connectors.logger_connector.result._Metadata(fx=, name=, prog_bar=, logger=, on_step=, on_epoch=, "
    "add_dataloader_idx=, metric_attribute=, reduce_fx=)",
    "trainer.connectors.logger_connector.result._ResultMetric(metadata, is_tensor)",
    "trainer.connectors.logger_connector.result._Sync(fn=, _should=, rank_zero_only=)",
    "utilities.exceptions.SIGTERMException",
)
PACKAGE_IN_2_4 = ("loops.fit_loop._set_sampler_epoch(loader, epoch)",)
FETCHER = ("batches", "fetched")
LOGGED_VALUE = ("_defaults", "_update_count", "has_reset", "meta.sync.group", "meta.sync.should")
IF_PRESENT = ("_swap_models",)


def import_packages() -> list[Any]:
    """Those that the program may use: the ones that it has imported, or else all that are installed."""
    packages = _imported()
    if not packages:
        for name in NAMES:
            with contextlib.suppress(ImportError):
                packages.append(importlib.import_module(name))
    # With none, importing again raises the reason.
    packages = packages or [importlib.import_module(NAMES[0])]
    require_version(_distribution(packages[0]), packages[0].__version__)
    return packages


def package_of(trainer: Any) -> Any:
    return next(package for package in _imported() if isinstance(trainer, package.Trainer))


def is_2_4(pl: Any) -> bool:
    """That version starts an epoch anew when it resumes in it."""
    return bool(pl.__version__.startswith("2.4."))


def check_trainer(pl: Any, trainer: Any) -> None:
    require_version(_distribution(pl), pl.__version__)
    require = partial(require_api, _distribution(pl), pl.__version__)
    require(trainer, TRAINER + (TRAINER_IN_2_4 if is_2_4(pl) else TRAINER_SINCE_2_5))
    require(pl, PACKAGE + (PACKAGE_IN_2_4 if is_2_4(pl) else ()))
    require(pl.loops.fetchers._PrefetchDataFetcher(), FETCHER)
    kinds = pl.trainer.connectors.logger_connector.result
    settings = kinds._Metadata(fx="training_step", name="loss")
    settings.sync = kinds._Sync()
    require(kinds._ResultMetric(settings, True), LOGGED_VALUE)


def _imported() -> list[Any]:
    return [sys.modules[name] for name in NAMES if name in sys.modules]


def _distribution(pl: Any) -> str:
    return str(pl.__name__.partition(".")[0])
