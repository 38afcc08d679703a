"""The package's parts import only downwards, and one of them touches torch's private modules."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "dtensor_explore"
PAGE = (ROOT / "docs" / "architecture.md").read_text()
ROWS = re.findall(r"^\| (`[\w./`, ]+`) \|", PAGE.split("##")[0], re.MULTILINE)
LAYERS = [name for row in ROWS for name in re.findall(r"`(\w+)", row)]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported(module):
    """Our modules that it imports anywhere, inside functions too."""
    checks = [n for n in MODULES[module].body if ast.unparse(n).startswith("if TYPE_CHECKING")]
    only_for_types = {node for check in checks for node in ast.walk(check)}
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level and node not in only_for_types:
            base = [*module.split(".")[: -node.level], *filter(None, [node.module])]
            names = [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)]
            yield from filter(MODULES.__contains__, names)


def test_no_import_circle():
    graph = {module: set(imported(module)) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
    assert "explorer" in graph["__init__"]


def test_each_part_imports_only_those_before_it():
    def height(module):
        part = module.split(".")[0]
        return len(LAYERS) if part.startswith("__") else LAYERS.index(part)

    upwards = [(a, b) for a in MODULES for b in imported(a) if height(b) > height(a)]
    assert upwards == []


@pytest.mark.parametrize("part", ["truth", "compare", "placements"])
def test_ground_truth_knows_nothing_of_dtensors_rules(part):
    used = {b for a in MODULES if a.startswith(part) for b in imported(a)}
    assert not used & {f"torchapi.{name}" for name in ("registry", "private", "hooks")}


def test_private_torch_stays_in_one_part():
    def dotted(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    users = {
        module.split(".")[0]
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if any(re.match(r"torch(?!\.ops)(\.\w+)*\._[a-zA-Z]", name) for name in dotted(node))
    }
    assert users == {"torchapi"}
