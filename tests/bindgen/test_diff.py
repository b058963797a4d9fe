import pytest

from pyllama import bindgen

STRUCT = "struct s { int a; int b; };"


@pytest.mark.parametrize(
    ("old", "new", "action", "breaks_abi", "detail"),
    [
        ("", "void f(void);", "added", False, ""),
        ("void f(void);", "", "removed", True, ""),
        ("void f(int a);", "void f(int a, int b);", "changed", True, "now: void f(int a, int b)"),
        ("int f(void);", "long f(void);", "changed", True, "was: int f(void)"),
        ("void f(int a);", "void f(int b);", "changed", False, "now: void f(int b)"),
        ("void f(char *a);", "void f(const char *a);", "changed", False, "const char"),
        (
            "void f(void);",
            'void f(void) __attribute__((deprecated("use g")));',
            "changed",
            False,
            "deprecated: use g",
        ),
        (STRUCT, "struct s { int b; int a; };", "changed", True, "fields reordered: b, a"),
        (STRUCT, "struct s { int a; int b; int c; };", "changed", True, "size: 8 -> 12"),
        (STRUCT, "struct s { int b; };", "changed", True, "removed field int a at offset 0"),
        (STRUCT, "struct s { int a; float b; };", "changed", True, "now: float b"),
        (STRUCT, "struct s;", "changed", True, "now opaque"),
        ("struct s;", STRUCT, "changed", False, "no longer opaque"),
        ("enum e { A };", "enum e { A, B };", "changed", False, "added B = 1"),
        ("enum e { A };", "enum e { B, A };", "changed", True, "A: 0 -> 1"),
        ("enum e { A, B };", "enum e { A };", "changed", True, "removed B = 1"),
        ("#define N 1\n", "#define N 2\n", "changed", True, "value: 1 -> 2"),
        ("#define N 1\n", "", "removed", False, ""),
    ],
)
def test_one_change(read, old, new, action, breaks_abi, detail):
    (change,) = bindgen.diff(read(old), read(new))
    assert (change.action, change.breaks_abi) == (action, breaks_abi)
    assert detail in str(change)


def test_a_change_reaches_the_functions_that_read_the_same(read):
    functions = "void by_value(struct s x); void by_pointer(struct s *x); void by_name(id x);"
    old = read(f"{STRUCT} typedef int id; {functions}")
    new = read(f"struct s {{ int b; int a; }}; typedef long id; {functions}")
    broken = {change.name for change in bindgen.diff(old, new) if change.breaks_abi}
    assert broken == {"s", "id", "by_value", "by_name"}


def test_comments_and_places_are_no_change(read):
    assert bindgen.diff(read(STRUCT), read(f"\n\n// New words\n{STRUCT}")) == []


def test_two_real_versions(api, other_prefix):
    versions = [api, bindgen.read_headers(other_prefix)]
    old, new = sorted(versions, key=lambda version: len(version.declarations))
    changes = {each.name: each for each in bindgen.diff(old, new)}
    assert changes["llama_process"].action == "added"
    assert changes["llama_context_params"].breaks_abi
    assert changes["llama_decode"].details[0].startswith("deprecated: use llama_process")
    assert not changes["llama_decode"].breaks_abi
    assert "llama_tokenize" not in changes
