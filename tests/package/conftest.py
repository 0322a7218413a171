import os
import subprocess

from support import ROOT

if "UNSHARD" not in os.environ:
    subprocess.run([ROOT / "scripts" / "build-extension"], check=True)
# For the programs that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests")])
