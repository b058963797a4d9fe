"""Derives what a function does to handles, from its signature and its rules.

For example, `llama_init_from_model(struct llama_model * model, struct llama_context_params params)`
returns a `struct llama_context *`. Both structs have a `handle` block, so argument 0 and the result
are handles. No rule makes `model` nullable, and the context's `made_by` names the function. The
struct in `params` has callbacks, which C may call later. So the facts are:

    {"handles": [[0, "llama_model", false]], "result": "llama_context", "action": "makes",
     "keeps": [1]}

`Facts` in `pyllama/checked/facts.py` explains each field.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pyllama.bindgen import model as c
from pyllama.bindgen.checks.matching import (
    Matches,
    is_callback,
    parameters_of,
    struct_name,
    target_of,
)
from pyllama.bindgen.checks.syntax import Rule, mistake


def named_by(rules: Iterable[Rule], *verbs: str) -> set[str]:
    """The parameters or fields that rules with one of these verbs name."""
    return {name for rule in rules if rule.verb in verbs for name in rule.names}


def ownership_facts(matches: Matches, function: c.Function) -> dict[str, Any]:
    name, rules = function.name, matches.of_function[function.name]
    parameters, nullable = parameters_of(function), named_by(rules, "nullable")
    position = {parameter: at for at, parameter in enumerate(parameters)}
    handles = [
        (position[parameter], kind, parameter in nullable)
        for parameter, ctype in parameters.items()
        if (kind := matches.handle_of(ctype))
    ]
    result = matches.handle_of(function.signature.result)
    action = None
    if result:
        action = "makes" if name in matches.handles[result].made_by else "shows"
    if handles and name in matches.handles[handles[0][1]].freed_by:
        action = "frees"
    for rule in rules:
        if rule.verb == "adopts" and [position[rule.names[0]]] != [at for at, *_ in handles[1:2]]:
            raise mistake(rule.location, f"{name} can adopt only its second handle")
        if rule.verb == "releases" and not (handles and result):
            raise mistake(rule.location, f"to release a handle, {name} must take and return one")
        if rule.verb == "within" and "result" not in named_by(
            matches.of_function[rule.expression], "length"
        ):
            raise mistake(rule.location, "`within` takes a function whose result has a length")
        if rule.verb == "per" and not named_by(rules, "replaces"):
            raise mistake(rule.location, "`per` goes with `replaces`")
        if rule.verb in ("adopts", "releases"):
            action = rule.verb
    replaced = named_by(rules, "replaces")
    kept = (_kept_by_default(matches, function) - named_by(rules, "borrows")) | replaced
    return {
        "handles": handles,
        "result": result,
        "action": action,
        "outputs": list(_outputs(matches, function)),
        "keeps": sorted(map(position.__getitem__, kept | named_by(rules, "keeps"))),
        "replaces": bool(replaced),
        "per": sorted(map(position.__getitem__, named_by(rules, "per"))),
        "reentrant": any(rule.verb == "reentrant" for rule in rules),
        "clears": sorted(map(position.__getitem__, named_by(rules, "clears"))),
    }


def _kept_by_default(matches: Matches, function: c.Function) -> set[str]:
    """Callbacks, the `void *` that C passes to them, and what C copies from a struct with some.

    A struct that is passed by pointer stays the program's, and keeps its own contents alive.
    """
    parameters = parameters_of(function)
    fields = {name: matches.field_types(ctype).values() for name, ctype in parameters.items()}
    kept = {name for name, types in fields.items() if any(map(is_callback, types))}
    if any(map(is_callback, parameters.values())):
        kept |= {name for name, ctype in parameters.items() if is_callback(ctype)}
        kept |= {name for name, t in parameters.items() if target_of(t) == c.Builtin("void")}
    return kept


def _outputs(
    matches: Matches, function: c.Function
) -> Iterator[tuple[int | None, str | None, str]]:
    """The places, other than the result itself, where the function leaves a new handle.

    Yields the argument's position (None for the result), the field, and the handle's type.
    """
    places: list[tuple[int | None, str | None, c.CType | None]] = [
        (None, field, ctype)
        for field, ctype in matches.field_types(function.signature.result).items()
    ]
    for at, ctype in enumerate(parameters_of(function).values()):
        places.append((at, None, target_of(ctype)))
        places += [(at, name, target_of(t)) for name, t in matches.field_types(ctype).items()]
    for position, field, pointer in places:
        kind = struct_name(target_of(pointer))
        if kind and kind in matches.handles and function.name in matches.handles[kind].made_by:
            yield position, field, kind
