"""The private API of torchmetrics that the package uses."""

import sys
from collections.abc import Iterable
from typing import Any

from .checks import require_api

METRIC = ("_cache", "_defaults", "_is_synced", "_reductions", "_update_count")
COLLECTION = ("_compute_groups_create_state_ref(copy=)", "_groups_checked")


def check_modules(modules: Iterable[Any]) -> None:
    package = sys.modules.get("torchmetrics")
    if package is None:
        return
    for module in modules:
        if isinstance(module, package.Metric):
            require_api("torchmetrics", package.__version__, module, METRIC)
        elif isinstance(module, package.MetricCollection):
            require_api("torchmetrics", package.__version__, module, COLLECTION)
