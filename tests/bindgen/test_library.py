"""`--header`, `--library`, `-I` and `-D`, on made-up libraries."""

import os
import subprocess
from pathlib import Path

import pytest

from pyllama import bindgen
from pyllama.bindgen.model import Constant
from pyllama.bindgen.prefix import read_prefix
from tests.bindgen.support import make_prefix, output_of, run_bare
from tests.bindgen.test_command import invoke
from tests.components import require_program


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def link(path, code, *flags):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    command = [require_program("cc"), "-shared", "-fPIC", f"-Wl,-soname,{Path(path).name}"]
    command += ["-o", path, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=code, text=True, check=True)


def printed(expression, **environment):
    module = Path("out.py").absolute()
    return output_of(run_bare(module, f"print({expression})", **environment)).strip()


@pytest.fixture(autouse=True)
def two_libraries(tmp_path, monkeypatch):
    """libtop needs libbase, which is in another folder, where the loader would not find it."""
    monkeypatch.chdir(tmp_path)
    write({"top/include/top.h": "int top(void);", "base/base.h": "int base(void);"})
    link("base/libbase-1.0.so.2", "int base(void) { return 40; }")
    code = "int base(void); int top(void) { return base() + 2; }"
    link("top/lib/libtop.so.1", code, "base/libbase-1.0.so.2")
    Path("top/lib/libtop.so").symlink_to("libtop.so.1")


@pytest.mark.parametrize(
    "line",
    [
        "--header top/include/top.h base/base.h --library top/lib/libtop.so base/libbase-1.0.so.2",
        "--header top/include/top.h --library top --header base/base.h "
        "--library base/libbase-1.0.so.2",
        "--library=base/libbase-1.0.so.2 libtop.so.1 --header=top/include/top.h base/base.h",
    ],
)
def test_several_headers_and_libraries_in_any_order_and_spelling(line):
    assert invoke(*line.split(), "--backend", "ctypes", "-o", "out.py").exit_code == 0
    Path("top/lib/libtop.so").unlink()  # Only a development package has this link.
    assert printed("out.top(), out.base(), out.__doc__.split(',')[0]") == "42 40 libtop"


def test_the_libraries_may_move_to_folders_in_the_environment():
    library = bindgen.Library(["top/include/top.h"], ["top", "base/libbase-1.0.so.2"])
    Path("out.py").write_text(bindgen.generate(library, "ctypes").text)
    folders = [
        str(Path(old).rename(new).absolute()) for old, new in [("top/lib", "a"), ("base", "b")]
    ]
    assert printed("out.top()", LIBTOP_LIB_DIR=os.pathsep.join(folders)) == "42"


def test_a_linker_script_stands_for_the_library_that_it_names():
    write({"base/libbase.so": "/* GNU ld script */\nINPUT(libbase-1.0.so.2 -lm)"})
    assert (
        invoke("--header", "base/base.h", "--library", "base/libbase.so", "-o", "out.py").exit_code
        == 0
    )
    assert printed("out.base()") == "40"


def test_folders_and_macros_as_a_compiler_takes_them():
    write(
        {
            "a.h": '#include <one.h>\n#include "two.h"\n#define SUM (ONE + TWO + FLAG + N)\n'
            "EXPORT int base(void);",
            "first/one.h": "#define ONE 1000",
            "second/one.h": "#error the first folder comes first",
            "second/two.h": "#define TWO 200",
        }
    )
    line = (
        "--header a.h -Ifirst -I second -D FLAG -DN=30 -D EXPORT= --library base/libbase-1.0.so.2"
    )
    assert invoke(*line.split(), "-o", "out.py").exit_code == 0
    assert printed("out.SUM, out.base()") == "1231 40"


def test_headers_of_one_name_are_both_read_and_told_apart():
    write(
        {
            "a/api.h": '#pragma once\n#include "time.h"\n#define A 1 // of a',
            "b/api.h": '#pragma once\n#include "time.h"\n#include <time.h>\n#define B 2 // of b',
            "a/time.h": "#pragma once\n#define A_TIME 3",
            "b/time.h": "#define B_TIME 4\nextern int not_bound;",
        }
    )
    api = bindgen.read_headers(bindgen.Library(["a/api.h", "b/api.h"]))
    assert {each.name: (str(each.location), each.comment) for each in api.all(Constant)} == {
        "A": ("api.h:3", "of a"),
        "B": ("b/api.h:4", "of b"),
        "A_TIME": ("time.h:2", ""),
        "B_TIME": ("b/time.h:1", ""),
    }
    assert len(api.omissions) == 1  # <time.h> is the C library's, so b/time.h was read only once.


