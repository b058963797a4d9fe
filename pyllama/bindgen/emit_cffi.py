"""Writes the declarations that CFFI's `cdef` takes."""

from dataclasses import replace

from pyllama.bindgen import model as c


def emit_cdef(api: c.Api) -> str:
    """Every integer is spelled out, so the text serves `ffi.dlopen` as well as `ffi.compile`."""
    lines = [_declare(each) for each in api.declarations]
    lines += [f"// Not bound: {each}" for each in api.omissions]
    return "\n".join(lines) + "\n"


def _declare(declaration: c.Declaration) -> str:
    name = declaration.name
    match declaration:
        case c.Function(signature=signature):
            return f"{c.spell(signature, name)};"
        case c.Typedef(type=ctype):
            return f"typedef {c.spell(ctype, name)};"
        case c.Constant(value=int(value)):
            return f"#define {name} {value}"
        case c.Constant(value=float()):
            return f"static const double {name};"
        case c.Constant(value=c.Address(ctype)):
            return f"static {c.spell(replace(ctype, const=True), name)};"
        case c.Constant():
            return f"static const char *const {name};"
        case c.Record(fields=None, tagged=False):
            return f"typedef ... {name};"
        case c.Record(kind=kind, fields=None):
            return f"{kind} {name};"
        case c.Record(kind=kind, fields=tuple(fields), tagged=tagged):
            body = [f"{c.spell(each.type, each.name or '')};" for each in fields]
            return _definition(kind, name, tagged, body)
        case c.Enum(members=members, tagged=tagged):
            return _definition("enum", name, tagged, [f"{m.name} = {m.value!r}," for m in members])
    raise TypeError(f"unknown kind of declaration: {declaration!r}")


def _definition(kind: str, name: str, tagged: bool, body: list[str]) -> str:
    block = "{\n" + "".join(f"    {line}\n" for line in body) + "}"
    return f"{kind} {name} {block};" if tagged else f"typedef {kind} {block} {name};"
