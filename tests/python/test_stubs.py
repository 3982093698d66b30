import ast
from pathlib import Path

import moeferry
from moeferry import _native


def declared(body):
    names = [
        node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_") for node in body
    ]
    return {name for name in names if not name.startswith("_")}


def public(thing):
    return {name for name in vars(thing) if not name.startswith("_")}


def test_the_stub_declares_what_the_module_has():
    stub = ast.parse((Path(moeferry.__file__).parent / "_native.pyi").read_text()).body
    assert declared(stub) == public(_native)
    for node in stub:
        if isinstance(node, ast.ClassDef):
            assert declared(node.body) == public(getattr(_native, node.name)), node.name
