"""Grammars that hold arguments to a JSON schema, in notations that llguidance does not know.

What it does know is left to it: numbers, and the objects and arrays that a tag holds as JSON.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.text.lark import ANY, Lark, either, literal, pattern
from halfbyte.text.tools.input_grammar import Input
from halfbyte.text.tools.schemas import MALFORMED, Alternatives, Schema
from halfbyte.text.tools.syntax import BARE_KEY, CDATA, Layout

# The spacing of `json.dumps`, which models are trained on. Free white space lets a weak one stall.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_IN_PYTHON = {True: "True", False: "False", None: "None"}  # as Qwen's templates write them
_DATE = (
    "[1-9][0-9]{3}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)"
    "|02-(0[1-9]|1[0-9]|2[0-8]))|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": "P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": rf"[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~:\/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}

Member = Callable[[str, object], str | None]  # from a key's expression and its value's schema


class ArgumentGrammar:
    """Adds the rules for one tool's arguments to a grammar. Its strings must fit any `text`."""

    def __init__(
        self, lark: Lark, layout: Layout, closing: str, schemas: Alternatives, text: Input | None
    ) -> None:
        self._text = text
        self._lark, self._layout, self._closing, self._schemas = lark, layout, closing, schemas
        self._rules: dict[str, str] = {}  # by their schemas, which may be recursive

    def expression(self) -> str:
        try:
            root = self._schemas.root
            if self._layout.quote:
                return self._quoted(root) or self._schemas.refuse("no value fits it")
            return either(map(self._tagged_object, self._alternatives(root)))
        except RequestError:
            raise
        except MALFORMED:
            self._schemas.refuse("it is not a valid JSON schema, or is nested too deeply")

    def _alternatives(self, schema: object) -> list[Schema]:
        alternatives = self._schemas.of(schema)
        for one in alternatives:
            if "oneOf" in one and not self._schemas.are_exclusive(one["oneOf"]):
                self._schemas.refuse("a value could fit two schemas of a oneOf; use anyOf")
        return [{key: one[key] for key in one if key != "oneOf"} for one in alternatives]

    def _require_enforced(self, schema: Schema) -> None:
        if keyword := next((key for key in _UNENFORCED if schema.get(key)), None):
            self._schemas.refuse(f"it uses {keyword}")

    def _tagged_object(self, schema: Schema) -> str:
        def member(key: str, value: object) -> str | None:
            values = [*map(self._tagged_value, self._alternatives(value))]
            opening, gap = lark.text(self._layout.before_key), lark.spaced("\n")
            return f"{opening} {key} {either(values)} {gap}" if values else None

        lark = self._lark
        return self._members(schema, list(_keys(schema)), literal, member, "")

    def _tagged_value(self, schema: Schema) -> str:
        lark, layout, kind = self._lark, self._layout, schema["type"]
        tag = layout.before_value.replace("$is_string", json.dumps(kind == "string"))
        opening = f"{lark.spaced(tag.rstrip())} {lark.text(tag.removeprefix(tag.rstrip()))}"
        if kind == "string":
            ends = [self._closing, "\n" + layout.before_key]
            return f"{opening} {self._string(schema, layout.after_value, ends)}"
        if kind in ("boolean", "null"):
            values = schema.get("enum", [None] if kind == "null" else [True, False])
            value = either(literal(t) for v in values for t in (json.dumps(v), _IN_PYTHON[v]))
        else:
            value = self._json(schema)
        return f"{opening} {value} {lark.text(layout.after_value)}"

    def _quoted(self, schema: object) -> str | None:
        """Returns the rule for a value in Gemma's notation, unless none fits the schema."""
        key = json.dumps(schema)
        if key not in self._rules:
            if not (alternatives := self._alternatives(schema)):
                return None
            self._rules[key] = name = self._lark.new_name()
            self._lark.define(name, either(map(self._quoted_value, alternatives)))
        return self._rules[key]

    def _quoted_value(self, schema: Schema) -> str:
        quote = self._layout.quote
        match schema["type"]:
            case "string":
                return f"{self._lark.text(quote)} {self._string(schema, quote, [])}"
            case "array" | "object" if "enum" in schema:
                return either(self._quoted_value(_only(value)) for value in schema["enum"])
            case "array":
                return f'"[" {self._quoted_items(schema)} "]"'
            case "object":
                keys = sorted(_keys(schema), key=str.lower)  # as its template lists them
                members = self._members(schema, keys, self._quoted_key, self._quoted_member, '","')
                return f'"{{" {members} "}}"'
        return self._json(schema)

    def _quoted_key(self, key: str) -> str:
        quote = self._lark.text(self._layout.quote)
        return literal(key) if re.fullmatch(BARE_KEY, key) else f"{quote} {literal(key)} {quote}"

    def _quoted_member(self, key: str, schema: object) -> str | None:
        return (value := self._quoted(schema)) and f'{key} ":" {value}'

    def _quoted_items(self, schema: Schema) -> str:
        self._require_enforced(schema)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        first, other = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(other, list):  # the older form of a tuple
            first, other = other, schema.get("additionalItems", True)
        first, rest = (first or [other])[:most], ""
        if (most is None or most > len(first)) and (item := self._quoted(other)):
            limit = "" if most is None else most - len(first)
            rest = f'("," {item}){{{max(least - len(first), 0)},{limit}}}'
        for index, each in reversed(list(enumerate(first))):
            item, comma = self._quoted(each), '","' * (index > 0)
            rest = (
                self._lark.rule(f"{comma} {item} {rest}") + "?" * (index >= least) if item else ""
            )
        return rest

    def _members(
        self, schema: Schema, keys: list[str], spell: Callable[[str], str], member: Member, by: str
    ) -> str:
        """Returns the expression for an object's members: those that it lists, then any others."""
        self._require_enforced(schema)
        if "enum" in schema:
            self._schemas.refuse("it lists whole sets of arguments")
        lark, others = self._lark, schema.get("additionalProperties", True)
        unlisted = " & ".join([r"/[\w.-]{1,128}/", *(f"~{literal(key)}" for key in keys)])
        extra = member(lark.rule(unlisted, "KEY"), others) if others is not False else None
        # `later` is what may follow a member, and `first` is the same with no member before it.
        later = f"({by} {extra})*" if extra else ""
        first = f"({extra} {later})?" if extra else ""
        for key in reversed(keys):
            one = member(spell(key), schema.get("properties", {}).get(key, others))
            if key in schema.get("required", ()):
                one = lark.rule(one or self._schemas.refuse(f"no value fits {key!r}"))
                first, later = f"{one} {later}", lark.rule(f"{by} {one} {later}")
            elif one:
                one = lark.rule(one)
                first = lark.rule(f"{one} {later} | {first}" if first else f"({one} {later})?")
                later = lark.rule(f"({by} {one})? {later}")
        return first

    def _string(self, schema: Schema, closer: str, ends: list[str]) -> str:
        self._require_enforced(schema)
        if self._text and not self._text.is_terminal:
            return f"{self._text.name} {self._lark.text(closer)}"
        shapes = [self._text.name] if self._text else [f"/{s}/" for s in self._shapes(schema)]
        wrapping = [CDATA] if shapes and self._layout.cdata else []  # it is no part of the value
        return self._lark.until(closer, shapes, ends + wrapping)

    def _shapes(self, schema: Schema) -> Iterator[str]:
        """Yields the regexes that a string must match."""
        from llguidance import regex_to_lark

        if "enum" in schema:
            yield "|".join(f"({pattern(value)})" for value in schema["enum"])
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            yield f"(?s:.{{{int(schema.get('minLength', 0))},{most}}})"
        if (name := schema.get("format")) is not None:
            yield _FORMATS.get(name) or self._schemas.refuse(f"the format {name!r} is unknown")
        if regex := schema.get("pattern"):
            before, after = ANY * (regex[0] != "^"), ANY * (regex[-1] != "$")
            yield f"{before}({regex_to_lark(regex, 'dw')}){after}"

    def _json(self, schema: Schema) -> str:
        """Returns the rule for a value in JSON, whose references lead into the tool's schema."""
        own = {key: schema[key] for key in schema if key not in ("$defs", "definitions")}
        if '"$ref": "#' in json.dumps(own):
            own["$defs"] = {"tool": self._schemas.root}
        text = json.dumps(own | {"x-guidance": SPACING})
        return self._lark.rule("%json " + text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))


def _keys(schema: Schema) -> dict[str, Any]:
    return {**schema.get("properties", {}), **dict.fromkeys(schema.get("required", ()))}


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """Returns a schema that only this array or object fits, and that says so item by item."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    members = {"properties": {key: {"const": item} for key, item in value.items()}}
    return {"type": "object", **members, "required": list(value), "additionalProperties": False}
