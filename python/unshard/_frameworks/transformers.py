"""The private API of transformers that the Trainer adapter and `load_into` use."""

from collections.abc import Iterable
from typing import Any

import transformers

from .checks import require_api, require_version

# If one of these were renamed, the adapter's own would never be called, and a resume would leave something out.
OVERRIDDEN = (
    "_load_best_model()",
    "_load_callback_state()",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler(checkpoint)",
    "_load_rng_state(checkpoint)",
    "_save_checkpoint",
)
TRAINER = (
    "_train_batch_size",
    "callback_handler.callbacks",
    "current_flos",
    "hp_search_backend",
    "is_deepspeed_enabled",
    "state.stateful_callbacks",
)
MODEL = ("_auto_class", "_hf_peft_config_loaded")
PACKAGE = ("dynamic_module_utils.custom_object_save(model, folder, config=)", "trainer_callback.ExportableState")
# `load_into` uses these. Without one, it reports the names or the buffers that it cannot place.
IF_PRESENT = (
    "_checkpoint_conversion_mapping",
    "_fix_state_dict_key_on_load",
    "_init_weights",
    "_keys_to_ignore_on_load_unexpected",
    "all_tied_weights_keys",
    "rope_init_fn",
)


def check_version() -> None:
    require_version("transformers", transformers.__version__)


def check_trainer(trainer: Any, parent: Any) -> None:
    """`parent` is the adapter's `super()`."""
    _require(parent, OVERRIDDEN)
    _require(trainer, TRAINER)
    _require(transformers, PACKAGE)
    _require(transformers.PreTrainedModel, MODEL)


def _require(owner: Any, uses: Iterable[str]) -> None:
    require_api("transformers", transformers.__version__, owner, uses)
