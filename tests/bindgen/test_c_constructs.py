"""C that llama.cpp's headers may come to use: it is bound rightly, or reported with its place."""

import cffi
import pytest

from pyllama import bindgen
from pyllama.bindgen.model import Constant, Function, Record
from tests.bindgen import support

HEADER = r"""
    #define SHIFTED (1u << 31)
    #define WRAPPED (~0u)
    #define HUGE_ONE ((size_t) -1)
    #define NARROWED ((uint8_t) 300)
    #define QUOTIENT (-7 / 2)
    #define REMAINDER (-7 % 2)
    #define MIXED (-1 < 1u)
    #define CHOSEN (SHIFTED > 5 ? 010 : 0x10)
    #define LETTER 'a'
    #define LONGER (1ll << 40)
    #define HEX_IS_UNSIGNED (0xFFFFFFFF + 1)
    #define LEAST INT32_MIN
    #define RATIO 0.1f
    #define TEXT "a\"b" "c"
    enum { LOOSE = 3, LOOSER };
    typedef enum { RED = -1, GREEN, BLUE = GREEN + LOOSER } colour;
    typedef struct { short x; long unsigned int y; } pair;
    #define PAIR_SIZE sizeof(pair)
    union word { uint32_t whole; unsigned char bytes[4]; };
    union number { double real; int64_t whole; };
    struct node {
        char tag;
        struct node * next;
        struct { char a; double b; } inner;
        union { int small; pair large; };
        float grid[2][3];
        int (*visit)(struct node *, int);
        colour lambda;
    };
    typedef int combine(int, int);
    pair swap(pair from);
    union word next_word(union word in);
    int64_t bits_of(union number in);
    int fold(combine * how, const int values[], int count);
    int format(char * out, const char * pattern, ...);
"""
SOURCE = """
    #include <stdarg.h>
    pair swap(pair p) { return (pair) {p.y, p.x}; }
    union word next_word(union word w) { w.whole++; return w; }
    int64_t bits_of(union number n) { return n.whole; }
    int fold(combine * f, const int v[], int n) { return n ? f(*v, fold(f, v + 1, n - 1)) : 0; }
    int format(char * out, const char * pattern, ...) {
        va_list rest; va_start(rest, pattern); return vsprintf(out, pattern, rest);
    }
"""


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    prefix = support.make_prefix(tmp_path_factory.mktemp("varied"), HEADER, SOURCE)
    (prefix / "llama.py").write_text(bindgen.generate(prefix, "ctypes").text)
    return prefix


def test_sizes_offsets_and_values_are_the_compilers(varied):
    api = bindgen.read_headers(varied)
    assert api.omissions == ()
    asked = support.questions(api)
    truth = support.compilers_answers(varied, asked, varied)
    assert support.ctypes_answers(varied / "llama.py", asked) == truth
    ffi = cffi.FFI()
    ffi.cdef(bindgen.generate(varied, "cffi").text)
    assert support.cffi_answers(ffi, ffi.dlopen(None), asked) == truth


def test_calls_work(varied):
    script = """
        import ctypes
        swapped = llama.swap(llama.pair(1, 2))
        assert (swapped.x, swapped.y) == (2, 1)
        assert llama.next_word(llama.word(41)).whole == 42
        assert llama.fold(llama.combine(int.__add__), (ctypes.c_int * 3)(1, 2, 3), count=3) == 6
        out = ctypes.create_string_buffer(20)
        llama.format(out, b"%d %s", 7, b"up")
        assert out.value == b"7 up"
        assert (llama.RATIO, llama.TEXT) == (ctypes.c_float(0.1).value, b'a"bc')
    """
    support.output_of(support.run_bare(varied / "llama.py", script))


def test_what_ctypes_would_call_wrongly_is_reported(varied):
    assert [each.name for each in bindgen.generate(varied, "ctypes").omissions] == ["bits_of"]
    assert bindgen.generate(varied, "cffi").omissions == ()


def test_the_stubs_are_python(varied):
    compile(bindgen.generate(varied, "pyi").text, "stubs.pyi", "exec")


@pytest.mark.parametrize(
    "construct",
    [
        "struct odd { int flag : 1; };",
        "struct odd { int count; char rest[]; };",
        "struct odd { char a; int b; } __attribute__((packed));",
        "struct odd { _Alignas(16) int a; };",
        "struct odd { _Atomic int a; };",
        "typedef float odd __attribute__((vector_size(16)));",
        "enum odd { BIG = 0x100000000 };",
        "static inline int odd(void) { return 1; }",
        "float _Complex odd(void);",
        "__int128 odd(void);",
        "int odd();",
        "extern int odd;",
        "#define odd(x) x",
        "#define odd some_call(1)",
        "#define odd (1 / 0)",
        "#define odd { 1, 2 }",
    ],
)
def test_what_cannot_be_bound_is_reported_and_the_rest_is_kept(read, construct):
    api = read(f"int before(void);\n{construct}\nint after(void);\n")
    assert [(str(each.location), each.name) for each in api.omissions] == [("llama.h:2", "odd")]
    assert [each.name for each in api.all(Function)] == ["before", "after"]
    assert all(each.fields is None for each in api.all(Record))


def test_what_needs_an_unbound_type_is_reported_too(read):
    api = read("""
        struct odd { int flag : 1; };
        void by_pointer(struct odd * p);
        void by_value(struct odd v);
        typedef struct { int flag : 1; } nameless;
        void through_typedef(nameless * p);
    """)
    assert [each.name for each in api.all(Function)] == ["by_pointer"]
    assert [each.location.line for each in api.omissions] == [1, 3, 4, 5]


@pytest.mark.parametrize(
    "line",
    [
        "int broken(int a, );",
        "void unknown(mystery_t * value);",
        "mystery_t unknown(void);",
        "#pragma pack(1)",
        '#include "absent.h"',
        "#error not for this platform",
        "#if LONG_MAX > 5\n#endif",
        "struct open {",
    ],
)
def test_what_cannot_be_read_is_an_error_with_its_place(read, line):
    with pytest.raises(bindgen.BindgenError, match=r"^llama\.h:2: "):
        read(f"int before(void);\n{line}\n")


def test_comments_and_deprecations_go_to_their_declarations(read):
    api = read("""
        #define DEPRECATED(f, hint) f __attribute__((deprecated(hint)))
        // A heading

        // Above
        //   indented
        void a(void); // after
                      // and on
        void b(void);
        /**
         * Block
         */
        DEPRECATED(void c(int x),
                   "see http://b");
        #define D "//" // slashes
    """)
    found = [(each.comment, each.deprecated) for each in api.all(Function) + api.all(Constant)]
    assert found == [
        ("Above\n  indented\nafter\nand on", None),
        ("", None),
        ("Block", "see http://b"),
        ("slashes", None),
    ]
