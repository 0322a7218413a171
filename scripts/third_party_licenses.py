"""Prints the licences of the crates that are compiled into a release, as most of them require. Takes Rust's target."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

NOTICES = ("LICENSE", "LICENCE", "NOTICE", "COPYRIGHT")


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


target = sys.argv[1]
tree = cargo("tree", "--workspace", "--edges=normal,no-proc-macro", "--prefix=none", f"--target={target}")
linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
crates_of_text: defaultdict[str, set[str]] = defaultdict(set)

print("unshard is built with these crates. Their licences and notices follow the list.\n")
for crate in json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={target}"))["packages"]:
    name = f"{crate['name']} v{crate['version']}"
    # Our own crates have no source but their path.
    if name in linked and crate["source"]:
        print(f"{name}: {crate['license']}")
        # At any depth, as a crate may hold a C library with a licence of its own.
        for file in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
            if file.is_file() and file.name.upper().startswith(NOTICES):
                crates_of_text[file.read_text(encoding="utf-8").strip()].add(name)

for text, names in crates_of_text.items():
    print(f"\n{'=' * 80}\n{', '.join(sorted(names))}\n\n{text}")
