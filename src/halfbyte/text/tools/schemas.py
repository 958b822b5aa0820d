"""A tool's JSON schema as lists of simple alternatives, for calls that are not written in JSON."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NoReturn

from halfbyte.errors import RequestError
from halfbyte.json_schemas import resolve

Schema = Mapping[str, Any]

MALFORMED = (TypeError, ValueError, AttributeError, LookupError, OverflowError, RecursionError)
"""What comes of reading a schema whose keywords have values of the wrong types."""

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ALL_KINDS = ("string", "number", "boolean", "null", "array", "object")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_CANNOT_DIFFER = ("pattern", "format", "multipleOf", "prefixItems", "patternProperties", "not")
_MOST_STEPS = 20_000  # alternatives multiply, so a short schema can have any number


def kind_of(value: object) -> str:
    """Returns JSON Schema's name for the type of a value."""
    return _KINDS.get(type(value), "array")


def fits(kind: str, wanted: str) -> bool:
    return kind == wanted or (kind, wanted) == ("integer", "number")


class Alternatives:
    """Splits the schemas inside one tool's parameters."""

    def __init__(self, tool: str, root: Schema) -> None:
        self.root = root
        self._tool = tool
        self._steps = 0

    def refuse(self, reason: str) -> NoReturn:
        raise RequestError(
            f"The schema of the tool {self._tool!r} cannot be enforced in this model's syntax of "
            f"calls: {reason}. Correct or simplify it."
        )

    def of(self, schema: object) -> list[Schema]:
        """Returns schemas with one `type` each, no `$ref` or combinator, and no `const`."""
        found: list[Schema] = []
        for flat in self._flatten(schema):
            for kind in _kinds(flat):
                one = {**flat, "type": kind}
                if "enum" in flat:
                    one["enum"] = [value for value in flat["enum"] if fits(kind_of(value), kind)]
                if one.get("enum", True):
                    found.append(one)
        return found

    def of_argument(self, key: str) -> list[Schema]:
        """Returns the alternatives for one of the tool's parameters."""
        objects = [one for one in self.of(self.root) if one["type"] == "object"]
        listing = [one for one in objects if key in one.get("properties", {})]
        return [each for one in listing or objects for each in self.of(_property(one, key))]

    def are_exclusive(self, schemas: list[object]) -> bool:
        """Says whether types or constants show that no value fits two of the schemas."""
        pairs = combinations(map(self.of, schemas), 2)
        return all(self._differ(a, b) for left, right in pairs for a in left for b in right)

    def _differ(self, a: Schema, b: Schema) -> bool:
        self._step()
        if not (fits(a["type"], b["type"]) or fits(b["type"], a["type"])):
            return True
        if "enum" in a and "enum" in b:
            return not any(value in b["enum"] for value in a["enum"])
        required = [*a.get("required", ()), *b.get("required", ())] * (a["type"] == "object")
        return any(self.are_exclusive([_property(a, key), _property(b, key)]) for key in required)

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            self.refuse("it has too many alternatives")

    def _flatten(self, schema: object) -> list[Schema]:
        self._step()
        if not isinstance(schema, Mapping):
            return [{}] if schema else []
        own = dict(schema)
        conditions = [[each] for each in own.pop("allOf", ())]
        if "$ref" in own:
            if (target := resolve(reference := own.pop("$ref"), self.root)) is None:
                self.refuse(f"it has no {reference!r}")
            conditions.append([target])
        if "const" in own:
            conditions.append([{"enum": [own.pop("const")]}])
        conditions += [own.pop("anyOf")] if "anyOf" in own else []
        conditions += [own["oneOf"]] if "oneOf" in own else []  # kept for whoever must check it
        flat: list[Schema] = [own]
        for choices in conditions:
            others = [each for choice in choices for each in self._flatten(choice)]
            flat = [{**a, **b, **dict(self._common(a, b))} for a in flat for b in others]
        return flat

    def _common(self, a: Schema, b: Schema) -> Iterator[tuple[str, object]]:
        """Yields the keywords in which a schema for values that fit both differs from either."""
        self._step()
        if keys := {**a.get("properties", {}), **b.get("properties", {})}:
            yield "properties", {k: _both(_property(a, k), _property(b, k)) for k in keys}
        for key in (key for key in a if key in b and a[key] != b[key]):
            if key == "type":
                both = [(x, y) for x in _kinds(a) for y in _kinds(b)]
                yield key, [x if fits(x, y) else y for x, y in both if fits(x, y) or fits(y, x)]
            elif key == "required":
                yield key, [*a[key], *b[key]]
            elif key == "enum":
                yield key, [value for value in a[key] if value in b[key]]
            elif key in ("items", "additionalProperties"):
                yield key, _both(a[key], b[key])
            elif key in _LOWER_BOUNDS + _UPPER_BOUNDS:
                yield key, (max if key in _LOWER_BOUNDS else min)(a[key], b[key])
            elif key in _CANNOT_DIFFER:
                self.refuse(f"it sets {key} twice for one value")


def _both(a: object, b: object) -> object:
    return b if a is True else a if b is True else {"allOf": [a, b]}


def _kinds(schema: Schema) -> list[str]:
    kinds = schema.get("type", _ALL_KINDS)
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _property(schema: Schema, key: str) -> object:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
