"""Fails if a folder includes or imports from one that it must not know."""

import ast
import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Folders of src/ and tools/, but for `moeferry`, the public headers, and `binding`, which is in python/.
# `text` is core/text.hpp, which joins the parts of a message: the tools may use it without the rest of core.
# So may the benchmark use `sm_limits`, to refuse a budget that it would report wrongly.
MAY_INCLUDE = {
    "moeferry": "",
    "text": "moeferry",
    "sm_limits": "",
    "core": "moeferry text",
    "system": "moeferry text core",
    "group": "moeferry text core system",
    "protocol": "moeferry core",
    "memory": "moeferry text core system group",
    "net": "moeferry text core system group memory protocol cuda",
    "cpu": "moeferry text core system protocol",
    "cuda": "moeferry text sm_limits core system protocol memory",
    "lifecycle": "moeferry text core system group protocol",
    "exchange": "moeferry text core system group protocol memory net cpu cuda lifecycle",
    "balance": "moeferry text core memory",
    "c_api": "moeferry text core system group exchange",
    "binding": "moeferry text core balance",
    "verify": "moeferry text",
    "launch": "moeferry text system verify",
    "bench": "moeferry text sm_limits verify launch",
    "doctor": "",
    "cli": "moeferry text verify launch bench doctor",
}

_APART = ("text", "sm_limits")

# Folders of src/protocol/, and the one file beside them.
PROTOCOL_MAY_INCLUDE = {
    "common": "",
    "intranode": "common",
    "internode": "common",
    "work.hpp": "common intranode internode",
}

# Folders of tools/doctor/.
DOCTOR_MAY_INCLUDE = {
    "base": "",
    "elf": "base",
    "env": "base",
    "log": "base",
    "loader": "base elf env",
    "libs": "base elf env loader",
    "node": "base env loader",
    "launch": "base env libs",
    "overlay": "base libs loader",
    "run": "base libs log node",
    "report": "base launch libs log node overlay run",
}

# What a Python package or module may import as it loads.
MAY_IMPORT = {
    "torch": "",
    "moeferry": "",
    "moeferry._torch": "moeferry torch",
    "moeferry.deep_ep": "moeferry moeferry._torch torch",
    "moeferry.transformers": "moeferry moeferry._torch torch",
    "deep_ep": "moeferry moeferry.deep_ep torch",
    "moeferry.bench": "moeferry moeferry.deep_ep deep_ep torch",
    "moeferry.balance": "moeferry moeferry.bench",
}
# Any may import these inside a function, which keeps PyTorch optional.
OPTIONAL = {"torch", "moeferry._torch"}


def refusals(table: dict[str, str], path: Path, layer: str, used: set[str]) -> Iterator[str]:
    if layer not in table:
        yield f"{path.relative_to(ROOT)}: {layer} is not listed in scripts/check_layers.py"
        return
    for other in sorted(used - {layer, *table[layer].split()}):
        yield f"{path.relative_to(ROOT)}: {layer} must not depend on {other}"


def include_faults() -> Iterator[str]:
    for top in ("include", "src", "tools", "python"):
        for path in sorted((ROOT / top).rglob("*")):
            if path.suffix not in (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"):
                continue
            folders = path.relative_to(ROOT / top).parts
            ours = re.findall(r'^\s*#\s*include (?:"|<(?=moeferry/))([\w.]+)/(\w*)', path.read_text(), re.M)
            layers = {second if first == "core" and second in _APART else first for first, second in ours}
            yield from refusals(MAY_INCLUDE, path, folders[0], layers)
            if folders[0] == "protocol":
                inner = {second for first, second in ours if first == "protocol"}
                yield from refusals(PROTOCOL_MAY_INCLUDE, path, folders[1], inner)
            if folders[0] == "doctor":
                yield from refusals(DOCTOR_MAY_INCLUDE, path, folders[1], {second for _, second in ours})


def package_of(module: str) -> str | None:
    return max((name for name in MAY_IMPORT if f"{module}.".startswith(f"{name}.")), key=len, default=None)


def imports(node: ast.AST, deferred: bool = False) -> Iterator[tuple[str, bool]]:
    """Each imported name, and whether it is imported later than its importer, or never."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, deferred) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        yield from ((f"{node.module}.{alias.name}", deferred) for alias in node.names)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from imports(child, deferred or is_for_types or isinstance(node, ast.FunctionDef))


def import_faults() -> Iterator[str]:
    for top in (ROOT / "python", ROOT / "packages/deep_ep"):
        for path in sorted(top.rglob("*.py")):
            layer = package_of(".".join(path.relative_to(top).with_suffix("").parts))
            used = {
                package
                for name, deferred in imports(ast.parse(path.read_text()))
                if (package := package_of(name)) and not (deferred and package in OPTIONAL)
            }
            if layer:
                yield from refusals(MAY_IMPORT, path, layer, used)


def python_modules() -> dict[str, Path]:
    modules = {}
    for top in (ROOT / "python", ROOT / "packages/deep_ep"):
        for path in sorted(top.rglob("*.py*")):
            if path.suffix in (".py", ".pyi"):
                name = ".".join(path.relative_to(top).with_suffix("").parts)
                modules[name.removesuffix(".__init__")] = path
    return modules


def import_cycle_faults() -> Iterator[str]:
    """An import inside a function or under TYPE_CHECKING counts too, since it only hides a cycle."""
    modules, used = python_modules(), {}
    for module, path in modules.items():
        names = (name for name, _ in imports(ast.parse(path.read_text())))
        # In `from a import b`, b is a module or a member of a.
        used[module] = {name if name in modules else name.rpartition(".")[0] for name in names} & set(modules)
    try:
        TopologicalSorter(used).prepare()
    except CycleError as error:
        _, cycle = error.args
        yield f"Python modules import each other: {' imports '.join(reversed(cycle))}"


def main() -> int:
    for table in (MAY_INCLUDE, PROTOCOL_MAY_INCLUDE, DOCTOR_MAY_INCLUDE, MAY_IMPORT):
        TopologicalSorter(
            {layer: used.split() for layer, used in table.items()}
        ).prepare()  # Refuses a cycle.
    faults = [*include_faults(), *import_faults(), *import_cycle_faults()]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
