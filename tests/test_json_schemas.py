import pytest

from halfbyte.errors import RequestError
from halfbyte.json_schemas import require_finite

SELF = {"$ref": "#"}


def holding(value, required=("next",)):
    return {"type": "object", "properties": {"next": value}, "required": list(required)}


def chain(length, last):
    links = {str(index): holding({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$defs": links | {str(length): last}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    "schema",
    [
        SELF,
        holding(SELF),
        holding({"allOf": [{}, SELF]}),
        {"anyOf": [SELF, holding(SELF)]},
        {"type": "array", "items": SELF, "minItems": 1},
        {"type": "array", "prefixItems": [{}, SELF], "minItems": 2},
        {"$defs": {"a/b c": holding(SELF)}, "$ref": "#/$defs/a~1b%20c"},
        chain(5000, SELF),
    ],
)
def test_a_schema_with_no_way_out_is_refused(schema):
    with pytest.raises(RequestError, match="The schema refers to itself"):
        require_finite(schema, "The schema")


@pytest.mark.parametrize(
    "schema",
    [
        holding(SELF, required=()),
        holding({"anyOf": [SELF, {"type": "null"}]}),
        holding(SELF) | {"type": ["object", "null"]},
        holding({"type": "array", "items": SELF}),
        {"type": "array", "prefixItems": [{}, SELF], "minItems": 1},
        {"$defs": {"unused": {"$ref": "#/$defs/unused"}}},
        chain(5000, {"type": "null"}),
        {"$ref": "#/missing", "allOf": 5, "anyOf": [], "type": "object", "properties": 5},
        True,
    ],
)
def test_any_other_is_left_to_the_compiler(schema):
    require_finite(schema, "The schema")
