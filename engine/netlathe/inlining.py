"""Generate a standalone script from a module and the netlathe modules that it imports."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import resources

PACKAGE = "netlathe"
ImportStatement = ast.Import | ast.ImportFrom


@dataclass(frozen=True)
class _ModuleSource:
    docstring: str
    imports: list[ImportStatement]  # of other packages
    body: str  # the text after the imports, with its comments


@cache
def inline_imports(module_name: str) -> str:
    """Return the source of `module_name`, preceded by that of each netlathe module it imports.

    The modules are read, not imported. They must use `from netlathe.module import name` at the
    top of the file, without an alias, and must not define the same name.
    """
    sources: dict[str, _ModuleSource] = {}
    _collect_sources(module_name, sources)
    imports = _format_imports(node for source in sources.values() for node in source.imports)
    sections = [
        f"# --- {source.docstring.splitlines()[0]}\n\n\n{source.body}"
        for source in sources.values()
    ]
    header = f'"""{sources[module_name].docstring}\n"""\n\n{imports}'
    return f"{header}\n\n" + "\n\n\n".join(sections) + "\n"


def _collect_sources(module_name: str, sources: dict[str, _ModuleSource]) -> None:
    """Add a module to `sources`, after the modules that it imports."""
    if module_name in sources:
        return
    relative_path = module_name.removeprefix(f"{PACKAGE}.").replace(".", "/") + ".py"
    text = resources.files(PACKAGE).joinpath(relative_path).read_text(encoding="utf-8")
    module = ast.parse(text)
    imports = [node for node in module.body if isinstance(node, ImportStatement)]
    external_imports = []
    for node in imports:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{PACKAGE}."):
            _collect_sources(str(node.module), sources)
        else:
            external_imports.append(node)
    body = "\n".join(text.split("\n")[imports[-1].end_lineno :]).strip()
    sources[module_name] = _ModuleSource(ast.get_docstring(module) or "", external_imports, body)


def _format_imports(nodes: Iterable[ImportStatement]) -> str:
    """Merge and sort the statements as isort does, with the standard library first."""
    modules: set[str] = set()
    names_by_module: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        names = {ast.unparse(alias) for alias in node.names}
        if isinstance(node, ast.Import):
            modules |= names
        else:
            names_by_module[str(node.module)] |= names
    lines = [f"import {module}" for module in sorted(modules)]
    for module, names in sorted(names_by_module.items()):
        lines.append(f"from {module} import {', '.join(sorted(names))}")
    standard_lines = [
        line for line in lines if line.split()[1].partition(".")[0] in sys.stdlib_module_names
    ]
    third_party_lines = [line for line in lines if line not in standard_lines]
    return "\n".join([*standard_lines, "", *third_party_lines])
