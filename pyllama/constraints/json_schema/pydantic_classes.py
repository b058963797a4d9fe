"""The schema of a Pydantic class, with the rules that Pydantic checks but does not write down."""

import json
import re
import sys
from typing import Any

from pyllama.constraints.json_schema import decimals, formats
from pyllama.constraints.json_schema.parts import NUMERIC, Schema, as_dict, reachable
from pyllama.constraints.json_schema.values import Resolver, is_combined, own_types, own_values

JSON_DEPTH = 3  # a pattern cannot nest without end

_NUMBER = decimals.as_pattern()
_KEY_PATTERNS = {"integer": formats.INTEGER, "number": _NUMBER, "boolean": "true|false"}
_SCALARS = {
    "string": r'"(?:[^"\\\x00-\x1f]|\\["\\nrt])*"',
    "null": "null",
    **_KEY_PATTERNS,
}


def is_pydantic_class(value: object) -> bool:
    # Whoever has such a class has imported Pydantic.
    main = sys.modules.get("pydantic.main")
    base = getattr(main, "BaseModel", ())
    return (
        isinstance(value, type) and issubclass(value, base) and hasattr(base, "model_json_schema")
    )


def schema_of(model: Any) -> Schema:
    base = sys.modules["pydantic.json_schema"].GenerateJsonSchema
    generator = type("Generator", (_Stricter, base), {})
    root = dict(model.model_json_schema(schema_generator=generator))
    for part in reachable(root).values():
        if part.get("format") in formats.NO_PATTERN:
            del part["format"]  # Pydantic checks it
        if part.get("contentMediaType") == "application/json" and "pattern" not in part:
            part["pattern"] = formats.whole(_json_text(root, part.get("contentSchema"), JSON_DEPTH))
    return root


def _json_text(root: Schema, schema: object, depth: int) -> str:
    """For `Json[...]`: a pattern for text with the right types and keys."""

    def several(item: str) -> str:
        return f"(?:{item}(?:, ?{item})*)?"

    def own(part: Schema) -> list[str]:
        if (values := own_values(part)) is not None:
            return [_exactly(value) for value in values.values()]
        types = own_types(part)
        options = [pattern for name, pattern in _SCALARS.items() if name in types]
        if "array" in types and depth > 0:
            items = [_json_text(root, item, depth - 1) for item in part.get("prefixItems", ())]
            inside = ", ?".join(items) or several(_json_text(root, part.get("items"), depth - 1))
            options.append(rf"\[{inside}\]")
        if "object" in types and depth > 0:
            inside = ", ?".join(
                f"{_exactly(name)}: ?{_json_text(root, member, depth - 1)}"
                for name, member in part.get("properties", {}).items()
            )
            if not inside:
                other = _json_text(root, part.get("additionalProperties"), depth - 1)
                inside = several(f"{_SCALARS['string']}: ?{other}")
            options.append(rf"\{{{inside}\}}")
        return options

    leaves = [part for part in Resolver(root).applied(as_dict(schema)) if not is_combined(part)]
    return "(?:" + ("|".join(option for part in leaves for option in own(part)) or r"[^\s\S]") + ")"


def _exactly(value: object) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", json.dumps(value, ensure_ascii=False))


def _string(pattern: str) -> Schema:
    return {"type": "string", "pattern": formats.whole(pattern)}


class _Stricter:
    """Overrides methods of Pydantic's `GenerateJsonSchema`. Each takes a type's core schema."""

    def _usual(self, method: str, core: Schema) -> Schema:
        return dict(getattr(super(), method)(core))

    def decimal_schema(self, core: Schema) -> Schema:
        number = self._usual("decimal_schema", core).get("anyOf", [{"type": "number"}])[0]
        digits, places = core.get("max_digits"), core.get("decimal_places")
        if number.keys().isdisjoint(NUMERIC):
            return _string(decimals.as_pattern(digits, places))
        return {"type": "number", "allOf": [number, decimals.as_number(digits, places)]}

    def complex_schema(self, core: Schema) -> Schema:
        return _string(rf"{_NUMBER}(?:j|[+-]\d+(?:\.\d+)?j)?")

    def datetime_schema(self, core: Schema) -> Schema:
        if core.get("tz_constraint") == "naive":
            return _string(formats.LOCAL_DATE_TIME)
        return self._usual("datetime_schema", core)

    def url_schema(self, core: Schema) -> Schema:
        if not (schemes := core.get("allowed_schemes")):
            return self._usual("url_schema", core)
        with_host = formats.url("|".join(map(re.escape, schemes)))
        longest = {"maxLength": core["max_length"]} if core.get("max_length") else {}
        return _string(formats.FILE_URL if schemes == ["file"] else with_host) | longest

    def multi_host_url_schema(self, core: Schema) -> Schema:
        return self.url_schema(core)

    def dict_schema(self, core: Schema) -> Schema:
        schema = self._usual("dict_schema", core)
        if "keys_schema" in core and schema.keys().isdisjoint(
            ("propertyNames", "patternProperties")
        ):
            keys = self._usual("generate_inner", core["keys_schema"])
            if "enum" in keys or "const" in keys:
                schema["propertyNames"] = keys
            elif pattern := _KEY_PATTERNS.get(str(keys.get("type"))):
                schema["propertyNames"] = _string(pattern)
        return schema
