"""Running a chat template's Jinja, with the settings and helpers of transformers."""

import json
import re
from collections.abc import Iterator, Mapping, MappingView
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

# transformers marks the assistant's text with {% generation %}, a tag that Jinja does not have.
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")
_MUTATING_METHODS = frozenset({"append", "extend", "insert", "pop", "setdefault", "update"})
_LONGEST_LIST = 1 << 16


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a template change lists and dicts, which is safe because it is only given copies."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        mutates = type(obj) in (list, dict) and attr in _MUTATING_METHODS
        return mutates or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, list):
            if len(owner) > _LONGEST_LIST:  # a loop that appends to its own list never ends
                raise SecurityError(f"a list is past the limit of {_LONGEST_LIST} items")
            # An iterator over that list would grow with it too, so it is read out first.
            args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
        return super().call(context, function, *args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_list(value: object) -> list[Any]:
    if isinstance(value, Iterator | MappingView):
        return list(value)  # type: ignore[arg-type]
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter as transformers has it. Jinja's own would escape <, > and &."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_list, **options)


class CompiledTemplate:
    """A template's Jinja, ready to run in the sandbox."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do"],
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], source)
        tree = sandbox.parse(source.removeprefix("\N{BYTE ORDER MARK}"))
        constants = {node.value for node in tree.find_all(nodes.Const)}
        self.keys = frozenset(constants | {node.attr for node in tree.find_all(nodes.Getattr)})
        """Its literals and attribute names: all the keys that it can look up by name."""
        self.variables = frozenset(meta.find_undeclared_variables(tree))
        """The variables that it reads, and does not set itself."""
        self._template = sandbox.from_string(tree)

    def run(self, variables: Mapping[str, Any]) -> str:
        # On an error, Jinja's render() makes a reference cycle of stack frames. Those would keep
        # the caller's model in memory until the garbage collector runs.
        context = self._template.new_context({**self._aliases(variables.get("tools")), **variables})
        return "".join(self._template.root_render_func(context))

    def _aliases(self, tools: Any) -> dict[str, Any]:
        """The tools under other names: SmolLM3 reads `xml_tools`, and FireFunction `functions`."""
        aliases: dict[str, Any] = {}
        if "xml_tools" in self.variables and tools:
            aliases["xml_tools"] = tools
        if "functions" in self.variables and "tools" not in self.variables:
            functions = [tool["function"] for tool in tools or ()]
            aliases["functions"] = to_json(functions, indent=2) if functions else ""
            # The time of day is left out. It would change every prompt, and so defeat the cache.
            aliases["datetime"] = f"{datetime.now():%b %d %Y}"
        return aliases
