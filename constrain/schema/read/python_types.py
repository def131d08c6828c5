"""The schemas of Python types. Importing this imports pydantic.

pydantic's JSON Schema allows some values that pydantic then refuses, such as any string for a `Decimal`. Here
it is tightened, so that what is generated can be read back.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from threading import Lock
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from constrain.errors import MatchError, SchemaError
from constrain.grammar.depth import deeply
from constrain.schema.read.formats import LOCAL_DATE_TIME, LOCAL_TIME, UTC_OFFSET

_DECIMAL = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$"
_ANY_DECIMAL = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?$"
# Wider than RFC 3339, with a sign, a fraction and any choice of units, but too short to overflow.
_DURATION = r"^-?P(?=.)(#Y)?(#M)?(#W)?(#D)?(T(?=.)(#H)?(#M)?(#(\.[0-9]{1,6})?S)?)?$".replace(
    "#", "[0-9]{1,6}"
)
_KEYS: dict[str, JsonSchemaValue] = {
    "int": {"pattern": "^(0|-?[1-9][0-9]*)$"},
    "float": {"pattern": _DECIMAL},
    "decimal": {"pattern": _DECIMAL},
    "bool": {"enum": ["true", "false"]},
}
_DECIMAL_LIMITS = ("ge", "gt", "le", "lt", "multiple_of", "max_digits", "decimal_places")
_TYPED_DICT_LOCK = Lock()


class _StrictJsonSchema(GenerateJsonSchema):
    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        """The tag is needed to pick a branch, even if each branch has a default for it."""
        found = super().tagged_union_schema(schema)
        if "discriminator" in found:
            found["required"] = [found["discriminator"]["propertyName"]]
        return found

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().dict_schema(schema)
        if "patternProperties" in found:
            found["additionalProperties"] = False
        keys = schema.get("keys_schema", {})
        if keys.get("type") in _KEYS:
            found["propertyNames"] = dict(_KEYS[keys["type"]])
        elif (
            "$ref" in (names := found.get("propertyNames", {}))
            and (target := self.get_schema_from_definitions(names["$ref"]))
            and target.get("type") == "integer"
            and "enum" in target
        ):
            found["propertyNames"] = {"enum": list(map(json.dumps, target["enum"]))}
        return found

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Limits can only be put on a number, so a limited `Decimal` is never written as a string."""
        number: JsonSchemaValue = {"type": "number"}
        if all(schema.get(limit) is None for limit in _DECIMAL_LIMITS):
            return {"anyOf": [number, {"type": "string", "pattern": _ANY_DECIMAL}]}
        self.update_with_validations(number, schema, self.ValidationsMapping.numeric)
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None:
            splits = range(digits + 1) if places is None else [min(places, digits)]
            number["anyOf"] = [_fixed_point(digits - after, after) for after in splits]
        elif places is not None:
            number["allOf"] = [{"multipleOf": Decimal(10) ** -places}]
        return number

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_offset(LOCAL_DATE_TIME, schema.get("tz_constraint"))

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_offset(LOCAL_TIME, schema.get("tz_constraint"))

    def timedelta_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().timedelta_schema(schema)
        return {"type": "string", "pattern": _DURATION} if found.get("type") == "string" else found

    def model_fields_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_alias_paths(super().model_fields_schema(schema), schema["fields"])

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_alias_paths(super().typed_dict_schema(schema), schema["fields"])

    def dataclass_args_schema(self, schema: Any) -> JsonSchemaValue:
        fields = {field["name"]: field for field in schema["fields"]}
        return _with_alias_paths(super().dataclass_args_schema(schema), fields)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            host = r"[a-zA-Z0-9\[]" if schema.get("host_required") or "http" in schemes else ""
            found["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://{host}"
        return found


def _with_offset(local: str, constraint: object) -> JsonSchemaValue:
    offset = {None: f"{UTC_OFFSET}?", "naive": ""}.get(constraint, UTC_OFFSET)  # type: ignore[call-overload]
    return {"type": "string", "pattern": f"^{local}{offset}$"}


def _with_alias_paths(found: JsonSchemaValue, fields: dict[str, Any]) -> JsonSchemaValue:
    """Puts each field with an `AliasPath` where pydantic looks for it. Its own schema has only the name."""
    for name, field in fields.items():
        alias = field.get("validation_alias")
        paths = [] if not isinstance(alias, list) else alias if isinstance(alias[0], list) else [alias]
        if not paths or name not in found.get("properties", {}) or any(len(path) == 1 for path in paths):
            continue
        value, required = found["properties"].pop(name), name in found.get("required", ())
        for step in reversed(paths[0][1:]):
            if isinstance(step, str):
                value = {"type": "object", "properties": {step: value}, "required": [step]}
            else:
                items: list[JsonSchemaValue] = [*[{}] * step, value, *[{}] * (-step - 1)]
                value = {"type": "array", "prefixItems": items, "minItems": len(items)}
                value |= {"maxItems": len(items)} if step < 0 else {}
        head = paths[0][0]
        found["properties"][head] = {"allOf": [found["properties"].get(head, {}), value]}
        if required:
            found["required"] = [head if each == name else each for each in found["required"]]
    return found


def read_instance(schema: object, text: str) -> object:
    """The value of a type that this JSON stands for."""
    adapter = deeply(lambda: adapter_of(schema), "the type")
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        refusal = error
    # In JSON mode pydantic matches no text to `Literal[SomeEnum.MEMBER]`, so the members are put in for it.
    members = list(_literal_members(adapter.core_schema, set()))
    data = [json.loads(text)] if members and refusal.errors()[0]["type"] != "json_invalid" else []
    while data and sum(_put_member(data, details, members) for details in refusal.errors()):
        try:
            return adapter.validate_python(data[0], strict=False)
        except ValidationError as error:
            refusal = error
    first = refusal.errors()[0]
    place = "/".join(["#", *map(str, first["loc"])])
    raise MatchError(f"{refusal.title} refuses the generated JSON at {place}: {first['msg']}") from refusal


def _literal_members(core: Any, seen: set[int]) -> Iterator[Enum]:
    if isinstance(core, dict | list | tuple) and id(core) not in seen:
        seen.add(id(core))
        if isinstance(core, dict) and core.get("type") == "literal":
            yield from (value for value in core["expected"] if isinstance(value, Enum))
        for child in core.values() if isinstance(core, dict) else core:
            yield from _literal_members(child, seen)


def _put_member(data: list[Any], details: Any, members: list[Enum]) -> bool:
    """Replace the value that an error is about by the member that was expected there, if it is one's."""
    context, steps = details.get("ctx", {}), details["loc"]
    if details["type"] == "union_tag_invalid":
        steps = *steps, context["discriminator"].split(" | ")[-1].strip("'")
    holder: Any = data
    key: Any = 0
    for step in steps:  # some steps only name a branch of a union
        value = holder[key]
        if step in (
            value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        ):
            holder, key = value, step
    expected = context.get("expected") or context.get("expected_tags") or ""
    for member in members:
        if not isinstance(holder[key], Enum) and member.value == holder[key] and repr(member) in expected:
            holder[key] = member
            return True
    return False


def _fixed_point(before: int, after: int) -> JsonSchemaValue:
    return {
        "multipleOf": Decimal(10) ** -after,
        "exclusiveMinimum": -(10**before),
        "exclusiveMaximum": 10**before,
    }


def document_of(schema: object) -> Any:
    try:
        return adapter_of(schema).json_schema(schema_generator=_StrictJsonSchema)
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise _not_a_type(schema, error) from None


def adapter_of(schema: Any) -> TypeAdapter[Any]:
    if isinstance(schema, TypeAdapter):
        return schema
    if not callable(schema) and type(schema).__module__ not in ("types", "typing", "typing_extensions"):
        raise SchemaError(
            f"a schema is a dict, a bool, JSON text, a path or a type, not a {type(schema).__name__} object"
        )
    try:
        return _class_adapter(schema) if isinstance(schema, type) else _new_adapter(schema)
    except PydanticUserError as error:
        raise _not_a_type(schema, error) from None


def _new_adapter(schema: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(schema)
    except PydanticUserError as error:
        if error.code == "typed-dict-version" and (adapter := _with_standard_typed_dicts(schema)):
            return adapter
        raise


def _with_standard_typed_dicts(schema: Any) -> TypeAdapter[Any] | None:
    """On Python 3.11 pydantic refuses every `typing.TypedDict`, because a subclass forgets its bases.

    The others work, and this private switch is the only way to reach those that are nested in other types.
    """
    from pydantic._internal import _generate_schema

    switches = vars(_generate_schema)
    with _TYPED_DICT_LOCK:
        switches["_SUPPORTS_TYPEDDICT"] = True
        try:
            return TypeAdapter(schema)
        except AttributeError:  # a subclass
            return None
        finally:
            switches["_SUPPORTS_TYPEDDICT"] = False


_class_adapter = lru_cache(maxsize=128)(_new_adapter)


def _not_a_type(schema: object, error: Exception) -> SchemaError:
    reason = str(error).splitlines()[0][:200]
    return SchemaError(
        f"pydantic makes no schema of {getattr(schema, '__name__', type(schema).__name__)}: {reason}"
    )
