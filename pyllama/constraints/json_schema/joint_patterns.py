r"""Gets a string with several rules past a check of llguidance's that gives up too early.

Before it compiles a string with two patterns, or a pattern and a length, llguidance searches for a
text that meets them all. That search has a small, fixed budget, which an ordinary host name beside
`"maxLength": 255` exhausts. The matcher itself has no trouble with such a string.

So each pattern is made to match one control character too, which the search finds at once:

    {"pattern": "^[a-z.]+$", "maxLength": 255}
    {"pattern": "^\x01$|^[a-z.]+$", "maxLength": 255}

JSON can write that character only as `\u0001`, and the grammar is told to allow no such escape. It
therefore allows no text that it did not allow before.

Some rules are too much for the matcher too, such as at most 100 words in at most 5,000 characters.
That shows only as text is generated, so the start of such a string is generated here, as a trial.
"""

import json

from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema.parts import Schema, as_dict, as_list, reachable, refusal
from pyllama.constraints.trial import compile_error

_WITNESS = r"^\x01$|"
_OPTIONS = {"json_allowed_escapes": 'nrbtf\\"'}
TRIAL_LENGTH = 40
_LENGTHS = ("minLength", "maxLength")


def with_joint_patterns(schema: Schema) -> tuple[Schema, Schema]:
    """The schema as llguidance can compile it, and the options for `x-guidance` that it needs.

    It is a `GrammarError` if a string's rules could not be followed together.
    """
    if not any(_needs_witness(path, part) for path, part in reachable(schema).items()):
        return schema, {}
    schema = json.loads(json.dumps(schema))
    for path, part in reachable(schema).items():  # a part comes before the rules in its `allOf`
        if _needs_witness(path, part):
            _add_witness(part)
    return schema, _OPTIONS


def _rules(part: Schema) -> list[Schema]:
    """The part, and those in its `allOf` at any depth."""
    return [part, *(rule for each in as_list(part.get("allOf")) for rule in _rules(as_dict(each)))]


def _needs_witness(path: str, part: Schema) -> bool:
    keywords = ("pattern", *_LENGTHS)
    rules = [{key: rule[key]} for rule in _rules(part) for key in keywords if key in rule]
    if len(rules) < 2 or not any("pattern" in rule for rule in rules):
        return False
    needs_witness, cause = _trial(json.dumps(rules))
    if cause and not cause.startswith("Unsatisfiable"):  # llguidance leaves such a part out
        problem = f"a string's patterns, format and length cannot be followed together ({cause})"
        raise refusal(path, f"{problem}; remove one")
    return needs_witness


@cached
def _trial(rules_json: str) -> tuple[bool, str | None]:
    """Whether a string with these rules needs the witness, and why it fails even so."""
    string = {"type": "string", "allOf": json.loads(rules_json)}
    cause = compile_error(f"start: %json {json.dumps(string)}", TRIAL_LENGTH)
    if "Unable to determine" not in (cause or ""):
        return False, cause
    _add_witness(string)
    string["x-guidance"] = _OPTIONS
    return True, compile_error(f"start: %json {json.dumps(string)}", TRIAL_LENGTH)


def _add_witness(part: Schema) -> None:
    for rule in _rules(part):
        if "pattern" in rule:
            rule["pattern"] = _WITNESS + rule["pattern"]
        if rule.get("minLength", 0) > 1:  # it would rule the witness out
            at_least = {"pattern": f"{_WITNESS}^(?s:.{{{rule.pop('minLength')},}})$"}
            rule["allOf"] = [*rule.get("allOf", ()), at_least]
