"""The decisions in which one run differs from the default order."""

import json
from typing import NamedTuple

# In place of a strand to switch to, a decision may have one of these.
EXPIRE = -1  # an event loop's next timer is due, though threads are still at work
CANCEL = -2  # `explore_cancellations` cancels its call


class Point(NamedTuple):
    """A strand's `visit`th arrival at a site.

    Counting all steps from the start of the run would be simpler. But that count changes with what
    earlier runs have imported or cached, and a schedule has to mean the same in every run.
    """

    strand: int
    site: str
    visit: int


class Decision(NamedTuple):
    """Preempt the strand that reaches `point`, and run the strand `action`. Or `EXPIRE` there."""

    point: Point
    action: int


Schedule = tuple[Decision, ...]


def format_schedule(schedule: Schedule) -> str:
    return json.dumps([(*point, action) for point, action in schedule], separators=(",", ":"))


def parse_schedule(text: str) -> Schedule:
    try:
        return tuple(
            Decision(Point(int(strand), str(site), int(visit)), int(action))
            for strand, site, visit, action in json.loads(text)
        )
    except (ValueError, TypeError):
        raise ValueError(f"replay takes a failure's .schedule, not {text!r:.80}") from None
