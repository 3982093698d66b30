"""Fails if a folder of src/ includes a header from a layer that it must not know."""

import re
import sys
from pathlib import Path

MAY_INCLUDE = {
    "core": "",
    "group": "core",
    "protocol": "core",
    "memory": "core group",
    "net": "core group memory protocol",
    "cpu": "core protocol",
    "cuda": "core protocol memory",
    "exchange": "core group protocol memory net cpu cuda",
    "c_api": "core group exchange",
    "verify": "",
    "bench": "verify",
    "doctor": "",
    "cli": "bench verify doctor",
}


def main() -> int:
    source = Path(__file__).resolve().parent.parent / "src"
    faults = []
    for path in sorted(source.rglob("*.[ch]*")):
        layer = path.relative_to(source).parts[0]
        allowed = {layer, *MAY_INCLUDE[layer].split()} | (set() if layer == "doctor" else {"moeferry"})
        for used in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE):
            if used not in allowed:
                faults.append(f"{path.relative_to(source.parent)}: {layer} must not include from {used}")
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
