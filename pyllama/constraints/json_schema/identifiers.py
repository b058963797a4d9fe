"""Finds the target of a reference, through `$id`, `$anchor` and their dynamic forms.

    {"$id": "http://x/order", "$defs": {"a": {"$id": "item", "$defs": {"b": {"$anchor": "size"}}}}}

Here the root and "a" are *resources*, each with a URI of its own. From the root, "b" can be named
as "#/$defs/a/$defs/b", "item#/$defs/b" or "item#size". Nothing is ever fetched.
"""

import contextlib
from collections import defaultdict
from urllib.parse import unquote, urljoin

from pyllama.constraints.json_schema.parts import DEPENDENCIES, MAP_TO_SCHEMAS, Schema, pointed_at

_MAX_URI = 2000  # each inner `$id` makes a copy of the URI around it
_HOLD_VALUES = ("enum", "const", "default", "examples")
_HOLD_NAMES = (*MAP_TO_SCHEMAS, *DEPENDENCIES, "$defs", "definitions")

DynamicScope = dict[str, Schema]
"""For each dynamic anchor, its target in the outermost resource on the way to a part."""


class Identifiers:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._uris: dict[int, str] = {}  # of the resource around each part, by the part's `id`
        self._resources: dict[str, Schema] = {}
        self._anchors: dict[tuple[str, str], Schema] = {}
        self._dynamic_anchors: dict[str, DynamicScope] = defaultdict(dict)
        draft = str(root.get("$schema"))
        self._id_keyword = "id" if "draft-03" in draft or "draft-04" in draft else "$id"
        self._ignores_id_beside_ref = "draft-0" in draft
        # Definitions may stand under any key, such as OpenAPI's "components", so all are entered.
        todo: list[tuple[object, str]] = [(root, "")]
        while todo:
            part, uri = todo.pop()
            if isinstance(part, list):
                todo += ((item, uri) for item in part)
            elif isinstance(part, dict):
                uri = self._add(part, uri)
                for key, held in part.items():
                    if key in _HOLD_NAMES and isinstance(held, dict):
                        todo.append((list(held.values()), uri))
                    elif key not in _HOLD_VALUES:
                        todo.append((held, uri))

    def scope_at(self, part: object, outer: DynamicScope) -> DynamicScope:
        """The scope inside a part that is reached from the scope `outer`."""
        own = self._dynamic_anchors.get(self._uris.get(id(part), ""), {})
        return outer if own.keys() <= outer.keys() else own | outer

    def target(self, part: Schema, keyword: str, scope: DynamicScope) -> object:
        """What the part's `$ref`, `$dynamicRef` or `$recursiveRef` means. None if not found."""
        address, _, fragment = part[keyword].partition("#")
        uri, fragment = _joined(self._uris.get(id(part), ""), address), unquote(fragment)
        if keyword != "$ref" and fragment in self._dynamic_anchors.get(uri, ()):
            return scope.get(fragment, self._dynamic_anchors[uri][fragment])
        if fragment and not fragment.startswith("/"):
            return self._anchors.get((uri, fragment))
        target = pointed_at(self._resources.get(uri), fragment)
        # Many schemas use an inner `$id` as a mere label, and still point from the root.
        return pointed_at(self._root, fragment) if target is None and not address else target

    def _add(self, part: Schema, outer_uri: str) -> str:
        """Note the part's identifiers, and return the URI of its resource."""
        given = part.get(self._id_keyword)
        if "$ref" in part and self._ignores_id_beside_ref and part is not self._root:
            given = None
        address, _, old_anchor = given.partition("#") if isinstance(given, str) else ("", "", "")
        uri = self._uris[id(part)] = _joined(outer_uri, address)
        self._resources.setdefault(uri, part)
        for anchor in (old_anchor, part.get("$anchor"), part.get("$dynamicAnchor")):
            if anchor and isinstance(anchor, str):
                self._anchors.setdefault((uri, anchor), part)
        dynamic = "" if part.get("$recursiveAnchor") is True else part.get("$dynamicAnchor")
        if isinstance(dynamic, str):
            self._dynamic_anchors[uri].setdefault(dynamic, part)
        return uri


def _joined(base: str, address: str) -> str:
    with contextlib.suppress(ValueError):
        return urljoin(base, address)[:_MAX_URI] if address else base
    return address[:_MAX_URI]
