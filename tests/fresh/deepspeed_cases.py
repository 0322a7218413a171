"""Cases for tests/fixtures/make/deepspeed/make.py, with shapes and settings that no fixture has."""

from cases import ALL, case

ODD = dict(seed=5, steps=2, vocab=37, dim=11, hidden=19, layers=3)
SHUFFLED = {"round_robin_gradients": True, "parameter_alignment": True}

CASES = [
    case("zero2", "", 2, "bf16", 5, zero=SHUFFLED, **ODD, **ALL),
    case("zero3", "", 3, "fp16", 5, zero={"sub_group_size": 70}, **ODD, **ALL),
    case("zero0", "", 0, "fp16", 1, **ODD, **ALL),
    case("moe", "", 2, "bf16", 3, kind="moe", ep=3, experts=12, zero={"round_robin_gradients": True}, **ODD),
    case("moe-zero0", "", 0, "fp32", 2, kind="moe", ep=2, experts=6, **ODD),
    case("pipe", "", 1, "bf16", 2, kind="pipe", pp=2, tied=True, **ODD),
    case("pipe-zero0", "", 0, "bf16", 2, kind="pipe", pp=2, tied=True, **ODD),
    case("universal", "", 3, "bf16", 2, universal=True, zero={"sub_group_size": 70}, **ODD),
]
