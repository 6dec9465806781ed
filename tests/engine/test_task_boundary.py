"""Code outside `tasks/` uses the `Task` interface, and never tests which task it has."""

import ast
import re
from pathlib import Path

import netlathe
from netlathe.tasks import TASKS

ENGINE_DIRECTORY = Path(netlathe.__file__).parent
# `data` is below `tasks`, and the generated predict script runs without netlathe.
PACKAGES_WITHOUT_TASK_NAMES = ("pipeline", "search", "training", "latency", "surgery")


def walk_modules(*packages):
    """Yield the location and the syntax node of everything in `packages`, outside `tasks/`."""
    paths = [path for name in packages for path in (ENGINE_DIRECTORY / name).rglob("*.py")]
    assert paths
    for path in paths:
        relative_path = path.relative_to(ENGINE_DIRECTORY)
        if relative_path.parts[0] != "tasks":
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                yield f"{relative_path}:{getattr(node, 'lineno', '')}", node


def test_no_module_outside_tasks_names_a_task_subclass():
    # Any base class such as ImageTask or DensePredictionTask, and each task's class.
    class_names = [r"[A-Z]\w+Task", *(type(task).__name__ for task in TASKS.values())]
    pattern = re.compile("|".join(class_names))
    violations = [
        location
        for location, node in walk_modules(".")
        if (isinstance(node, ast.alias) and pattern.fullmatch(node.name))
        or (isinstance(node, ast.Attribute) and pattern.fullmatch(node.attr))
    ]
    assert violations == []


def test_no_module_that_trains_or_searches_compares_a_task_name():
    violations = [
        location
        for location, node in walk_modules(*PACKAGES_WITHOUT_TASK_NAMES)
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in TASKS for part in ast.walk(node))
    ]
    assert violations == []
