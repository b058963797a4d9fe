"""The API that the manual shows, and whether today's code still offers a release's.

Run as a program, this prints a line for each name, command and flag in the manual:

    pyllama.Batch.add: method(tokens, pos=None, seq=0, logits='last')
    $ pyllama chat --stop: takes 1, repeats, default None

`breaks` looks each such name up again and compares. A name that the manual does not show has no
line, and may change freely. We ask the running code, because a static reader such as griffe sees
neither the signatures that `@borrows` makes nor click's flags.
"""

import ast
import functools
import importlib.util
import inspect
import os
import re
import sys
import typing
from inspect import Parameter
from pathlib import Path

import pyllama
from pyllama.cli.program import program

# The manual uses these without spelling out their full names.
_ALSO_SHOWN = [
    "pyllama.bindgen.BindgenError",
    "pyllama.bindgen.model.Api",
    "pyllama.bindgen.model.Function",
    "pyllama.raw.build",
    *(
        f"pyllama.testing.fixtures.{name}"
        for name in ("no_leaks", "other_thread", "tiny_model", "tiny_model_path")
    ),
]
# Users are given objects of these classes, and never construct them.
_NOT_CONSTRUCTED = {"Completion", "Memory", "Parcel", "State", "Store"}
_SPECIAL_METHODS = re.compile(r"__(a?(enter|exit|iter|next)|await|call|len|contains|\w+item)__")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Importing Ray starts nothing, but Ray reads these at import (see tests/local_ray.py).
RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def shown(docs):
    """What the manual in the folder `docs` shows, as `{name: description}`."""
    manual = "\n".join(page.read_text("utf-8") for page in docs.glob("*.md"))
    words = set(re.findall(r"[\w-]+", manual))
    rendered = re.findall(r"^::: (\S+)", manual, re.MULTILINE)
    rendered += [f"{path}.{name}" for path in rendered for name in _exports(_find(path))]
    named = re.findall(r"\bpyllama(?:\.\w+)+", manual) + _ALSO_SHOWN
    for module, names in re.findall(r"from (pyllama\S*) import ([\w, ]+)", manual):
        named += [f"{module}.{name}" for name in re.findall(r"\w+", names)]
    named += [f"pyllama.{name}" for name in _exports(_find("pyllama.errors"))]

    # The reference renders all members of a class. Other pages show the members that they mention.
    names = {*rendered, *named}
    for path in filter(lambda path: inspect.isclass(_find(path)), list(names)):
        members = _members(_find(path))
        names |= {f"{path}.{name}" for name in members if path in rendered or name in words}
        names |= {f"{path}.{name}" for name in members if _SPECIAL_METHODS.fullmatch(name)}
    names |= {name for name in _command_line() if set(name.split()[1:]) <= words}
    return {name: what for name in sorted(names) if (what := describe(name))}


def breaks(released):
    """Why a program that uses the `released` API may fail today, by name. Additions pass."""
    reasons = {}
    for name, old in released.items():
        if (new := describe(name)) is None:
            reasons[name] = "is gone"
        elif not _still_offers(old, new):
            reasons[name] = f"was `{old}`, and is `{new}`"
    return reasons


def describe(name):
    """What the name is today, or None if there is no such thing."""
    if name.startswith("$"):
        return _command_line().get(name)
    path, _, last = name.rpartition(".")
    if inspect.isclass(owner := _find(path)):
        return _describe_member(owner, last) if last in _members(owner) else None
    value = _find(name)
    if inspect.isclass(value):
        return _describe_class(value)
    if inspect.isfunction(inspect.unwrap(value)):
        return _signature("function", value)
    return None if value is None else "module" if inspect.ismodule(value) else "attribute"


def _find(name):
    """The value that `from package import name` would give, or None."""
    value = pyllama
    for part in name.split(".")[1:]:
        if hasattr(value, "__path__") and not hasattr(value, part):
            module = f"{value.__name__}.{part}"
            value = importlib.util.find_spec(module) and importlib.import_module(module)
        else:
            value = getattr(value, part, None)
    return getattr(value, "func_or_class", value)  # Ray wraps the class of a deployment


def _exports(value):
    if not inspect.ismodule(value):
        return []
    defined = [name for name, each in vars(value).items() if _is_ours(each) and name[0] != "_"]
    return getattr(value, "__all__", defined)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("pyllama")


def _members(cls):
    """The public names that the class and its bases in pyllama declare."""
    bases = filter(_is_ours, cls.__mro__)
    names = {name for base in bases for name in [*inspect.get_annotations(base), *vars(base)]}
    return {name for name in names if name[0] != "_" or _SPECIAL_METHODS.fullmatch(name)}


def _describe_member(cls, name):
    member = inspect.getattr_static(cls, name, None)
    if _SPECIAL_METHODS.fullmatch(name):
        return "special method"
    if isinstance(member, classmethod | staticmethod):
        return _signature("classmethod", getattr(cls, name))
    return _signature("method", member, skip=1) if inspect.isfunction(member) else "attribute"


