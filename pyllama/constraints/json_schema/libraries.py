r"""All that depends on one library's ways. Nearly all of it is about Pydantic.

A Pydantic class checks more than its JSON schema says. For `price: Decimal`, the schema allows any
number or any string, and a model that writes "cheap" then fails Pydantic's validation. `schema_of`
asks the class itself, and so gives a stricter schema:

    >>> class Item(pydantic.BaseModel):
    ...     price: Decimal = pydantic.Field(decimal_places=2)
    >>> schema_of(Item)["properties"]["price"]["pattern"]
    '^(?:-?(?:0|[1-9]\\d{0,})(?:\\.\\d{1,2})?)$'

A schema that comes without its class is taken at its word, with two exceptions: the names of
Pydantic's own formats are known, and so are the few patterns in `replacement_for`.
"""

import itertools
import json
import re
import sys
from typing import Any

from pyllama.constraints.json_schema import formats
from pyllama.constraints.json_schema.formats import EMAIL, IPV4, IPV4_BYTE, IPV6, ipv6_groups
from pyllama.constraints.json_schema.parts import (
    NUMERIC,
    Schema,
    add_rule,
    as_dict,
    as_list,
    reachable,
)
from pyllama.constraints.json_schema.patterns import anchored, escape
from pyllama.constraints.json_schema.values import Resolver, is_combined, own_types, own_values

MAX_JSON_DEPTH = 3  # inside `Json[...]`, whose text is held to a pattern, which cannot recurse

# Pydantic writes these for its own types, and is the judge of them: it makes a set of [1, 1].
_JUDGED_BY_PYDANTIC = ("uniqueItems", "propertyNames", "minProperties", "oneOf")
_OWN_RULES = "x-pydantic"  # a copy of them, to tell them from those of `json_schema_extra`
_LARGEST_DECIMAL = 10**15 - 1  # without a bound, 1e999 would be allowed, and read as infinity
_MAX_DECIMAL_PLACES = 6  # llguidance misreads a much smaller multipleOf
_DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"
_DIGIT_COUNT = re.compile(r"\{[01],(\d{1,3})\}")
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def _ipv4_network() -> str:
    """An address and a prefix length, with zeros in all the bits after the prefix."""
    options = [f"{IPV4}/32"]
    for prefix in range(32):
        whole, bits = divmod(prefix, 8)
        last = "|".join(map(str, range(0, 256, 256 >> bits)))
        options.append(rf"(?:{IPV4_BYTE}\.){{{whole}}}(?:{last})(?:\.0){{{3 - whole}}}/{prefix}")
    return f"(?:{'|'.join(options)})"


def _ipv6_network() -> str:
    """An address and a prefix length that covers every group that is written out."""
    prefixes = ("|".join(map(str, range(16 * n, 129))) for n in range(8))
    options = (f"{ipv6_groups(n, n)}::/(?:{lengths})" for n, lengths in enumerate(prefixes))
    return f"(?:{IPV6}/128|{'|'.join(options)})"


_IPV4_INTERFACE = rf"{IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"

# A pattern for each format that only Pydantic writes. None allows any text.
PYDANTIC_FORMATS: dict[str, str | None] = {
    **{f"uuid{version}": formats.uuid(version) for version in range(1, 9)},
    "multi-host-uri": formats.URL_WITH_HOST,
    "name-email": rf"(?:{EMAIL}|[a-zA-Z]{{1,30}}(?: [a-zA-Z]{{1,30}}){{0,3}} <{EMAIL}>)",
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    "fraction": r"-?\d{1,15}(?:/[1-9]\d{0,14})?",
    **dict.fromkeys(["path", "file-path", "directory-path"]),
}


def replacement_for(pattern: str) -> str | None:
    """For a pattern that a library writes and llguidance cannot run, a stricter one that it can.

    These look ahead in ways that `patterns.split_look_aheads` cannot take apart, so they are known
    by their text. If a library changes one, it is treated like any other look-ahead.
    """
    if pattern == _ZOD_DURATION:
        return anchored(formats.STANDARD["duration"])
    limits = _decimal_limits(pattern)
    return anchored(_decimal_pattern(*limits)) if limits else None


def restrict_decimal(part: Schema) -> None:
    """If the part is a `Decimal` or a `Fraction`, keep only the forms that Pydantic will accept.

    Either is written as `anyOf` a number and a string. Pydantic puts the bounds only on the number
    and the limits on digits only on the string, but checks both, whichever form it is given.
    """
    options = [as_dict(option) for option in as_list(part.get("anyOf"))]
    for number, string in itertools.pairwise(options):
        limits = _decimal_limits(str(string.get("pattern")))
        if number.get("type") != "number" or not (limits or string.get("format") == "fraction"):
            continue
        if not number.keys().isdisjoint(NUMERIC):
            add_rule(string, False)
        elif limits and limits != (None, None):
            add_rule(number, False)
        add_rule(number, _decimal_number(*limits or ()))


