"""Two threads ask a time zone from an iCalendar file for an offset (dateutil's issue 428).

The zone caches its answers in two lists, of dates and of results. One thread can find a date whose
result the other has not yet added, and so takes the result of another date.
"""

import io
from datetime import datetime, timedelta
from types import SimpleNamespace

from dateutil import tz

BERLIN = """\
BEGIN:VTIMEZONE
TZID:Berlin
BEGIN:STANDARD
DTSTART:20161030T030000
RRULE:FREQ=YEARLY;BYMONTH=10;BYDAY=-1SU
TZOFFSETFROM:+0200
TZOFFSETTO:+0100
END:STANDARD
BEGIN:DAYLIGHT
DTSTART:20170326T020000
RRULE:FREQ=YEARLY;BYMONTH=3;BYDAY=-1SU
TZOFFSETFROM:+0100
TZOFFSETTO:+0200
END:DAYLIGHT
END:VTIMEZONE
"""


def setup():
    zone = tz.tzical(io.StringIO(BERLIN)).get()
    datetime(2017, 1, 1, tzinfo=zone).utcoffset()  # The zone has been used, for a winter day.
    return SimpleNamespace(start=datetime(2017, 7, 1, tzinfo=zone), offsets=[])


def read_offset(event):
    event.offsets.append(event.start.utcoffset())


threads = read_offset, read_offset


def check(event):
    assert event.offsets == [timedelta(hours=2)] * 2, f"wrong offset in {event.offsets}"
