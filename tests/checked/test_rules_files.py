"""The format of a rules file, and that llama.cpp's own fit its headers."""

from dataclasses import replace

import pytest

from pyllama import bindgen
from pyllama.bindgen import backends
from pyllama.bindgen import model as c
from pyllama.bindgen.checks.emit import emit_checks
from pyllama.bindgen.checks.matching import Matches
from pyllama.bindgen.checks.syntax import LLAMA_RULES, read_rules
from pyllama.raw import build
from tests.bindgen.support import other_prefix_path
from tests.core.sampling.llama_chain import IS_PINNED

HEADER = """
typedef struct thing thing;
typedef int item_id;
struct pair { int * values; int count; };
thing * thing_new(void);
void thing_free(thing * it);
int thing_get(thing * it, item_id id, float * out);
"""
HANDLE = "handle thing\n    made_by thing_new\n    freed_by thing_free\n"


def unchecked(tmp_path, rules):
    (tmp_path / "thing.h").write_text(HEADER)
    (tmp_path / "my.rules").write_text(rules)
    api = bindgen.read_headers(bindgen.Library([tmp_path / "thing.h"]))
    checks = emit_checks(api, read_rules(tmp_path / "my.rules"), for_ctypes=True)
    return [f"{each.name}: {each.reason}" for each in checks.unchecked]


@pytest.mark.parametrize(
    ("text", "line", "why"),
    [
        ("fuction thing_get", 1, "did you mean function"),
        ("    shared", 1, "must follow the first line of a block"),
        ("function thing_get\nnullable out", 2, "indent it"),
        ("function thing_get\n\n    # why\n    nulable out", 4, "did you mean nullable"),
        ("function thing_gets", 1, "did you mean thing_get"),
        ("function thing_get\n    nullable outs", 2, "did you mean out"),
        ("function thing_*\n    nullable nothing", 2, "no function here has nothing"),
        (
            "function thing_*\n    require idd > thing_get(it, 0, out)",
            2,
            "has idd; did you mean id",
        ),
        ("function thing_get\n    require thing_get(it)", 2, "with 1 arguments"),
        ("function thing_get\n    require api.nul(out)", 2, "did you mean null"),
        ("function thing_get\n    check id > 0", 2, "use `require`"),
        ("function thing_get\n    keeps id", 2, "as a number"),
        ("function thing_get\n    per id", 2, "goes with `replaces`"),
        ("function thing_get\n    function thing_new", 2, "do not indent"),
        ("callback item_id", 1, "no callback type"),
        ("include ggml.rules\nfunction thing_gets", 2, "did you mean"),
        ("function thing_get\n    nullable id", 2, "not as a pointer"),
        ("function thing_get\n    clears out", 2, "not as a handle"),
        ("function thing_get\n    length out", 2, "name = expression"),
        ("function thing_get\n    length out = result", 2, "has result"),
        ("function thing_get\n    require \\\n  id >\n", 2, "not a Python expression"),
        ("function thing_get\n    require id > 0, 5", 2, "condition, "),
        ("function thing_get\n    require id < thing_count(it)", 2, "has no thing_count"),
        ('function thing_get\n    require id > 0, "it is {idd}"', 2, "did you mean id"),
        ("function thing_get thing_free\n    require id > 0", 2, "thing_free has no id"),
        ("handle thing\n    made_by thing_new", 1, "needs `made_by` and `freed_by`"),
        ("handle thing\n    made_by thing_get\n    freed_by thing_free", 2, "gives no thing"),
        ("handle thing\n    made_by thing_new\n    freed_by thing_new", 3, "not first take"),
        (HANDLE + "    keeps pair", 4, "handle block of its own"),
        (HANDLE + "function thing_get\n    adopts it", 5, "only its second handle"),
        ("struct pair\n    length values = cuont", 2, "did you mean count"),
        ("define twice(n) = 2 * m", 1, "m is not known"),
        ("include my.rules", 1, "includes itself"),
        ("include other.rules", 1, "found no"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, text, line, why):
    with pytest.raises(bindgen.BindgenError, match=f"^my.rules:{line}: .*{why}"):
        unchecked(tmp_path, text)


def test_what_no_rule_covers_is_reported(tmp_path):
    assert unchecked(tmp_path, "ranged item_id") == [
        "thing: no ownership rules; its pointers pass unless null",
        "thing_get: no rule gives the length of out",
        "thing_get: no rule bounds id, of the type item_id",
    ]
    rules = "ranged item_id\nfunction *\n    length out = 1\n    require id >= 0\n"
    assert unchecked(tmp_path, HANDLE + rules) == []


def test_any_version_passes_over_what_is_absent_and_reports_what_has_changed(tmp_path):
    rules = "any_version\nfunction thing_old thing_get\n    length output = 1\n    allow out"
    expected = ["thing_get: it has no output, so this rule is unused"]
    assert unchecked(tmp_path, HANDLE + rules) == expected


def test_llama_cpps_rules_have_no_name_that_both_versions_lack():
    apis = [bindgen.read_headers(each) for each in (build.prefix, other_prefix_path())]
    absent = []

    class Listing(Matches):
        def _absent(self, location, what, *_):
            absent[-1].add((str(location), what))

    for api in apis:
        absent.append(set())
        Listing(api, read_rules(LLAMA_RULES))
    assert absent[0] != absent[1] and absent[0] & absent[1] == set()


@pytest.mark.skipif(not IS_PINNED, reason="another llama.cpp has other functions")
def test_all_of_llama_h_is_covered_and_a_new_function_is_reported():
    api, location = bindgen.read_headers(build.prefix), c.Location("llama.h", 1)
    taken = (
        c.Parameter("token", c.Alias("llama_token", c.Builtin("int32_t"))),
        c.Parameter("scores", c.Pointer(c.Builtin("float"))),
    )
    new = c.Function(
        name="llama_novel", location=location, signature=c.Signature(c.Builtin("void"), taken)
    )
    reported = backends.unchecked(replace(api, declarations=(*api.declarations, new)))
    assert [
        str(each)
        for each in reported
        if not each.location.file.startswith(("ggml", "mtmd"))
        or each.location.file.endswith(".rules")
    ] == [
        "llama.h:1: llama_novel: no rule gives the length of scores",
        "llama.h:1: llama_novel: no rule bounds token, of the type llama_token",
    ]