def _decimal_limits(pattern: str) -> tuple[int | None, int | None] | None:
    """Read `max_digits` and `decimal_places` back from the pattern that Pydantic 2.12 writes.

    The result is None for any other pattern. Pydantic 2.14 writes no pattern for a `Decimal`.
    """
    if not pattern.startswith(_DECIMAL_START):
        return None
    counts = [int(count) for count in _DIGIT_COUNT.findall(pattern)]
    # The rest of the pattern, with # in place of each count such as {0,2}.
    shape = _DIGIT_COUNT.sub("#", pattern.removeprefix(_DECIMAL_START)).replace("#$|", "#|")
    if shape == r"\d*\.?\d*$":
        return None, None
    if shape == r"\d*\.?\d#0*$":
        return None, counts[0]
    if shape == r"(?:\d#|(?=[\d.]#0*$)\d*\.\d*0*$)":
        return counts[0], None
    if shape == r"(?:\d#|(?=[\d.]#0*$)\d#\.\d#0*$)":
        return counts[1] - 1, counts[3]
    return None


def _decimal_number(digits: int | None = None, places: int | None = None) -> Schema:
    """Keywords that keep a JSON number to `digits` digits in all, and `places` after the point."""
    if digits is None:
        rules: Schema = {"minimum": -_LARGEST_DECIMAL, "maximum": _LARGEST_DECIMAL}
    else:
        # Bounds cannot count digits, so they are shared out between the two sides of the point.
        places = digits // 2 if places is None else min(places, digits)
        limit = 10 ** (digits - places)
        rules = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
    if places is not None:
        rules["multipleOf"] = float(f"1e-{min(places, _MAX_DECIMAL_PLACES)}")
    return rules


def _decimal_pattern(digits: int | None = None, places: int | None = None) -> str:
    """A pattern for numbers with at most `digits` digits in all, and `places` after the point."""

    def number(before: int | None, after: int | None) -> str:
        head = "0" if before == 0 else rf"(?:0|[1-9]\d{{0,{'' if before is None else before - 1}}})"
        return head if after == 0 else rf"{head}(?:\.\d{{1,{after or ''}}})?"

    if digits is None:
        return f"-?{number(None, places)}"
    if places == digits:  # Pydantic counts the 0 of "0" and "0.0" as a digit before the point
        return "-?0\\.(?:" + "|".join(rf"\d{{{n}}}[1-9]" for n in range(digits)) + ")"
    if places is not None:
        return f"-?{number(max(digits - places, 0), min(places, digits))}"
    return f"-?(?:{'|'.join(number(digits - after, after) for after in range(digits))})"


_KEY_PATTERNS = {"integer": formats.INTEGER, "number": formats.NUMBER, "boolean": "true|false"}
_SCALAR_PATTERNS = {
    "string": r'"(?:[^"\\\x00-\x1f]|\\["\\nrt])*"',
    "null": "null",
    **_KEY_PATTERNS,
}


def is_pydantic_class(value: object) -> bool:
    # Pydantic is not imported here: a program that has such a class has imported it already.
    main = sys.modules.get("pydantic.main")
    base = getattr(main, "BaseModel", ())
    return (
        isinstance(value, type) and issubclass(value, base) and hasattr(base, "model_json_schema")
    )


def schema_of(model: Any, *, for_check: bool = False) -> Schema:
    """The JSON schema of a Pydantic class, with the rules that Pydantic checks but leaves out.

    With `for_check`, it lacks the rules of sets, dicts and unions of which Pydantic is the judge.
    """
    base = sys.modules["pydantic.json_schema"].GenerateJsonSchema
    generator = type("Generator", (_StricterSchemas, base), {})
    root = dict(model.model_json_schema(schema_generator=generator))
    for part in reachable(root).values():
        for keyword, value in part.pop(_OWN_RULES, {}).items():
            if for_check and part.get(keyword) == value:
                branches = part.pop(keyword)
                if keyword == "oneOf":
                    add_rule(part, {"anyOf": branches})
        if part.get("format") in formats.NO_PATTERN:
            del part["format"]  # it needs no warning, since Pydantic checks the answer
        if part.get("contentMediaType") == "application/json" and "pattern" not in part:
            part["pattern"] = anchored(_json_text(root, part.get("contentSchema"), MAX_JSON_DEPTH))
    return root


