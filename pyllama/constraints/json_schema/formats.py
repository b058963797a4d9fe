"""A pattern for each string `format`.

llguidance knows few formats, and its own are too loose: they allow the 29th of any February, and
the URL `http:`. A pattern here allows only strings that both the standard and the usual parsers
accept, so it leaves out some valid but rare ones, such as a time with a leap second.
"""

MAX_EMAIL_LENGTH = 254

_HEX = "[0-9a-fA-F]"
# There is no year 0. A leap year ends in a multiple of four, or is such a multiple of centuries.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"  # noqa: E501
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_HH_MM = r"(?:[01]\d|2[0-3]):[0-5]\d"
_CLOCK = rf"{_HH_MM}:[0-5]\d(?:\.\d{{1,9}})?"
_TIME = f"{_CLOCK}(?:[zZ]|[+-]{_HH_MM})"
_N = r"\d{1,6}"
_DURATION_TIME = rf"T(?:\d{{1,5}}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|\d{{1,8}}S)"
_DURATION_DATE = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

IPV4_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{IPV4_BYTE}(?:\.{IPV4_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_PORT = r"(?:6553[0-5]|655[0-2]\d|65[0-4]\d\d|6[0-4]\d{3}|[1-5]\d{4}|[1-9]\d{0,3})"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_LAST_LABEL = "[a-zA-Z](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"  # digits would make it an IP address
_IN_URL = rf"(?:[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_IN_MAILBOX = r"[\w!#$%&'*+/=?^`{|}~-]"
_MAIL_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,31}"  # at most 63 characters
EMAIL = rf"{_IN_MAILBOX}+(?:\.{_IN_MAILBOX}+)*@(?:{_MAIL_LABEL}\.)+[a-zA-Z]{{2,24}}"


def ipv6_groups(least: int, most: int) -> str:
    """From `least` to `most` groups of hexadecimal digits, with colons between them."""
    some = f"{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if most == 0 else some if least else f"(?:{some})?"


_SHORTENED = "|".join(f"{ipv6_groups(n, n)}::{ipv6_groups(0, 7 - n)}" for n in range(8))
IPV6 = f"(?:{ipv6_groups(8, 8)}|{_SHORTENED})"


def url(schemes: str) -> str:
    """The URLs that have a host, and a scheme that this pattern matches."""
    host = rf"(?:(?:{_LABEL}\.)*{_LAST_LABEL}|{IPV4}|\[{IPV6}\])"
    user = r"(?:[\w.~-]+(?::[\w.~!$&*+=-]+)?@)?"
    return rf"(?:{schemes})://{user}{host}(?::{_PORT})?(?:[/?]{_IN_URL}*)?(?:#{_IN_URL}*)?"


def uuid(version: object, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    """Before the padding come only those letters whose unused bits are zero."""
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


INTEGER = r"0|-?[1-9]\d{0,14}"
NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+)?"
FILE_URL = f"file:///{_IN_URL}*"
LOCAL_DATE_TIME = f"{_DATE}T{_CLOCK}"
# URL parsers demand a host after ftp, http, https, ws and wss, and treat file in their own way. A
# pattern cannot say "any but those", so `_SCHEME`, which needs no host, avoids f, h and w.
_SCHEME = "[a-eg-vx-z][a-z0-9+.-]*"
# Any scheme but those that start with "fi", as file does.
URL_WITH_HOST = url(f"{_SCHEME}|[hw][a-z0-9+.-]*|f(?:[a-hj-z][a-z0-9+.-]*)")
_URI = rf"{URL_WITH_HOST}|{FILE_URL}|{_SCHEME}:(?:[\w+]|///){_IN_URL}*(?:#{_IN_URL}*)?"
_RELATIVE = rf"(?:/?[\w.~-]+(?:[/?]{_IN_URL}*)?|/)?(?:#{_IN_URL}*)?"

# The formats that JSON Schema defines.
STANDARD = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|{_N}W)",
    "email": EMAIL,
    "idn-email": EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "uuid": uuid(_HEX, _HEX),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
}
# Formats that the standard lacks, but OpenAPI or several libraries have. None allows any text.
COMMON = {
    "url": _URI,
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "jwt": r"eyJ[\w-]+\.[\w-]+\.[\w-]*",
    "binary": None,
    "password": None,
}
# These do restrict a string, but in ways that no pattern can express.
NO_PATTERN = ("regex", "zoneinfo")
