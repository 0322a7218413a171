"""What every reader must do with a case: a folder with `ckpt/`, `expected/` and `about.json`."""

import json

import torch
from safetensors.torch import load_file
from support import assert_same, read_weights, refusal, run, run_json


def check(case, out):
    facts = json.loads((case / "about.json").read_text())
    {"convert": converts, "refuse": is_refused, "inspect": is_only_inspected}[facts["must"]](case, facts, out)


def assert_weights(found, case, facts):
    wanted = load_file(case / "expected" / "weights.safetensors")
    assert_same(
        found, {name: tensor for name, tensor in wanted.items() if name not in facts.get("absent_from_ckpt", [])}
    )


def converts(case, facts, out):
    source, moments = case / facts["path"], case / "expected" / "optimizer.safetensors"
    run("convert", source, out, "--to", "safetensors", *["--optimizer"] * moments.exists())
    assert_weights(read_weights(out), case, facts)
    if moments.exists():
        assert_same(load_file(out / "optimizer.safetensors"), load_file(moments))

    run("convert", source, out.with_suffix(".pt"))
    assert_weights(torch.load(out.with_suffix(".pt"), weights_only=True), case, facts)

    inspection = run_json("inspect", source)
    assert_weights({tensor["name"]: read_weights(out)[tensor["name"]] for tensor in inspection["tensors"]}, case, facts)
    if "groups" in facts:
        assert_groups(inspection, facts)


def assert_groups(inspection, facts):
    groups = inspection["optimizer"]["groups"]
    assert (inspection["step"], inspection["world"], len(groups)) == (
        facts["step"],
        facts["world"],
        len(facts["groups"]),
    )
    for found, wanted in zip(groups, facts["groups"]):
        assert found["params"] == wanted["params"]
        if "hyperparameters" not in facts.get("caveat", ""):
            assert {**found["options"], "params": found["params"]}.items() >= wanted.items()


def is_refused(case, facts, out):
    error = refusal(case / facts["path"], out)
    assert "no file holds the range" in error or "no `.metadata`" in error


def is_only_inspected(case, facts, out):
    source, wanted = case / facts["path"], load_file(case / "expected" / "weights.safetensors")
    names = [tensor["name"] for tensor in run_json("inspect", source)["tensors"]]
    assert set(names) >= set(wanted)
    error = refusal(source, out)
    assert "--exclude" in error or "--key" in error
    way_on = ["--key", "."] if "--key" in error else [f"--exclude={name}" for name in names if name not in wanted]
    run("convert", source, out, *way_on)
    assert_same(read_weights(out), wanted)
