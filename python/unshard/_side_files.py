"""What `save_pretrained` writes besides the weights. Calling it would gather them, which is a collective."""

import copy
import pathlib
import tempfile
from typing import Any

import transformers
from torch import nn

from . import _native
from ._paths import Location
from .torch._model import class_names, modules, own_class


def write(run: Location, model: nn.Module, tokenizer: Any) -> None:
    """Puts the files into the run folder, which may be in a bucket."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        _save_model_files(_outermost(model), folder)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            inside = "/".join([str(run), *file.parent.relative_to(folder).parts])
            _native.write_side_file(inside, file.name, file.read_bytes())


def configs(model: nn.Module) -> list[str]:
    """Changes when a config does, as when a callback sets the stop tokens."""
    outermost = _outermost(model)
    found = [getattr(outermost, name, None) for name in ("config", "generation_config", "peft_config")]
    return [repr(getattr(config, "__dict__", config)) for config in found]


def _outermost(model: nn.Module) -> nn.Module:
    """The model inside DDP and its kin."""
    unnamed = (module for prefix, module in modules(model) if not prefix)
    return next(
        (module for module in unnamed if class_names(module.__class__) & {"PreTrainedModel", "PeftModel"}), model
    )


def _save_model_files(model: Any, folder: pathlib.Path) -> None:
    if "PeftModel" in class_names(model.__class__):
        _save_adapter_configs(model, model.get_base_model(), folder)
        model.create_or_update_model_card(str(folder))
    elif isinstance(model, transformers.PreTrainedModel):
        if getattr(model, "_hf_peft_config_loaded", False):
            _save_adapter_configs(model, model, folder)
        else:
            _save_config(model, folder)
        if model.can_generate() and model.generation_config is not None:
            model.generation_config.save_pretrained(folder)
    elif hasattr(getattr(model, "config", None), "save_pretrained"):
        model.config.save_pretrained(folder)


def _save_config(model: Any, folder: pathlib.Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [own_class(model).__name__]
    if model._auto_class is not None:
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)


def _save_adapter_configs(model: Any, base: nn.Module, folder: pathlib.Path) -> None:
    """As PEFT does, any but the default adapter gets a folder of its own. A lone one counts as the default."""
    for name, live in model.peft_config.items():
        config = copy.deepcopy(live)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
        mapping = {"base_model_class": own_class(base).__name__, "parent_library": own_class(base).__module__}
        place = folder if name == "default" or len(model.peft_config) == 1 else folder / name
        config.save_pretrained(str(place), auto_mapping_dict=mapping if config.task_type is None else None)