def _json_text(root: Schema, schema: object, depth: int) -> str:
    """For a `Json[...]` field, a pattern for JSON text with the types and keys of `schema`."""

    def comma_separated(item: str) -> str:
        return f"(?:{item}(?:, ?{item})*)?"

    def patterns_of(part: Schema) -> list[str]:
        if (values := own_values(part)) is not None:
            return [_json_literal(value) for value in values.values()]
        types = own_types(part)
        options = [pattern for name, pattern in _SCALAR_PATTERNS.items() if name in types]
        if "array" in types and depth > 0:
            items = [_json_text(root, item, depth - 1) for item in part.get("prefixItems", ())]
            if not (inside := ", ?".join(items)):
                inside = comma_separated(_json_text(root, part.get("items"), depth - 1))
            options.append(rf"\[{inside}\]")
        if "object" in types and depth > 0:
            inside = ", ?".join(
                f"{_json_literal(name)}: ?{_json_text(root, member, depth - 1)}"
                for name, member in part.get("properties", {}).items()
            )
            if not inside:
                other = _json_text(root, part.get("additionalProperties"), depth - 1)
                inside = comma_separated(f"{_SCALAR_PATTERNS['string']}: ?{other}")
            options.append(rf"\{{{inside}\}}")
        return options

    leaves = [part for part in Resolver(root).applicable(as_dict(schema)) if not is_combined(part)]
    options = [pattern for part in leaves for pattern in patterns_of(part)]
    return "(?:" + ("|".join(options) or r"[^\s\S]") + ")"  # with no option, nothing matches


def _json_literal(value: object) -> str:
    return escape(json.dumps(value, ensure_ascii=False))


def _string(pattern: str) -> Schema:
    return {"type": "string", "pattern": anchored(pattern)}


def _with_own_rules_marked(schema: Schema) -> Schema:
    return schema | {_OWN_RULES: {key: schema[key] for key in _JUDGED_BY_PYDANTIC if key in schema}}


class _StricterSchemas:
    """A mixin for Pydantic's `GenerateJsonSchema`, which has one method for each type.

    A method is given the type's "core schema", which holds all that Pydantic will validate.
    """

    def _inherited(self, method: str, core: Schema) -> Schema:
        return dict(getattr(super(), method)(core))

    def decimal_schema(self, core: Schema) -> Schema:
        number = self._inherited("decimal_schema", core).get("anyOf", [{"type": "number"}])[0]
        digits, places = core.get("max_digits"), core.get("decimal_places")
        # A pattern counts digits exactly, but only a number can have bounds.
        if number.keys().isdisjoint(NUMERIC):
            return _string(_decimal_pattern(digits, places))
        return {"type": "number", "allOf": [number, _decimal_number(digits, places)]}

    def complex_schema(self, core: Schema) -> Schema:
        return _string(rf"{formats.NUMBER}(?:j|[+-]\d+(?:\.\d+)?j)?")

    def datetime_schema(self, core: Schema) -> Schema:
        if core.get("tz_constraint") == "naive":
            return _string(formats.LOCAL_DATE_TIME)
        return self._inherited("datetime_schema", core)

    def url_schema(self, core: Schema) -> Schema:
        if not (schemes := core.get("allowed_schemes")):
            return self._inherited("url_schema", core)
        with_host = formats.url("|".join(map(re.escape, schemes)))
        longest = {"maxLength": core["max_length"]} if core.get("max_length") else {}
        return _string(formats.FILE_URL if schemes == ["file"] else with_host) | longest

    def multi_host_url_schema(self, core: Schema) -> Schema:
        return self.url_schema(core)

    def set_schema(self, core: Schema) -> Schema:
        return _with_own_rules_marked(self._inherited("set_schema", core))

    def frozenset_schema(self, core: Schema) -> Schema:
        return _with_own_rules_marked(self._inherited("frozenset_schema", core))

    def tagged_union_schema(self, core: Schema) -> Schema:
        return _with_own_rules_marked(self._inherited("tagged_union_schema", core))

    def dict_schema(self, core: Schema) -> Schema:
        """Adds what the keys must be, which Pydantic leaves out for `dict[int, X]` and the like."""
        schema = self._inherited("dict_schema", core)
        if "keys_schema" in core and schema.keys().isdisjoint(
            ("propertyNames", "patternProperties")
        ):
            keys = self._inherited("generate_inner", core["keys_schema"])
            if "enum" in keys or "const" in keys:
                schema["propertyNames"] = keys
            elif pattern := _KEY_PATTERNS.get(str(keys.get("type"))):
                schema["propertyNames"] = _string(pattern)
        return _with_own_rules_marked(schema)
