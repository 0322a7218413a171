"""The private API of torch that the package uses. Importing this checks the version, and what every model needs."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from .checks import require_api, require_version

MODULE = (
    "_apply(function)",
    "_buffers",
    "_load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)",
    "_modules",
    "_non_persistent_buffers_set",
    "_parameters",
    "_save_to_state_dict(destination, prefix, keep_vars=)",
)
TENSOR = ("_version",)
DISTRIBUTED = ("distributed_c10d._get_default_store()",)
DTENSOR = ("_local_tensor", "_spec")
RECURRENT_MODULE = ("_flat_weight_refs", "_init_flat_weights()")
ZERO_OPTIMIZER = ("_overlap_with_ddp",)
IF_PRESENT = ("_optimizer_step_pre_hooks", "_StridedShard")


def check_modules(modules: Iterable[Any]) -> None:
    for module in modules:
        if isinstance(module, torch.nn.RNNBase):
            _require(module, RECURRENT_MODULE)
    # Importing it takes a second, and there can be none unless somebody has.
    if dtensor := getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None):
        _require(dtensor, DTENSOR)


def check_zero_optimizer(optimizer: Any) -> None:
    _require(optimizer, ZERO_OPTIMIZER)


def _require(owner: Any, uses: Iterable[str]) -> None:
    require_api("torch", torch.__version__, owner, uses)


require_version("torch", torch.__version__)
_require(torch.nn.Module(), MODULE)
_require(torch.Tensor, TENSOR)
if torch.distributed.is_available():
    _require(torch.distributed, DISTRIBUTED)
