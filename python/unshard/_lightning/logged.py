"""What `self.log` has gathered in this epoch. Lightning also needs it to reset the logged metrics at the end."""

import sys
from typing import Any

from torch import nn

SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


def capture(trainer: Any) -> dict[str, Any]:
    """Not through `trainer.callback_metrics`, which can compute, and so start a collective."""
    running = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        if meta.on_epoch and not result.has_reset and meta.sync.group is None:
            running[key] = {
                "settings": {name: getattr(meta, name) for name in SETTINGS} | {"reduce_fx": meta.reduce_fx.__name__},
                "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
                # There are none where a metric object was logged.
                "sums": {name: getattr(result, name).detach().clone() for name in result._defaults},
            }
    return {"running": running, "latest": dict(trainer._logger_connector._callback_metrics)}


def restore(trainer: Any, module: nn.Module, saved: dict[str, Any]) -> None:
    results, device = trainer.fit_loop.epoch_loop._results, trainer.strategy.root_device
    kinds: Any = sys.modules[type(results).__module__]

    class Settings(kinds._Metadata):
        def __eq__(self, other: object) -> bool:
            """Lightning refuses a name that is logged in two ways, and the program may have been edited since."""
            return True

    children = dict(module.named_modules())
    for key, record in saved["running"].items():
        meta = Settings(**record["settings"])
        if record["sums"] or meta.metric_attribute in children:
            meta.sync = kinds._Sync(fn=trainer.strategy.reduce, **record["sync"])
            results[key] = result = kinds._ResultMetric(meta, bool(record["sums"]))
            vars(result).update(record["sums"] or {"value": children[meta.metric_attribute]}, _update_count=1)
            result.to(device)
    trainer._logger_connector._callback_metrics.update({name: v.to(device) for name, v in saved["latest"].items()})
    # Else the next batch would count as the epoch's first, which clears the sums.
    trainer._logger_connector._first_loop_iter = False


def forget(trainer: Any) -> None:
    """At the end of the epoch that was resumed, so that the next is logged as the program now says."""
    trainer.fit_loop.epoch_loop._results.clear()
