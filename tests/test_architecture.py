"""The rules of docs/architecture.md."""

import ast
from graphlib import TopologicalSorter

from tests.system.commands import ROOT

PACKAGE = ROOT / "lightning_diloco"
# What each package may import, besides itself.
BELOW = {
    "trainer": {"outer", "replica", "checkpoint", "comm"},
    "command": {"outer", "checkpoint", "comm"},
    "outer": {"checkpoint", "comm"},
    "replica": {"comm"},
    "checkpoint": {"comm"},
    "comm": set(),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.glob("*/**/*.py")
}


def imports(tree):
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names}
    return found


def test_imports_point_one_way():
    graph = {name: imports(tree) for name, tree in MODULES.items()}
    TopologicalSorter(graph).prepare()  # raises on a cycle, also of imports for type checking
    for name, imported in graph.items():
        package = name.split(".")[1]
        own = {other.split(".")[1] for other in imported if other.startswith("lightning_diloco.")}
        assert own <= BELOW[package] | {package}, name
        assert package == "trainer" or not any(other.split(".")[0] == "lightning" for other in imported), name
        assert package == "comm" or not any(other.startswith("torch.distributed") for other in imported), name


def test_only_the_internals_touch_lightnings_private_parts():
    not_lightnings = {"_replace", "_metadata", "_popen", "_send_signal", "_exit", "_remove_autograd_hooks"}
    for name, tree in MODULES.items():
        if name.startswith("lightning_diloco.trainer.") and ".internals" not in name:
            attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
            used = {node.attr for node in attributes if ast.unparse(node.value) != "self"}
            used |= {a.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for a in node.names}
            assert {word for word in used if word.startswith("_") and not word.endswith("__")} <= not_lightnings, name
