"""The one YAML reader. It follows YAML 1.2's core schema: 064 is 64, and 1:30 is a string."""

import re
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver

MAX_ALIAS_CHARACTERS = 2**24  # the maximum that aliases may add to a document
_TAG_PREFIX = "tag:yaml.org,2002:"
# Section 10.3.2 of the YAML 1.2.2 specification.
_CORE_SCHEMA = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+",
    "float": r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))"
    r"|\.(nan|NaN|NAN)",
}
_RESOLVERS = [(_TAG_PREFIX + tag, re.compile(f"({rule})$")) for tag, rule in _CORE_SCHEMA.items()]


class _CoreSchemaResolver(VersionedResolver):
    """Omits ruamel.yaml's extra types, such as dates, and ignores a `%YAML 1.1` directive."""

    @property
    def processing_version(self) -> tuple[int, int]:
        return 1, 2

    @property
    def versioned_resolver(self) -> dict[None, Any]:
        return {None: _RESOLVERS}


class _TextResolver(_CoreSchemaResolver):
    """Resolves every scalar to a string."""

    @property
    def versioned_resolver(self) -> dict[None, Any]:
        return {}


def load_yaml(text: str | bytes, scalars_as_text: bool = False) -> Any:
    """Return the document as plain data. Raises `ruamel.yaml.YAMLError` if it is invalid.

    Every mapping key is a string as written, so that the label `01` keeps its name. A duplicate
    key is an error. The merge key `<<` is supported.
    With `scalars_as_text`, every value is a string as written too.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _TextResolver if scalars_as_text else _CoreSchemaResolver
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        if _visit_node(root, {}) > len(text) + MAX_ALIAS_CHARACTERS:
            raise YAMLError(f"its aliases expand to over {MAX_ALIAS_CHARACTERS:,} characters")
        return yaml.constructor.construct_document(root)
    except RecursionError:
        raise YAMLError("it is nested too deeply, or an alias refers to itself") from None
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        # ruamel.yaml raises these for an unknown %YAML version, or a value of the wrong tag.
        raise YAMLError(f"it has an invalid tag or directive ({error})") from None


def _visit_node(node: Node, sizes: dict[int, int]) -> int:
    """Tag the keys under `node`, and return its size in characters with all aliases expanded.

    `sizes` caches the result by node identity, so the time is linear in the unexpanded size.
    """
    if isinstance(node, ScalarNode):
        return len(node.value) + 1
    if id(node) not in sizes:
        children = node.value
        if isinstance(node, MappingNode):
            _tag_keys(node)
            children = [child for pair in node.value for child in pair]
        sizes[id(node)] = 1 + sum(_visit_node(child, sizes) for child in children)
    return sizes[id(node)]


def _tag_keys(mapping: MappingNode) -> None:
    names: set[str] = set()
    for key, _ in mapping.value:
        location = f"line {key.start_mark.line + 1}"
        if not isinstance(key, ScalarNode):
            raise YAMLError(f"the key at {location} is a list or a mapping, not a string")
        if key.value in names:
            raise YAMLError(f"{key.value!r} is given twice in one mapping ({location}); keep one")
        names.add(key.value)
        is_merge_key = key.value == "<<" and not key.style
        key.tag = _TAG_PREFIX + ("merge" if is_merge_key else "str")
