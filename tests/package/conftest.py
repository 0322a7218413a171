import os

from support import ROOT

# For the programs that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests")])
