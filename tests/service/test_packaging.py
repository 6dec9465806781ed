import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Loaded by another library, loaded by name, or needed only for a data file.
USED_WITHOUT_IMPORT = {
    "kombu",
    "onnxscript",
    "plotly",
    "psycopg",
    "python-multipart",
    "redis",
    "s3fs",
}


def get_distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def list_imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_declared_dependencies_match_imports():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, wheel = settings["project"], settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    extras = project["optional-dependencies"]
    declared = set(
        map(get_distribution_name, project["dependencies"] + extras["s3"] + extras["transformers"])
    )
    files = [file for package in wheel["packages"] for file in (ROOT / package).rglob("*.py")]
    modules = {module.partition(".")[0] for file in files for module in list_imports(file)}
    modules -= {*sys.stdlib_module_names, *(Path(package).name for package in wheel["packages"])}
    distributions_by_module = packages_distributions()
    imported = {
        get_distribution_name(distribution)
        for module in modules
        for distribution in distributions_by_module[module]
    }
    assert imported | USED_WITHOUT_IMPORT == declared
