"""Finds JSON schemas that no finite value fits: a grammar compiler takes them, and never ends."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from halfbyte.errors import RequestError


def require_finite(schema: object, name: str) -> None:
    """Refuses a schema in which every value must contain, or simply be, another of its own kind.

    Recursion with a way out (an optional property, an empty array, another branch) passes, as
    does anything malformed, which is the compiler's to report. The time taken is linear.
    """
    unmet: dict[int, set[int]] = {}  # a subschema's id -> the numbers of its open conditions
    meets: dict[int, list[tuple[int, int]]] = defaultdict(list)
    unseen = [schema]
    while unseen:
        if id(node := unseen.pop()) in unmet:
            continue
        conditions = list(_conditions(node, schema)) if isinstance(node, dict) else []
        unmet[id(node)] = set(range(len(conditions)))
        for number, alternatives in enumerate(conditions):
            unseen += alternatives
            for alternative in alternatives:
                meets[id(alternative)].append((id(node), number))

    finite = [node for node, numbers in unmet.items() if not numbers]
    while finite:
        for parent, number in meets.pop(finite.pop(), []):
            unmet[parent].discard(number)
            if not unmet[parent]:
                finite.append(parent)
    if unmet[id(schema)]:
        raise RequestError(
            f"{name} refers to itself without end, so no value fits it; make the recursive "
            "property optional or nullable."
        )


def _conditions(node: dict[str, Any], root: object) -> Iterator[list[Any]]:
    """Yields lists of subschemas; `node` has a finite value only if one in each list has."""
    if isinstance(reference := node.get("$ref"), str):
        yield [resolve(reference, root)]
    yield from ([each] for each in _list(node, "allOf"))
    yield from filter(None, (_list(node, "anyOf"), _list(node, "oneOf")))
    if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
        yield from ([properties.get(str(key))] for key in _list(node, "required"))
    if node.get("type") == "array" and isinstance(least := node.get("minItems"), int):
        items = [*_list(node, "prefixItems"), node.get("items")]
        yield from ([each] for each in items[: max(least, 0)])


def _list(node: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := node.get(key), list) else []


def resolve(reference: str, root: object) -> object:
    """Returns what a pointer through objects names, or None for any other reference."""
    start, *steps = unquote(reference).split("/")
    node = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node
