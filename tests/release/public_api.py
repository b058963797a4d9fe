"""Prints the public API, a name on each line, and tells whether one API keeps another.

It asks the running code. A static reader such as griffe sees neither the signatures that
`@borrows` makes, nor the keywords behind `**params`, nor click's flags.
"""

import ast
import importlib
import inspect
import os
import re
import sys
import tempfile
import textwrap
import warnings
from inspect import Parameter
from pathlib import Path

import pyllama
from pyllama.cli.program import program
from pyllama.testing import write_tiny_model

MODULES = [
    "pyllama",
    "pyllama.bindgen",
    "pyllama.bindgen.model",
    "pyllama.errors",
    "pyllama.hub",
    "pyllama.ownership",
    "pyllama.raw",
    "pyllama.session",
    "pyllama.stores",
    "pyllama.testing",
    "pyllama.testing.fixtures",
    "pyllama.testing.models.llama",
]
# Users are given these, and never construct them.
_HANDED_OUT = {"Completion", "Memory", "Parcel", "State"}
_PROTOCOLS = re.compile(r"__(a?(enter|exit|iter|next)|await|call|len|contains|\w+item)__")


def describe(modules=MODULES):
    """What each public name is, by name."""
    api, seen = {}, {}
    for module in map(importlib.import_module, modules):
        api[module.__name__] = "module"
        for name in _exported(module):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(value):
                api |= _value(path, value)
            elif seen.setdefault(value, path) == path:
                api |= _class(path, value)
            else:
                api[path] = f"same as {seen[value]}"
    if "pyllama" in modules:
        info = pyllama.system_info()
        api |= _members("pyllama.system_info()", type(info))
        api |= _members("pyllama.system_info().devices[0]", type(info.devices[0]))
        api |= {f"dir(pyllama) {name}": "listed" for name in {*dir(pyllama)} - {*pyllama.__all__}}
        api |= _keywords() | _command("$ pyllama", program)
    return api


def breaks(released, current):
    """Why a program written against `released` may fail on `current`. Additions are no reason."""
    current = _without_aliases(current)
    for name, old in _without_aliases(released).items():
        if (new := current.get(name)) is None:
            yield f"{name} is gone"
        elif new != old and not _accepts_the_same_calls(old, new):
            yield f"{name} was `{old}`, and is `{new}`"


def parse(text):
    return dict(line.split(": ", 1) for line in text.splitlines())


def _without_aliases(api):
    whole = dict(api)
    for alias, what in api.items():
        if what.startswith("same as "):
            first = re.compile(rf"\b{re.escape(what.removeprefix('same as '))}\b")
            whole |= {first.sub(alias, name): api[name] for name in api if first.search(name)}
    return whole


def _exported(module):
    return getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)))
        and inspect.unwrap(value).__module__.startswith(module.__name__)
    ]


def _value(path, value):
    if inspect.ismodule(value):
        return {path: "module"}
    if path == "pyllama.raw.build":
        return _members(path, type(value))
    if path == "pyllama.ray.EngineDeployment":
        return _class(path, value.func_or_class)
    if isinstance(value, str):
        return {path: repr(value)}
    if inspect.isfunction(inspect.unwrap(value)):
        return {path: _signature("function", value)}
    return {path: "attribute"}


def _class(path, cls):
    own_constructor = any(
        {"__init__", "__new__"} & vars(base).keys() for base in cls.__mro__ if _is_ours(base)
    )
    constructed = own_constructor and not getattr(cls, "_is_protocol", False)
    constructed = constructed and cls.__name__ not in _HANDED_OUT
    api = {path: "class"}
    if constructed:  # a `__new__` beside an `__init__` takes anything
        constructor = cls.__init__ if inspect.isfunction(cls.__init__) else cls.__new__
        api[path] = _signature("class", constructor, skip=1)
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or _is_exported(base):
            api[f"{path} < {base.__name__}"] = "base"
    if issubclass(cls, tuple):  # one more field would break unpacking
        api[f"len({path})"] = str(len(cls._fields))
    return api | _members(path, cls)


def _is_ours(cls):
    return cls.__module__.startswith("pyllama")


def _is_exported(cls):
    modules = map(importlib.import_module, MODULES)
    return any(cls.__name__ in _exported(module) for module in modules)


def _members(path, cls):
    api = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        for name in [*inspect.get_annotations(base), *_assigned(base), *vars(base)]:
            if _PROTOCOLS.fullmatch(name):
                api[f"{path}.{name}"] = "method"
            elif not name.startswith("_"):
                member = inspect.getattr_static(cls, name, None)
                api[f"{path}.{name}"] = _member(member)
                if isinstance(member, property) and member.fset:
                    api[f"{path}.{name} ="] = "setter"
    return api


