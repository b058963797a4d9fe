"""What stands in for the C library's headers agrees with those headers."""

import re

from pyllama import bindgen
from pyllama.bindgen import system
from pyllama.bindgen.model import Constant
from tests.bindgen import support

INCLUDED = """
    endian errno fcntl limits netinet/in poll pthread signal stdint sys/resource sys/socket sys/stat
    sys/time sys/types sys/uio time uchar unistd wchar linux/types
"""


def test_the_types_and_macros_are_the_compilers(tmp_path):
    macros = [each.split()[0] for each in system.predefined_macros()]
    known = [name for name in macros if re.fullmatch(r"[A-Z\d]+_M(AX|IN)|__SIZEOF_\w+", name)]
    for header in ("errno.h", "fcntl.h", "signal.h", "sys/socket.h", "sys/stat.h", "unistd.h"):
        known += [each.split()[0] for each in system.macros_of(header)]
    lines = [f"#include <{name}.h>" for name in INCLUDED.split()]
    for name in system.SCALAR_TYPEDEFS:
        lines.append(f"struct with_{name} {{ char before; {name} value; }};")
        lines.append(f"#define MINUS_ONE_{name} (({name}) -1)")
    lines += [f"struct with_{name} {{ char c; struct {name} value; }};" for name in system.STRUCTS]
    # Subtracting tells the type too, since an unsigned one wraps around.
    lines += [f"#define IS_{name} {name}\n#define SIGN_{name} ({name} * 0 - 1)" for name in known]
    (tmp_path / "system.h").write_text("\n".join(lines))
    library = bindgen.Library([tmp_path / "system.h"], ["m"], defines=["_GNU_SOURCE"])

    api = bindgen.read_headers(library)
    assert api.omissions == ()
    assert len(api.all(Constant)) > 100
    (tmp_path / "bound.py").write_text(bindgen.generate(library, "ctypes").text)
    asked = support.questions(api)
    truth = support.compilers_answers(library, asked, tmp_path)
    assert support.ctypes_answers(tmp_path / "bound.py", asked) == truth
