"""Changing a template's loops before it is compiled, in two ways that leave its output the same.

Each pass of a loop is counted, so that a long loop reaches cancellation points.

And a search stops once it has found what it looks for. Plain Jinja has no `break`, so for each
message Gemma 4's template goes through all the earlier ones, though it needs only the nearest:

    {% for j in range(loop.index0 - 1, -1, -1) %}
        {% if not search.found %} ... {% set search.found = true %} {% endif %}
    {% endfor %}

A pass in which the flag is set does nothing, and so cannot clear it. All later passes are the same,
and are left out. That makes the template's time linear in the messages, and not quadratic.

Other searches cannot be cut short, so these templates stay quadratic in the past calls:

    Command R7B, Cohere2MoE, Solar Open   search all calls, for each result's number or name
    DeepSeek V3.2                         all messages, for each result
    gpt-oss                               all later messages, for each call
    Gemma 4, Kimi K3                      one reply's calls or results, for each of the others
"""

from jinja2 import nodes

COUNT_STEP = "count a step"
"""The name of the filter that each pass calls. No template can spell it."""


def rewrite_loops(tree: nodes.Template) -> None:
    for loop in list(tree.find_all(nodes.For)):
        if _is_plain_range(loop):
            _stop_when_idle(loop)
        # With a constant as its argument, Jinja would call the filter only once, while compiling.
        count = nodes.Filter(nodes.ContextReference(), COUNT_STEP, [], [], None, None)
        loop.body.insert(0, nodes.ExprStmt(count))
    tree.set_lineno(1)  # for the new nodes only
    assert tree.environment
    tree.set_environment(tree.environment)


def _is_plain_range(loop: nodes.For) -> bool:
    """Whether stopping early changes nothing else. It would leave items in a shared iterator."""
    match loop:
        case nodes.For(iter=nodes.Call(node=nodes.Name(name="range")), test=None, else_=[]):
            return not loop.recursive
    return False


def _stop_when_idle(loop: nodes.For) -> None:
    """Add a `break` if the loop is one `if` on a flag, with a branch that does nothing."""
    match loop.body, loop.target:
        case [nodes.If() as branch], nodes.Name(name=counter) if _is_flag(branch.test, counter):
            if not branch.body:
                branch.body = [nodes.Break()]
            elif not branch.elif_ and not branch.else_:
                branch.else_ = [nodes.Break()]


def _is_flag(test: nodes.Node, counter: str) -> bool:
    """Whether the test is like `search.found` or its negation, and so the same in each pass."""
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name not in (counter, "loop")
    return False
