"""The rules of docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter

from tests.system.commands import ROOT

PACKAGE = ROOT / "lightning_diloco"
# A package may import those in later rows.
ROWS = [
    {"trainer", "fabric", "command", "outer_loop", "registration"},
    {"startup"},
    {"checkpoint", "tuning"},
    {"collective", "store"},
    {"engine"},
    {"weights"},
    {"algorithm", "replica"},
    {"storage", "comm"},
    {"patches", "tasks", "migrations", "names", "strategy_names", "random_state", "mistakes"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.glob("**/*.py")
    if path not in (PACKAGE / "__init__.py", PACKAGE / "pytorch_lightning.py")  # the two lists of public names
}


def imports(tree):
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names}
    return found


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def test_imports_point_one_way():
    graph = {name: imports(tree) for name, tree in MODULES.items()}
    TopologicalSorter(graph).prepare()  # raises on a cycle, also of imports for type checking
    for name, imported in graph.items():
        package = name.split(".")[1]
        row = next(index for index, packages in enumerate(ROWS) if package in packages)
        own = {other.split(".")[1] for other in imported if other.startswith("lightning_diloco.")}
        assert own <= {package}.union(*ROWS[row + 1 :]), name
        may_use_lightning = package in ("trainer", "fabric") or name == "lightning_diloco.command.check.link"
        assert may_use_lightning or not any(other.split(".")[0] == "lightning" for other in imported), name
        assert not any(other.split(".")[0] in ("pytorch_lightning", "lightning_fabric") for other in imported), name


def test_only_compat_touches_lightnings_private_parts():
    not_lightnings = {"_replace", "_popen", "_send_signal", "_exit", "_foreach_copy_", "_version"}
    for name, tree in MODULES.items():
        if name.startswith(("lightning_diloco.trainer.", "lightning_diloco.fabric.")) and ".compat" not in name:
            used = {node.attr for node in nodes(tree, ast.Attribute) if ast.unparse(node.value) != "self"}
            used |= {alias.name for node in nodes(tree, ast.ImportFrom) for alias in node.names}
            assert {word for word in used if word.startswith("_") and not word.endswith("__")} <= not_lightnings, name


def test_checks_for_lightnings_classes_cover_both_namespaces():
    for name, tree in MODULES.items():
        sources = [node for node in nodes(tree, ast.ImportFrom) if node.module.split(".")[0] == "lightning"]
        stock = {alias.asname or alias.name for node in sources for alias in node.names}
        for call in nodes(tree, ast.Call):
            if name.startswith("lightning_diloco.trainer.") and ast.unparse(call.func) in ("isinstance", "issubclass"):
                named = {node.id for node in nodes(call.args[1], ast.Name)}
                assert "in_both_namespaces" in named or not named & stock, f"{name}: {ast.unparse(call)}"


def modules_that_call(name):
    calls = ((module, call) for module, tree in MODULES.items() for call in nodes(tree, ast.Call))
    return {module.removeprefix("lightning_diloco.") for module, call in calls if ast.unparse(call.func) == name}


def test_every_patch_is_in_the_table():
    for name, tree in MODULES.items():
        owners = [ast.unparse(call.args[0]) for call in nodes(tree, ast.Call) if ast.unparse(call.func) == "replaced"]
        assert name == "lightning_diloco.patches" or set(owners) <= {"self"}, name


def test_threads_are_started_in_one_place():
    # The other thread lives in a loader's worker process.
    assert modules_that_call("threading.Thread") == {"tasks", "trainer.signals"}


def test_only_the_set_up_builds_a_loop_and_knows_which_transport_runs():
    for name in ("Loop", "CollectiveTransport", "StoreTransport"):
        assert modules_that_call(name) == {"startup"}


def test_the_tour_shows_the_code_that_runs():
    tour = (ROOT / "docs/architecture.md").read_text()
    source = {line.strip() for path in PACKAGE.glob("**/*.py") for line in path.read_text().splitlines()}
    shown = [line for block in re.findall(r"```python\n(.*?)```", tour, re.S) for line in block.splitlines()]
    assert shown and set(shown) <= source
    named = re.findall(r"`([\w/]+\.py|[\w/]+/)`", tour)
    assert [name for name in named if not ((PACKAGE / name).exists() or (ROOT / name).exists())] == []
