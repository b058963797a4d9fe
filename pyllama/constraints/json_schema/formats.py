"""String formats as patterns, whose strings both the standard and Pydantic accept.

llguidance knows few formats, and its own allow the 29th of any February and the URL `http:`.
"""

from pyllama.constraints.json_schema import decimals
from pyllama.constraints.json_schema.parts import Schema, also, as_list
from pyllama.constraints.json_schema.values import own_types

MAX_EMAIL = 254

_HEX = "[0-9a-fA-F]"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"  # noqa: E501
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_CLOCK = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?"
_TIME = f"{_CLOCK}(?:[zZ]|[+-]{_MINUTE})"
_N = r"\d{1,6}"
_HOURS = r"T(?:\d{1,5}H(?:{n}M(?:{n}S)?)?|{n}M(?:{n}S)?|\d{1,8}S)".replace("{n}", _N)
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_UP_TO_32 = r"(?:3[0-2]|[12]?\d)"
_UP_TO_128 = r"(?:12[0-8]|1[01]\d|[1-9]?\d)"
_PORT = r"(?:6553[0-5]|655[0-2]\d|65[0-4]\d\d|6[0-4]\d{3}|[1-5]\d{4}|[1-9]\d{0,3})"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_LAST_LABEL = "[a-zA-Z](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"  # digits would make it an IP address
_IN_URL = rf"(?:[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAIL_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,31}"  # at most 63 characters
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_MAIL_LABEL}\.)+[a-zA-Z]{{2,24}}"


def _groups(least: int, most: int) -> str:
    some = f"{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if most == 0 else some if least else f"(?:{some})?"


_SHORTENED = "|".join(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))
_IPV6 = f"(?:{_groups(8, 8)}|{_SHORTENED})"


def _ipv4_network() -> str:
    """The bits after the prefix are zero."""
    options = [f"{_IPV4}/32"]
    for prefix in range(32):
        whole, bits = divmod(prefix, 8)
        last = "|".join(map(str, range(0, 256, 256 >> bits)))
        options.append(rf"(?:{_BYTE}\.){{{whole}}}(?:{last})(?:\.0){{{3 - whole}}}/{prefix}")
    return f"(?:{'|'.join(options)})"


def _ipv6_network() -> str:
    """The prefix covers every group that is written."""
    prefixes = ("|".join(map(str, range(16 * n, 129))) for n in range(8))
    options = (f"{_groups(n, n)}::/(?:{lengths})" for n, lengths in enumerate(prefixes))
    return f"(?:{_IPV6}/128|{'|'.join(options)})"


def url(schemes: str) -> str:
    """The URLs that have a host, and a scheme that this pattern matches."""
    host = rf"(?:(?:{_LABEL}\.)*{_LAST_LABEL}|{_IPV4}|\[{_IPV6}\])"
    user = r"(?:[\w.~-]+(?::[\w.~!$&*+=-]+)?@)?"
    return rf"(?:{schemes})://{user}{host}(?::{_PORT})?(?:[/?]{_IN_URL}*)?(?:#{_IN_URL}*)?"


def _uuid(version: object, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


INTEGER = r"0|-?[1-9]\d{0,14}"
FILE_URL = f"file:///{_IN_URL}*"
LOCAL_DATE_TIME = f"{_DATE}T{_CLOCK}"
# Schemes that start with f, h or w are left to the lines that know which of them need a host.
_SCHEME = "[a-eg-vx-z][a-z0-9+.-]*"
_WITH_HOST = url(f"{_SCHEME}|[hw][a-z0-9+.-]*|f(?:[a-hj-z][a-z0-9+.-]*)")
_URI = rf"{_WITH_HOST}|{FILE_URL}|{_SCHEME}:(?:[\w+]|///){_IN_URL}*(?:#{_IN_URL}*)?"
_RELATIVE = rf"(?:/?[\w.~-]+(?:[/?]{_IN_URL}*)?|/)?(?:#{_IN_URL}*)?"

_STANDARD = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
}
_OF_LIBRARIES = {
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "url": _URI,
    "multi-host-uri": _WITH_HOST,
    "name-email": rf"(?:{_EMAIL}|[a-zA-Z]{{1,30}}(?: [a-zA-Z]{{1,30}}){{0,3}} <{_EMAIL}>)",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": f"{_IPV4}/{_UP_TO_32}",
    "ipv6interface": f"{_IPV6}/{_UP_TO_128}",
    "ipvanyinterface": f"{_IPV4}/{_UP_TO_32}|{_IPV6}/{_UP_TO_128}",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "jwt": r"eyJ[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?\d{1,15}(?:/[1-9]\d{0,14})?",
}
_ANY_TEXT = ("path", "file-path", "directory-path", "binary", "password")
NO_PATTERN = ("regex", "zoneinfo")  # these ask for more than a pattern can say

# zod's patterns that look around, which llguidance cannot, and their strings without that.
_WITHOUT_LOOK_AROUND = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$": r"(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}",
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$": (
        rf"{_LABEL}(?:\.{_LABEL}){{0,2}}|[a-zA-Z0-9]{{1,24}}(?:\.[a-zA-Z0-9]{{1,24}}){{0,9}}"
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?"
    r"(\d+([.,]\d+)?S)?)?)$": _STANDARD["duration"],
    r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
    r"[\p{Extended_Pictographic}\p{Emoji_Component}]+$": (
        r"[\p{Extended_Pictographic}\p{Regional_Indicator}]"
        r"[\p{Extended_Pictographic}\p{Emoji_Component}]*"
    ),
}


def whole(pattern: str) -> str:
    return f"^(?:{pattern})$"


def write_as_patterns(part: Schema) -> None:
    """Replace, in place, the formats and patterns that llguidance does not enforce well."""
    if "string" not in own_types(part):
        return
    pattern = str(part.get("pattern"))
    if simpler := _WITHOUT_LOOK_AROUND.get(pattern):
        part["pattern"] = whole(simpler)
    elif limits := decimals.limits_in(pattern):
        part["pattern"] = whole(decimals.as_pattern(*limits))
    if part.get("contentEncoding") == "base64" and "format" not in part:
        part["format"] = part.pop("contentEncoding")
    name = part.get("format")
    if not isinstance(name, str):
        return
    if (name, part.get("minLength"), part.get("maxLength")) == ("uri", 1, 2083):
        implied = url("https?")  # this is how Pydantic writes HttpUrl
    elif name in _STANDARD:
        implied = _STANDARD[name]
    elif "pattern" in part or any("pattern" in p for p in _all_of(part)):
        implied = None  # zod names its checks, and the pattern says what the name means
    elif name == "binary" and "maxLength" in part:
        implied = r"[\x00-\x7f]*"  # the length is in bytes
    elif name in _OF_LIBRARIES or name in _ANY_TEXT:
        implied = _OF_LIBRARIES.get(name)
    elif name in NO_PATTERN:
        implied = None
    else:
        return
    del part["format"]
    if implied and name.endswith("email"):
        also(part, {"maxLength": MAX_EMAIL})
    if implied and "pattern" in part:
        also(part, {"pattern": whole(implied)})
    elif implied:
        part["pattern"] = whole(implied)


def _all_of(part: Schema) -> list[Schema]:
    return [inner for inner in as_list(part.get("allOf")) if isinstance(inner, dict)]
