"""The shape of the source tree. import-linter holds the layers."""

import ast
import graphlib
import tomllib
from collections import Counter

import aiohttp.connector
import aiohttp.web_protocol
import grimp
from aiohttp import StreamReader, web

from tests.support.programs import ROOT

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
SOURCES = [*(ROOT / "ce_gateway").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
INTERNALS = {
    ROOT / "ce_gateway" / "proxy" / "http1" / name
    for name in ("connection.py", "connector.py", "receiver.py")
}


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


def private_names(files):
    """Names that start with one underscore, and that the files use but do not define."""
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {name.name for n in nodes if isinstance(n, ast.ImportFrom) for name in n.names}
    defined = {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    defined |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    return {name for name in used - defined if name[0] == "_" and name[1] != "_"}


def aiohttps_private_names():
    classes = (web.RequestHandler, web.Server, web.Response, StreamReader, aiohttp.TCPConnector)
    names = set(vars(aiohttp.web_protocol))
    for kind in (base for each in classes for base in each.__mro__):
        code = getattr(vars(kind).get("__init__"), "__code__", None)
        names |= {*vars(kind), *(code.co_names if code else ())}
    return names


def test_the_private_names_of_aiohttp_that_we_use_still_exist():
    used = private_names(INTERNALS) - {"_replace"} | {"_resolve_host"}
    assert len(used) > 15
    assert used - aiohttps_private_names() == set()


def test_three_files_alone_build_on_the_inside_of_aiohttp():
    def leans_on_it(node):
        if isinstance(node, ast.ClassDef):
            return any(
                "web.RequestHandler" in (name := ast.unparse(b)) or "Connector" in name
                for b in node.bases
            )
        from_aiohttp = isinstance(node, ast.ImportFrom) and node.module.startswith("aiohttp")
        return from_aiohttp and any(name.name.startswith("_") for name in node.names)

    trees = {file: ast.parse(file.read_text()) for file in SOURCES}
    assert {f for f, tree in trees.items() if any(map(leans_on_it, ast.walk(tree)))} == INTERNALS
