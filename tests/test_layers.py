"""The structure that docs/architecture.md describes."""

import ast
import graphlib
import re

import pytest
from support import TOP

LAYOUT = (TOP / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
# Each row imports only from itself and from the rows below it.
LAYERS = [set(re.findall(r"`(\w+)`", row.split(" | ")[0])) for row in LAYOUT.splitlines()[2:]]
MODULES = {
    ".".join(path.relative_to(TOP).with_suffix("").parts): path
    for path in TOP.glob("convert/**/*.py")
}


def trees():
    """One at a time. Together they take 80 MB, which each fork of any other test would copy."""
    return ((module, ast.parse(path.read_text())) for module, path in MODULES.items())


def depth(module):
    package = (*module.split("."), "")[1]
    is_module = any(name.split(".")[1] == package for name in MODULES)
    return next(
        at for at, row in enumerate(LAYERS) if (package if is_module else "__init__") in row
    )


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.split(".")[0] == "convert")


def upward(module, tree):
    return [(module, target) for target in imported(tree) if depth(target) < depth(module)]


def test_the_table_names_each_package_once():
    packages = {module.split(".")[1] for module in MODULES}
    assert sorted(name for row in LAYERS for name in row) == sorted(packages)


def test_no_module_imports_from_above():
    assert not [found for module, tree in trees() for found in upward(module, tree)]


def test_no_modules_import_each_other():
    """Imports inside functions count too."""

    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: set(map(module_of, imported(tree))) for module, tree in trees()}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "line",
    [
        "import convert.run.machine",
        "from convert import run",
        "import convert",
        "from convert import Job",
    ],
)
def test_each_way_of_importing_is_seen(line):
    assert upward("convert.formats.base", ast.parse(f"def f():\n    {line}"))


def test_every_module_and_public_class_says_what_it_is_for():
    silent = []
    for module, tree in trees():
        silent += [] if ast.get_docstring(tree) else [module]
        classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
        silent += [
            (module, c.name) for c in classes if c.name[0] != "_" and not ast.get_docstring(c)
        ]
    assert not silent
