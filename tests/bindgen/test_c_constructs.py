"""The C that headers use: it is bound rightly, or reported with its place."""

import cffi
import pytest

from pyllama import bindgen
from pyllama.bindgen.model import Constant, Function, Record
from tests.bindgen import support

HEADER = r"""
    #include <stdarg.h>
    #include <sys/time.h>
    #include <wchar.h>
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
    #define ESCAPES "\e\1\x41"
    #define TEXT_SIZE sizeof(TEXT)
    #define SAME(x) x
    #define echo SAME(echo)
    #if ULLONG_MAX > 0xFFFFFFFFULL && !(defined(OUR_MAX) && OUR_MAX > 1)
    #define WIDE UINT64_C(1) << 40
    #endif
    #if _MSC_VER >= 1400 || __has_include(<absent.h>) || !__has_include(<stdio.h>)
    #error the wrong branch
    #endif
    enum flags { FIRST = 1, LAST = 1u << 31 };
    #define FIRST FIRST
    typedef struct { int value; } cell, * cell_pointer;
    typedef struct { char c; } __reserved;
    struct holder { __reserved inner; struct timeval when; wchar_t letter; };
    #define NO_CELL ((cell_pointer) -1)
    enum flags echo(enum flags value) __attribute__((__nothrow__, warning("(odd)")));
    int type();
    int value_of(cell_pointer self, int, int arg1);
    size_t width(const wchar_t * text);
    int format_list(char * out, const char * pattern, va_list rest);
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
    enum flags echo(enum flags value) { return value; }
    int type() { return 7; }
    int value_of(cell_pointer c, int a, int b) { return c == NO_CELL ? -1 : c->value + a + b; }
    size_t width(const wchar_t * text) { return wcslen(text); }
    int format_list(char * out, const char * p, va_list rest) { return vsprintf(out, p, rest); }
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
    assert [each.name for each in api.omissions] == ["SAME"]
    asked = support.questions(api)
    assert ["value", "WIDE", None] in asked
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
        assert llama.echo(llama.LAST) == llama.LAST
        assert llama.type() == 7
        assert llama.value_of(llama.cell(3), 2, 1) == 6
        assert llama.value_of(llama.NO_CELL, 0, 0) == -1
        assert llama.width("ça") == 2
        assert list(llama.ESCAPES) == [27, 1, 65]
        assert (llama.RATIO, llama.TEXT) == (ctypes.c_float(0.1).value, b'a"bc')
    """
    support.output_of(support.run_bare(varied / "llama.py", script))


def test_what_ctypes_would_call_wrongly_is_reported(varied):
    by_ctypes, by_cffi = (set(bindgen.generate(varied, b).omissions) for b in ("ctypes", "cffi"))
    assert [each.name for each in by_ctypes - by_cffi] == ["bits_of"]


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
        '_Pragma("pack(push, 1)") struct odd { char a; int b; }; _Pragma("pack(pop)")',
        'int odd(void) __asm__("other");',
        "static inline int odd(void) { return ({ __typeof__(1) x = 1; x; }); }",
        "struct odd { va_list rest; };",
        "void odd(pthread_mutex_t by_value);",
        "#define odd before",
        "#define odd __LINE__",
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
        typedef struct __attribute__((aligned(64))) state { char bytes[64]; } state;
        void aligned(state * p);
    """)
    assert [each.name for each in api.all(Function)] == ["by_pointer", "through_typedef", "aligned"]
    assert [each.location.line for each in api.omissions] == [1, 3, 4, 6]


def test_pragma_pack_costs_only_the_structs_under_it(read):
    api = read("""
        struct before { char a; int b; };
        #pragma pack(push, 2)
        struct pushed { char a; int b; };
        #pragma pack(push)
        #pragma pack()
        struct reset { char a; int b; };
        #pragma pack(pop)
        struct restored { char a; int b; };
        #pragma pack(pop)
        struct after { char a; int b; };
    """)
    assert [each.name for each in api.all(Record) if each.fields is None] == ["pushed", "restored"]


@pytest.mark.parametrize(
    "line",
    [
        "int broken(int a, );",
        "void unknown(mystery_t * value);",
        "mystery_t unknown(void);",
        "#pragma scalar_storage_order big-endian",
        "#include <absent.h>",
        "#include UNDEFINED",
        '#include "llama.h"',
        "#ifdef",
        "#if 1 +\n#endif",
        "#if 1",
        "namespace cpp { class thing; }",
        '#include "absent.h"',
        "#error not for this platform",
        "#if IOV_MAX > 5\n#endif",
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