def _assigned(cls):
    """The attributes that its constructor sets."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"])))
    except (KeyError, OSError):  # it has none, or a generated one
        return []
    stored = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", 0), ast.Store))
    return [node.attr for node in stored if re.fullmatch(r"self\.\w+", ast.unparse(node))]


def _member(member):
    if isinstance(member, staticmethod):
        return _signature("classmethod", member.__func__)
    if isinstance(member, classmethod):
        return _signature("classmethod", member.__func__, skip=1)
    return _signature("method", member, skip=1) if inspect.isfunction(member) else "attribute"


def _signature(kind, function, skip=0):
    parameters = [
        each.replace(annotation=Parameter.empty, default=_default(each.default))
        for each in list(inspect.signature(function).parameters.values())[skip:]
    ]
    awaited = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"{'async ' * awaited}{kind}{inspect.Signature(parameters)}"


def _default(value):
    if value is Parameter.empty:
        return value
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return value


def _keywords():
    """The names that constructors take, which `**params` hides. A refusal lists them."""

    def refusal(make, name):
        try:
            make(**{name: None}).close()
        except TypeError as error:
            return str(error)
        return ""

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = write_tiny_model(Path(folder, "tiny.gguf"))
        with pyllama.Model(path) as model:
            small = {"n_ctx": 256, "n_threads": 1}
            makers = {
                "Model": lambda **params: pyllama.Model(path, **params),
                "Context": lambda **params: pyllama.Context(model, **small | params),
                "Session": lambda **params: pyllama.Session(model, **small | params),
                "Engine": lambda **params: pyllama.Engine(model, **small | params),
            }
            return {
                f"pyllama.{owner}({name}=)": "keyword"
                for owner, make in makers.items()
                for name in re.findall(r"\w+", refusal(make, "_" * 40))
                if not refusal(make, name)
            }


def _command(path, command):
    api, needed = {}, []
    for info in (parameter.to_info_dict() for parameter in command.params):
        default = _default(info["default"] or None if info.get("is_flag") else info["default"])
        if info["param_type_name"] == "argument":
            name = info["name"] + ("" if info["required"] else f"={default!r}")
            needed.append("*" + info["name"] if info["nargs"] == -1 else name)
        elif info["required"]:
            needed.append(info["name"])
        kind = "flag" if info.get("is_flag") else f"takes {info['nargs']}"
        for flag in info["opts"] + info["secondary_opts"]:
            if flag.startswith("-"):
                api[f"{path} {flag}"] = f"{kind}{', repeats' * info['multiple']}, default {default}"
            for choice in info["type"].get("choices", ()):
                api[f"{path} {flag} {choice}"] = "choice"
    for flag in command.context_settings.get("help_option_names", ()):
        api[f"{path} {flag}"] = "help"
    api[path] = f"command({', '.join(sorted(needed, key=lambda each: not each.isidentifier()))})"
    for name, subcommand in getattr(command, "commands", {}).items():
        api |= _command(f"{path} {name}", subcommand)
    return api


def _accepts_the_same_calls(old, new):
    (old_kind, _, old), (new_kind, _, new) = old.partition("("), new.partition("(")
    if old_kind != new_kind or not old or not new:
        return old_kind == new_kind and not old  # a class may gain a constructor
    old, new = (ast.parse(f"def f({text}: ...").body[0].args for text in (old, new))
    if (old.vararg and not new.vararg) or (old.kwarg and not new.kwarg):
        return False
    old_order, new_order = ([a.arg for a in it.posonlyargs + it.args] for it in (old, new))
    if len(new_order) < len(old_order) or (old.vararg and len(new_order) > len(old_order)):
        return False
    # A name that callers could never use may change.
    unnamed = len(old.posonlyargs)
    renamed = dict(zip(old_order[:unnamed], new_order, strict=False))
    before = {renamed.get(name, name): value for name, value in _defaults(old).items()}
    after = _defaults(new)
    return (
        len(new.posonlyargs) <= unnamed
        and new_order[unnamed : len(old_order)] == old_order[unnamed:]
        and all(name in after and value in (None, after[name]) for name, value in before.items())
        and all(value is not None for name, value in after.items() if name not in before)
    )


def _defaults(arguments):
    """Each argument's default as text, or None if it is required."""
    positional = arguments.posonlyargs + arguments.args
    required = [None] * (len(positional) - len(arguments.defaults))
    values = required + arguments.defaults + arguments.kw_defaults
    pairs = zip(positional + arguments.kwonlyargs, values, strict=True)
    return {argument.arg: value and ast.unparse(value) for argument, value in pairs}


if __name__ == "__main__":
    # Ray is only imported, but it reads these as it is (see tests/local_ray.py).
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    for name, what in sorted(describe(sys.argv[1:] or [*MODULES, "pyllama.ray"]).items()):
        print(f"{name}: {what}")
