"""The schemas of Python types. Importing this imports pydantic.

pydantic's JSON Schema allows some values that pydantic then refuses, such as any string for a `Decimal`. Here
it is tightened, so that what is generated can be read back.
"""

import json
import re
from decimal import Decimal
from functools import lru_cache
from threading import Lock
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from constrain.errors import SchemaError
from constrain.schema.read.formats import LOCAL_DATE_TIME

_DECIMAL = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$"
_KEYS: dict[str, JsonSchemaValue] = {
    "int": {"pattern": "^(0|-?[1-9][0-9]*)$"},
    "float": {"pattern": _DECIMAL},
    "decimal": {"pattern": _DECIMAL},
    "bool": {"enum": ["true", "false"]},
}
_DECIMAL_LIMITS = ("ge", "gt", "le", "lt", "multiple_of", "max_digits", "decimal_places")
_TYPED_DICT_LOCK = Lock()


class _Tightened(GenerateJsonSchema):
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
            return {"anyOf": [number, {"type": "string", "pattern": _DECIMAL}]}
        self.update_with_validations(number, schema, self.ValidationsMapping.numeric)
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None:
            splits = range(digits + 1) if places is None else [min(places, digits)]
            number["anyOf"] = [_fixed_point(digits - after, after) for after in splits]
        elif places is not None:
            number["allOf"] = [{"multipleOf": Decimal(10) ** -places}]
        return number

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": f"^{LOCAL_DATE_TIME}$"}
        return super().datetime_schema(schema)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            host = r"[a-zA-Z0-9\[]" if schema.get("host_required") or "http" in schemes else ""
            found["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://{host}"
        return found


def _fixed_point(before: int, after: int) -> JsonSchemaValue:
    return {
        "multipleOf": Decimal(10) ** -after,
        "exclusiveMinimum": -(10**before),
        "exclusiveMaximum": 10**before,
    }


def document_of(schema: object) -> Any:
    try:
        return adapter_of(schema).json_schema(schema_generator=_Tightened)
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
