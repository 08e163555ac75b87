"""The shape of the source tree. import-linter holds the layers."""

import ast
import graphlib
import tomllib
from collections import Counter
from pathlib import Path

import aiohttp
import grimp
from aiohttp import StreamReader, web

from tests.support.programs import ROOT

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
SOURCES = [*(ROOT / "ce_gateway").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
INTERNALS = ROOT / "ce_gateway" / "proxy" / "aiohttp_internals.py"


def test_no_module_imports_itself_by_any_way_round():
    graph = grimp.build_graph(*PACKAGES["root_packages"], cache_dir=None)
    imports = {
        module: graph.find_modules_directly_imported_by(module)
        for module in graph.modules
        if not module.endswith(".hookspecs")
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_a_folder_can_be_taken_in_at_a_glance():
    counts = Counter(file.parent for file in SOURCES if not file.name.startswith("__"))
    assert {folder.name: count for folder, count in counts.items() if count > 15} == {}


def is_private(name):
    return name[0] == "_" and name[1] != "_"


def test_the_private_names_of_aiohttp_that_we_provide_are_still_asked_for():
    nodes = list(ast.walk(ast.parse(INTERNALS.read_text())))
    names = {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    theirs = "".join(file.read_text() for file in Path(aiohttp.__file__).parent.rglob("*.py"))
    assert len(private := set(filter(is_private, names))) == 5
    assert {name for name in private if f".{name}" not in theirs} == set()


def test_one_file_alone_builds_on_the_inside_of_aiohttp():
    def leans_on_it(node):
        if isinstance(node, ast.ClassDef):
            bases = " ".join(map(ast.unparse, node.bases))
            return any(
                name in bases for name in ("web.RequestHandler", "Connector", "BaseProtocol")
            )
        if isinstance(node, ast.Attribute):
            return is_private(node.attr) and node.attr in theirs and ast.unparse(node.value) in kept
        from_aiohttp = isinstance(node, ast.ImportFrom) and node.module.startswith("aiohttp")
        return from_aiohttp and any(name.name.startswith("_") for name in node.names)

    theirs = {*StreamReader.__slots__, *web.RequestHandler.__slots__}
    kept = ("self.body", "body", "payload", "self._parser", "parser", "request", "response")
    trees = {file: ast.parse(file.read_text()) for file in SOURCES}
    assert {f for f, tree in trees.items() if any(map(leans_on_it, ast.walk(tree)))} == {INTERNALS}
