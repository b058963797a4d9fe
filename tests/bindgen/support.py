"""Made-up prefixes, and what a C compiler says about any prefix."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from pyllama._support.system import shared_libraries
from pyllama.bindgen import Library
from pyllama.bindgen.model import Constant, Enum, Record
from pyllama.bindgen.prefix import find_headers
from tests.components import missing, require_program

VERSION_DECLARATIONS = "const char * ggml_version(void); const char * ggml_commit(void);"


def other_prefix_path():
    """A llama.cpp of another version than the pinned one."""
    return Path(os.environ.get("PYLLAMA_TEST_OTHER_PREFIX") or missing(_NO_OTHER_PREFIX))


_NO_OTHER_PREFIX = "PYLLAMA_TEST_OTHER_PREFIX names no second llama.cpp"


def make_prefix(folder, header, source=None, version="0.1"):
    """A prefix whose llama.h is `header`; with `source`, it has libraries too."""
    (folder / "include").mkdir(parents=True)
    header = textwrap.dedent(header).removeprefix("\n")
    if source is None:
        (folder / "include/llama.h").write_text(header, "utf-8")
        return folder
    (folder / "include/llama.h").write_text(f"{header}\n{VERSION_DECLARATIONS}\n", "utf-8")
    (folder / "lib").mkdir()
    versions = f"""
        const char * ggml_version(void) {{ return "{version}"; }}
        const char * ggml_commit(void) {{ return "abc"; }}
    """
    for name, code in {"ggml-base": versions, "ggml": "", "llama": versions + source}.items():
        compile_c(
            folder,
            code,
            folder / "lib" / shared_libraries.library_patterns(name)[0],
            "-shared",
            "-fPIC",
        )
    return folder


def compile_c(source, code, output, *flags):
    """Compile `code` after the headers of `source`, which is a prefix or a `Library`."""
    if not isinstance(source, Library):
        source = Library(find_headers(source), include_dirs=[source / "include"])
    headers = ["limits.h", "stdbool.h", "stddef.h", "stdint.h", "stdio.h", *source.headers]
    code = "".join(f"#include <{name}>\n" for name in headers) + code
    flags += (*(f"-I{each}" for each in source.include_dirs), *(f"-D{d}" for d in source.defines))
    command = [require_program("cc"), "-w", *flags, "-o", output, "-xc", "-"]
    return subprocess.run(command, input=code, text=True, check=True)


def run_bare(module, script, *arguments, **environment):
    """Run `script` after importing `module`, in a Python that has the standard library alone."""
    head = f"import sys; sys.path.insert(0, {str(module.parent)!r}); import {module.stem}\n"
    command = [sys.executable, "-I", "-S", "-c", head + textwrap.dedent(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def c_name(record):
    return f"{record.kind} {record.name}" if record.tagged else record.name


def questions(api):
    """Every size, offset and integer in `api`, as [what, the type or constant, the field]."""
    asked = []
    for record in api.all(Record):
        if record.fields is not None:
            asked.append(["sizeof", c_name(record), None])
            for what in ("offsetof", "field_size"):
                asked += [[what, c_name(record), field.name] for field in record.members]
    constants = api.all(Constant) + [each for enum in api.all(Enum) for each in enum.members]
    return asked + [["value", each.name, None] for each in constants if type(each.value) is int]


def compilers_answers(source, asked, folder):
    expressions = {
        "sizeof": "sizeof({0})",
        "offsetof": "offsetof({0}, {1})",
        "field_size": "sizeof((({0} *) 0)->{1})",
        "value": "({0})",
    }
    shown = "".join(f"SHOW({expressions[what].format(*rest)});\n" for what, *rest in asked)
    program = f"""
        #define SHOW(x) x < 0 ? printf("%lld\\n", (long long) x) \\
                              : printf("%llu\\n", (unsigned long long) x)
        int main(void) {{ {shown} }}
    """
    compile_c(source, program, folder / "answers")
    return _by_question(asked, map(int, subprocess.check_output([folder / "answers"]).split()))


def ctypes_answers(module, asked):
    script = """
        import ctypes, json
        names = vars(sys.modules[sys.argv[1]])
        with open(sys.argv[2]) as file:
            asked = json.load(file)
        for what, name, field in asked:
            spellings = name.replace(" ", "_"), name.split()[-1], name + "_"
            thing = next(names[each] for each in spellings if each in names)
            if field:
                print(getattr(getattr(thing, field), "offset" if what == "offsetof" else "size"))
            else:
                print(ctypes.sizeof(thing) if what == "sizeof" else thing)
    """
    module.with_suffix(".json").write_text(json.dumps(asked))
    printed = output_of(run_bare(module, script, module.stem, module.with_suffix(".json")))
    return _by_question(asked, map(int, printed.split()))


def cffi_answers(ffi, lib, asked):
    ways = {
        "sizeof": lambda name, _: ffi.sizeof(name),
        "offsetof": ffi.offsetof,
        "field_size": lambda name, field: ffi.sizeof(dict(ffi.typeof(name).fields)[field].type),
        "value": lambda name, _: getattr(lib, name),
    }
    return _by_question(asked, (ways[what](*rest) for what, *rest in asked))


def _by_question(asked, answers):
    return dict(zip(map(tuple, asked), answers, strict=True))


def as_the_compiler_reads(prefix, *flags):
    """The headers after the C compiler's own preprocessor, less those of the system."""
    code = "".join(f"#include <{path.name}>\n" for path in find_headers(prefix))
    command = [require_program("cc"), "-E", *flags, f"-I{prefix}/include", "-xc", "-"]
    parts = re.split(
        r'^# \d+ "(.*)".*', subprocess.check_output(command, input=code, text=True), flags=re.M
    )
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return "".join(text for file, text in pairs if file.startswith(str(prefix)))
