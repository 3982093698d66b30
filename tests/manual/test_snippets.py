"""The manual's shell, C and C++. tests/python runs its Python, and tests/install its CMake.

Most commands need a GPU, a cluster or an image, so they are held against the programs' own lists of options.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from pages import ROOT, blocks

COMMANDS = Path(os.environ.get("MOEFERRY_BIN", ROOT / "build/dev/bin/moeferry")).parent


def run(*command, **options):
    env = os.environ | {"PATH": f"{COMMANDS}:{os.environ['PATH']}"}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300, **options)


def shell_lines():
    for page, text in blocks("sh", "dockerfile"):
        for line in text.replace("\\\n", " ").splitlines():
            if not line.startswith("COPY"):
                yield page, shlex.split(line, comments=True)


def test_shell_blocks_parse():
    for page, text in blocks("sh"):
        done = run("bash", "-n", input=text)
        assert done.returncode == 0, f"{page}: {done.stderr}"


def test_commands_have_the_options_that_are_shown():
    checked = 0
    for page, words in shell_lines():
        program = next((word for word in words if word in ("moeferry", "moeferry-doctor")), None)
        if program is None or words[0] == "pip":
            continue
        arguments = words[words.index(program) + 1 :]
        command = [program]
        usage = run(*command, "--help").stdout
        while arguments and re.fullmatch("[a-z]+", arguments[0]):
            assert re.search(rf"^  {arguments[0]} ", usage, re.M), (page, words)
            command.append(arguments.pop(0))
            usage = run(*command, "--help").stdout
        for word in arguments[: arguments.index("--")] if "--" in arguments else arguments:
            assert not word.startswith("--") or word.split("=")[0] in re.findall(r"--[\w-]+", usage), (
                page,
                word,
            )
        checked += 1
    assert checked > 5


def test_make_has_the_targets_that_are_shown():
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    targets = set(re.findall(r"(?:^|`)make ([a-z-]+)(?:`|$|  )", manual, re.M))
    assert "demo" in targets
    done = run("make", "--dry-run", *targets)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("page", "text"), blocks("console"), ids=lambda value: value if value.endswith(".md") else ""
)
def test_a_transcript_shows_what_is_printed(page, text):
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M):
        printed = run("bash", "-c", command).stdout
        assert re.search(".*".join(map(re.escape, shown.split("...\n"))), printed, re.S), printed


@pytest.mark.parametrize(
    ("page", "text"), blocks("c", "cpp"), ids=lambda value: value if value.endswith(".md") else ""
)
def test_c_and_cxx_compile(page, text):
    if "int main(" not in text:
        includes = re.findall(r"^#include .*\n", text, re.M)
        text = "".join(includes) + "void fragment() {\n" + re.sub(r"(?m)^#include .*", "", text) + "\n}\n"
    flags = ["-std=c++20", "-fsyntax-only", "-Iinclude", "-DOMPI_SKIP_MPICXX"]
    done = run("mpicxx", *flags, "-include", "tests/manual/snippet_context.hpp", "-xc++", "-", input=text)
    assert done.returncode == 0, done.stderr
