"""The undocumented API of PEFT that the Trainer adapter and `load_into` use."""

import sys
from collections.abc import Iterable
from typing import Any

from .checks import require_api, require_version

MODEL = ("create_or_update_model_card(folder)", "get_base_model()")
CONFIG = ("base_model_name_or_path", "inference_mode", "save_pretrained(folder, auto_mapping_dict=)", "task_type")
# The children under which PEFT keeps a module that it wraps.
IF_PRESENT = ("base_layer", "modules_to_save")


def check_modules(modules: Iterable[Any]) -> None:
    """Only a model with an adapter counts, as transformers imports PEFT wherever it is installed."""
    package = sys.modules.get("peft")
    if package is None:
        return
    for module in modules:
        configs = getattr(module, "peft_config", None)
        for config in configs.values() if isinstance(configs, dict) else ():
            require_version("peft", package.__version__)
            require_api("peft", package.__version__, config, CONFIG)
        if isinstance(module, package.PeftModel):
            require_api("peft", package.__version__, module, MODEL)
