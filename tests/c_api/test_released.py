"""What a release has declared must stay as it is.

To record a new release: python test_released.py > released.txt
"""

import re
from pathlib import Path

HERE = Path(__file__).resolve().parent


def declarations():
    text = (HERE.parents[1] / "include/moeferry/moeferry.h").read_text()
    text = " ".join(re.sub(r"/\*.*?\*/|^#[^\n]*|^extern \"C\" \{", "", text, flags=re.S | re.M).split())
    found = re.findall(r"(?:typedef|enum|MOEFERRY_API)[^;{]*(?:\{[^}]*\}[^;]*)?;", text)
    return [declaration.removeprefix("MOEFERRY_API ") for declaration in found]


def test_released_declarations_have_only_grown_at_their_ends():
    present = "\n".join(declarations())
    released = (HERE / "released.txt").read_text().splitlines()
    assert released
    for declaration in released:
        head, brace, tail = declaration.partition(" }")
        growth = ""
        if "{ size_t size;" in head:
            growth = "[^}]*"
        elif "enum " in head:
            growth = "(,[^}]*)?"
        assert re.search(f"^{re.escape(head)}{growth}{re.escape(brace + tail)}$", present, re.M), declaration


if __name__ == "__main__":
    print(*declarations(), sep="\n")
