"""Imports point one way, as docs/architecture.md says."""

import ast

from support import TOP

LAYERS = ["formats", "decode", "reading", "sources", "report", "run", "commands", "recipes", "_api"]
LAYERS += ["__init__", "cli", "__main__"]


def layer(module):
    name = (*module.split("."), "__init__")[1]
    return LAYERS.index(name) if name in LAYERS else -1


def test_no_module_imports_from_above():
    upward, seen = [], 0
    for path in TOP.glob("convert/**/*.py"):
        module = ".".join(path.relative_to(TOP).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("convert"):
                targets = [f"{node.module}.{alias.name}" for alias in node.names]
                upward += [(module, target) for target in targets if layer(target) > layer(module)]
                seen += 1
    assert seen > 100
    assert not upward
