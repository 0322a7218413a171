"""The lowest supported versions, and the checks of the frameworks' private API."""

import ast
import importlib
import re
import runpy
import sys
import tomllib
import types

import lightning
import peft
import pytest
import torch
import torchmetrics
import transformers
from support import ROOT, source_of
from training import on_ranks

import unshard
from unshard._frameworks.checks import LOWEST, require_api, require_version
from unshard.lightning import CheckpointCallback
from unshard.torch import Checkpointer
from unshard.transformers import Trainer

PACKAGE = ROOT / "python" / "unshard"
FLOORS = {name.replace("_", "-"): f"{major}.{minor}" for name, (major, minor) in LOWEST.items()}
# Of `os`, and of named tuples.
NOT_A_FRAMEWORK_S = {"_exit", "_make", "_replace"}


def test_the_extras_the_oldest_environment_and_the_docs_have_the_same_floors():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    declared = {re.fullmatch(r"(\w+)(?:\[\w+\])?>=(.+)", each).groups() for extra in extras.values() for each in extra}
    assert declared == FLOORS.items() - {("pytorch-lightning", FLOORS["lightning"])}
    for file in ("requirements-oldest.in", "requirements-oldest.txt"):
        pinned = re.findall(r"^([\w-]+)==(\d+\.\d+)", (ROOT / "tests" / file).read_text(), re.MULTILINE)
        assert FLOORS.items() <= set(pinned)
    stated = re.findall(r"^\| `([\w-]+)` \| (\d+\.\d+) \|", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    assert dict(stated) == FLOORS


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("torch", "2.6.0+cu124"),
        ("torch", "2.6.0a0+ecf3bae40a.nv25.01"),
        ("torch", "2.10.0.dev20251001"),
        ("transformers", "4.57.0.dev0"),
        ("transformers", "5.0.0rc1"),
        ("lightning", "2.5.0.post0"),
    ],
)
def test_real_version_strings_are_compared_by_number(package, version):
    require_version(package, version)
    with pytest.raises(unshard.Error, match=re.escape(f"found 1{version[1:]}")):
        require_version(package, f"1{version[1:]}")


@pytest.mark.parametrize(
    ("adapter", "framework", "version", "message"),
    [
        ("torch", "torch", "2.5.1+cu121", "torch 2.6"),
        ("dcp", "torch", "2.5.1+cu121", "torch 2.6"),
        ("transformers", "transformers", "4.56.2", "transformers 4.57"),
        ("lightning", "lightning.pytorch", "2.3.3", "lightning 2.4"),
        ("lightning", "pytorch_lightning", "2.3.3", "pytorch_lightning 2.4"),
    ],
)
def test_an_old_framework_is_refused_at_import(monkeypatch, adapter, framework, version, message):
    monkeypatch.setattr(importlib.import_module(framework), "__version__", version)
    if framework == "pytorch_lightning":
        monkeypatch.delitem(sys.modules, "lightning.pytorch")
    for name in [name for name in sys.modules if name.partition(".")[0] == "unshard" and name != "unshard._native"]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=f"needs {message} or later, and found {re.escape(version)}\nhint: upgrade"):
        importlib.import_module(f"unshard.{adapter}")


def test_a_method_whose_arguments_changed_counts_as_missing():
    owner = types.SimpleNamespace(loop=types.SimpleNamespace(run=lambda fetcher, fast=False: None))
    require_api("acme", "1.0", owner, ["loop", "loop.run(fetcher)", "loop.run(fetcher, fast=)"])
    with pytest.raises(unshard.Error, match=r"acme 1.0 lacks `loop.run\(\)`, `loop.run\(a, slow=\)`, `loop.stop`,"):
        require_api("acme", "1.0", owner, ["loop.run()", "loop.run(a, slow=)", "loop.stop"])


def test_what_only_a_resume_needs_of_torch_is_checked_at_import(monkeypatch):
    monkeypatch.delattr(torch.nn.Module, "_load_from_state_dict")
    with pytest.raises(unshard.Error, match="Module in torch .* lacks `_load_from_state_dict"):
        runpy.run_path(str(PACKAGE / "_frameworks/torch.py"), run_name="unshard._frameworks.again")


@pytest.mark.parametrize(
    ("make", "name"), [(torchmetrics.SumMetric, "_reductions"), (lambda: torch.nn.LSTM(1, 1), "_flat_weight_refs")]
)
def test_what_only_a_resume_needs_of_a_module_is_checked_before_the_first_save(tmp_path, make, name):
    model = torch.nn.Sequential(make())
    delattr(model[0], name)
    with Checkpointer(tmp_path) as saver, pytest.raises(unshard.Error, match=f"lacks `{name}`"):
        saver.save(1, model)
    assert not list(tmp_path.glob("step-*"))


def test_what_only_a_resume_needs_of_lightning_is_checked_before_the_first_step(tmp_path, monkeypatch):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            raise AssertionError("it began to train")

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])

    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, callbacks=CheckpointCallback(tmp_path), logger=False, enable_checkpointing=False
    )
    monkeypatch.delattr(lightning.pytorch.trainer.connectors.logger_connector.result, "_Sync")
    with pytest.raises(unshard.Error, match="in lightning .* lacks `.*result._Sync"):
        trainer.fit(Module(), [1])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["renamed", "old PEFT", "old PEFT that is not used"])
def test_the_trainer_checks_before_the_first_step(tmp_path, monkeypatch, fault):
    model = transformers.OPTForCausalLM.from_pretrained(source_of("pytorch/hf-seed-opt-base"))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(peft, "__version__", "0.16.0")
    if fault == "renamed":
        monkeypatch.delattr(transformers.Trainer, "_load_rng_state")
        message = "Trainer in transformers .* lacks `_load_rng_state"
    elif fault == "old PEFT":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        message = "needs peft 0.17 or later"
    else:
        # The Trainer's own complaint, which comes after the checks.
        message = "train_dataset"

    def work(rank):
        trainer = Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
        with pytest.raises((unshard.Error, ValueError), match=message):
            trainer.train()

    on_ranks(1, work)


def private_names(tree):
    """Those that the code defines, and those that it asks of an object other than `self`."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store(), attr=name):
                defined.add(name)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                used.add(f"super.{name}")
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.AnnAssign(target=ast.Name(id=name)):
                defined.add(name)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)
    return defined, used


def test_every_private_name_of_a_framework_is_listed():
    lists = list((PACKAGE / "_frameworks").glob("*.py"))
    listed = set(re.findall(r"\w+", " ".join(file.read_text() for file in lists)))
    found = [private_names(ast.parse(file.read_text())) for file in PACKAGE.rglob("*.py") if file not in lists]
    defined, used = (set().union(*sets) for sets in zip(*found))
    foreign = {name.removeprefix("super.") for name in used - defined}
    private = {name for name in foreign if re.match("_[A-Za-z]", name)}
    assert {"_local_tensor", "_load_rng_state", "_checkpoint_connector"} <= private
    assert private - listed == NOT_A_FRAMEWORK_S
