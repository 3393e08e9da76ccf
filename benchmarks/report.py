"""Keeps raw results as JSON, and prints figures beside their targets."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any


def results_folder() -> Path:
    return Path(os.environ.get("BENCHMARK_RESULTS", Path(__file__).parent / "results"))


def save(name: str, result: dict[str, Any]) -> None:
    machine = {"cpu": _cpu(), "cores": os.cpu_count(), "torch": version("torch"), "lightning": version("lightning")}
    rounded = json.loads(json.dumps({"machine": machine, **result}), parse_float=lambda x: float(f"{float(x):.5g}"))
    rows = ",\n".join(f"  {json.dumps(key)}: {_one_line_an_item(value)}" for key, value in rounded.items())
    results_folder().mkdir(parents=True, exist_ok=True)
    (results_folder() / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


def load(pattern: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(results_folder().glob(f"{pattern}.json"))]


def show(label: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    verdict = ""
    if at_least is not None:
        verdict = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{label:<72}{value:>10.4g}  {verdict}", flush=True)


def _one_line_an_item(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value)


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
