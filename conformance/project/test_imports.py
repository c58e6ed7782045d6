"""No test module is a library, no folder of tests hides a package, and no imports form a cycle."""

import ast
import graphlib
import importlib.metadata
import importlib.util
import sys

import pytest

from support.paths import ROOT


def modules_in(folder):
    """The path of each module, by its dotted name. A package's name ends in __init__."""
    root = ROOT / folder
    return {".".join(p.relative_to(root).with_suffix("").parts): p for p in root.rglob("*.py")}


def imports_of(module, statements):
    """Each (package, name) that is imported. The name may be a submodule's."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name.rpartition(".")[::2] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(source, module.rpartition(".")[0])
            yield from ((source, alias.name) for alias in node.names)


def test_nothing_imports_a_test_module():
    found = [
        f"{module} imports {name} from {source}"
        for module, path in modules_in("conformance").items()
        for source, name in imports_of(module, ast.parse(path.read_text("utf-8")).body)
        if ".test_" in f".{source}.{name}"
    ]
    assert found == []


def test_no_folder_of_tests_hides_a_package():
    folders = {module.partition(".")[0] for module in modules_in("conformance")}
    taken = {*importlib.metadata.packages_distributions(), *sys.stdlib_module_names}
    assert folders & taken <= {"conftest"}


def test_the_packages_have_no_import_cycles():
    """Imports inside a function, or only for the type checker, are not counted."""
    paths = modules_in("spec") | modules_in("bindings")
    graph = {}
    for module, path in paths.items():
        graph[module] = set()
        for source, name in imports_of(module, ast.parse(path.read_text("utf-8")).body):
            whole = f"{source}.{name}".lstrip(".")
            candidates = whole, f"{whole}.__init__", source, f"{source}.__init__"
            graph[module].add(next(filter(paths.get, candidates), None))
    assert "blockquant.casts" in graph["blockquant.__init__"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