def test_an_enum_may_take_its_members_from_another_file():
    write({"a.h": 'enum {\n#include "members.h"\n};', "members.h": "\n" * 20 + "ONE = 1, TWO"})
    api = bindgen.read_headers(bindgen.Library(["a.h"]))
    assert {each.name: each.value for each in api.all(Constant)} == {"ONE": 1, "TWO": 2}


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--header base/base.h", 2, "give both"),
        ("--library top", 2, "give both"),
        ("--header base/base.h --library top --prefix .", 2, "either --prefix"),
        ("--header absent.h --library top", 2, "absent.h"),
        ("--header base/base.h --library absent", 1, "no library named absent"),
        ("--header base/base.h --library base/absent.so", 1, "does not exist"),
        ("--header base/base.h --library base/libbase.a", 1, "static library"),
        ("--header base/base.h --library base/base.h", 1, "must be a shared library"),
        ("--header top/include/top.h --library top", 1, "libbase-1.0.so.2: cannot open"),
        ("--header top/include/top.h --library m", 1, "top.h:1: top is not in libm"),
        ("--header top/lib/libtop.so --library top", 1, "is not text"),
        ("--header base/base.h --library m -D 1=2", 1, "-D NAME=VALUE"),
    ],
)
def test_bad_input_is_one_message(line, status, words):
    result = invoke(*line.split(), "-o", "out.py")
    assert result.exit_code == status
    assert words in result.stderr
    assert not Path("out.py").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#include <other/absent.h>", "other/absent.h is missing. Name the folder .* -I"),
        ("EXPORT int f(void);", r"`EXPORT int f\(void\);`.* -D WORD="),
        ("\fvoid f(struct a b, mystery_t * c);", "mystery_t is not a known type"),
        ("#if IOV_MAX > 16\n#endif", "-D IOV_MAX=VALUE"),
        ("#error include all.h", "the header says #error include all.h"),
    ],
)
def test_a_bad_header_is_named_with_its_line_and_a_way_out(text, words):
    write({"outer.h": '#include "inner.h"', "inner.h": f"int g(void);\n{text}"})
    with pytest.raises(bindgen.BindgenError, match=rf"^inner\.h:2: .*{words}"):
        bindgen.read_headers(bindgen.Library(["outer.h"]))


def test_an_unknown_type_in_a_struct_is_named_with_its_own_line():
    write({"a.h": "struct a {\n    int b;\n    mystery_t c;\n};"})
    with pytest.raises(bindgen.BindgenError, match=r"^a\.h:3: mystery_t is not a known type"):
        bindgen.read_headers(bindgen.Library(["a.h"]))


def test_the_stubs_of_a_header_that_declares_nothing_are_python():
    write({"a.h": ""})
    compile(bindgen.generate(bindgen.Library(["a.h"], ["m"]), "pyi").text, "stubs.pyi", "exec")


def test_one_path_in_place_of_a_list_is_refused():
    with pytest.raises(TypeError, match=r"headers must be a list, as in \['a.h'\]"):
        bindgen.Library("a.h", ["m"])


GGML_WITH_MODULES = """
    #include <dlfcn.h>
    #include <stdio.h>
    static void * module;
    void ggml_backend_load_all_from_path(const char * folder) {
        char path[4096];
        snprintf(path, sizeof path, "%s/" MODULE, folder);
        module = dlopen(path, RTLD_NOW);
    }
    void * ggml_backend_reg_by_name() { return module ? dlsym(module, "reg") : 0; }
"""
CPU_MODULE = "int reg; int ggml_cpu_has_avx(void) { return 5; }"


@pytest.mark.parametrize(
    ("module", "features"), [("lib/libggml-cpu.so", ("avx",)), ("bin/libggml-cpu-x64.so", ())]
)
def test_a_prefixs_back_end_modules_are_not_among_its_libraries(tmp_path, module, features):
    prefix = make_prefix(tmp_path / "prefix", "int ggml_cpu_has_avx(void);", "")
    link(prefix / "lib/libggml.so", GGML_WITH_MODULES, "-ldl", f'-DMODULE="{Path(module).name}"')
    link(prefix / module, CPU_MODULE)
    binding = read_prefix(bindgen.Prefix(prefix))
    assert list(binding.libraries) == ["ggml-base", "ggml", "llama"]
    assert binding.exports["ggml_cpu_has_avx"] == "ggml-cpu"
    assert (binding.backend_folder, binding.cpu_features) == ((prefix / module).parent, features)


def test_ggmls_back_end_modules_are_loaded_for_any_library():
    write({"speech.h": "int speak(void); int ggml_cpu_has_avx(void);"})
    link("lib/libggml.so", GGML_WITH_MODULES, "-ldl", '-DMODULE="libggml-cpu-x64.so"')
    code = (
        'void * ggml_backend_reg_by_name(); int speak() { return !!ggml_backend_reg_by_name(""); }'
    )
    link("lib/libspeech.so", code, "lib/libggml.so", "-Wl,-rpath,$ORIGIN")
    library = bindgen.Library(["speech.h"], ["lib/libspeech.so"])
    with pytest.raises(bindgen.BindgenError, match="has no libggml-cpu"):
        bindgen.generate(library, "ctypes")

    link("bin/libggml-cpu-x64.so", CPU_MODULE)
    Path("out.py").write_text(bindgen.generate(library, "ctypes").text)
    assert printed("out.speak(), out.ggml_cpu_has_avx()") == "1 5"
