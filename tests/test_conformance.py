"""Every fixture does what its `must` says. A new format joins by adding its folder to FAMILIES."""

import os
from pathlib import Path

import conformance
import pytest
from support import FIXTURES

FAMILIES = ["deepspeed", "pytorch"]
ROOTS = [FIXTURES, *map(Path, filter(None, [os.environ.get("UNSHARD_MORE_FIXTURES")]))]
CASES = [case for root in ROOTS for family in FAMILIES for case in sorted((root / family).iterdir())]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, out):
    conformance.check(case, out)
