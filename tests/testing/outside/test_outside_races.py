import re

import pytest

from tests.testing.outside.bugs import BUGS
from tests.testing.outside.table import shows_the_bug
from tests.testing.outside.tools import TOOLS

pytestmark = [pytest.mark.outside, pytest.mark.parametrize("bug", BUGS)]


def test_explore_finds_the_bug_before_the_fix(outcomes, bug):
    for outcome in outcomes(bug, "before", "explore"):
        assert shows_the_bug(bug, outcome), outcome.report


def test_explore_passes_after_the_fix(outcomes, bug):
    for outcome in outcomes(bug, "after", "explore"):
        assert outcome.result == "passed", outcome.report


def test_the_report_shows_the_race(outcomes, bug):
    for outcome in outcomes(bug, "before", "explore"):
        report = outcome.report
        assert [line for line in BUGS[bug].lines if line not in report] == [], report
        # The quoted source has the attribute in it anyway, so the report must name it elsewhere.
        prose = re.sub(r".*\.py:\d+.*", "", report)
        assert re.search(rf"\b({BUGS[bug].attribute})\b", prose), report


@pytest.mark.parametrize("release", ["before", "after"])
@pytest.mark.parametrize("tool", [tool for tool in TOOLS if tool != "explore"])
def test_frontrun_runs(outcomes, bug, release, tool):
    """What it finds goes into the table, and is not for us to assert."""
    assert all(outcome.runs > 0 for outcome in outcomes(bug, release, tool))