def _describe_class(cls):
    if issubclass(cls, BaseException):  # what matters is which `except` clauses catch it
        return "error: " + " ".join(base.__name__ for base in cls.__mro__[1:-2])
    # A class with both has a `__new__` that takes anything.
    constructors = [each for each in (cls.__init__, cls.__new__) if inspect.isfunction(each)]
    if cls.__name__ in _NOT_CONSTRUCTED or not constructors:
        return "class"
    # One more field in a named tuple would break the programs that unpack it.
    kind = f"tuple of {len(cls._fields)}" if issubclass(cls, tuple) else "class"
    return _signature(kind, constructors[0], skip=1)


def _signature(kind, function, skip=0):
    """`**options: Unpack[Options]` is written as its keywords, each with the default `...`."""
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if typing.get_origin(each.annotation) is typing.Unpack:
            keywords = typing.get_args(each.annotation)[0].__annotations__
            parameters += [Parameter(name, each.KEYWORD_ONLY, default=...) for name in keywords]
        elif not each.name.startswith("_"):
            parameters.append(Parameter(each.name, each.kind, default=_literal(each.default)))
    awaited = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"{'async ' * awaited}{kind}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def _literal(default):
    """The default, or a name for it if it cannot be written as a literal."""
    try:
        return default if default is Parameter.empty else ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return f"<{getattr(default, '__name__', type(default).__name__)}>"


@functools.cache
def _command_line(path="$ pyllama", command=program):
    """Each command, as a signature of its arguments and required flags; each flag; each choice."""
    api, arguments = {}, []
    for info in (parameter.to_info_dict() for parameter in command.params):
        default = _literal(info["default"] or None if info.get("is_flag") else info["default"])
        if info["required"] or info["param_type_name"] == "argument":
            name = info["name"] + ("" if info["required"] else f"={default!r}")
            arguments.append("*" + info["name"] if info["nargs"] == -1 else name)
        kind = "flag" if info.get("is_flag") else f"takes {info['nargs']}"
        for flag in info["opts"] + info["secondary_opts"]:
            if flag.startswith("-"):
                api[f"{path} {flag}"] = f"{kind}{', repeats' * info['multiple']}, default {default}"
            choices = info["type"].get("choices", ())
            api |= {f"{path} {flag} {choice}": "choice" for choice in choices}
    api[path] = f"command({', '.join(sorted(arguments, key=lambda each: not each.isidentifier()))})"
    for name, subcommand in getattr(command, "commands", {}).items():
        api |= _command_line(f"{path} {name}", subcommand)
    return api


def _still_offers(old, new):
    if old.startswith("error: "):
        return set(old.split()) <= set(new.split())
    (old_kind, _, old_parameters), (new_kind, _, new_parameters) = (
        each.removesuffix(")").partition("(") for each in (old, new)
    )
    if old in (new, new_kind):  # a class may gain a constructor
        return True
    if old_kind != new_kind or not old.endswith(")") or not new.endswith(")"):
        return False
    return _takes_the_same_calls(_parameters(old_parameters), _parameters(new_parameters))


def _parameters(text):
    return list(inspect.signature(eval(f"lambda {text}: None")).parameters.values())


def _takes_the_same_calls(old, new):
    unmatched = list(new)
    for position, before in enumerate(old):
        if before.kind in _VARIADIC:
            same = [each for each in new if each.kind == before.kind]
        elif before.kind == before.KEYWORD_ONLY:
            by_name = (before.KEYWORD_ONLY, before.POSITIONAL_OR_KEYWORD)
            same = [each for each in new if each.name == before.name and each.kind in by_name]
        else:
            same = [each for each in new[position : position + 1] if _same_positional(before, each)]
        if not same or not _same_default(before.default, same[0].default):
            return False
        if before.kind == before.VAR_POSITIONAL and new.index(same[0]) != position:
            return False  # a new parameter would take the first of `*args`
        unmatched.remove(same[0])
    return all(each.default is not each.empty or each.kind in _VARIADIC for each in unmatched)


def _same_positional(old, new):
    if old.kind == old.POSITIONAL_ONLY:  # no caller could use its name, which may so change
        return new.kind in (old.POSITIONAL_ONLY, old.POSITIONAL_OR_KEYWORD)
    return (old.name, old.kind) == (new.name, new.kind)


def _same_default(old, new):
    if old is Parameter.empty or new is Parameter.empty:
        return old is Parameter.empty
    return ... in (old, new) or repr(old) == repr(new)  # a TypedDict does not give its defaults


if __name__ == "__main__":
    os.environ |= RAY_ENVIRONMENT
    for name, what in shown(Path(sys.argv[1] if sys.argv[1:] else "docs")).items():
        print(f"{name}: {what}")
