"""`explore`: many short runs on fresh state, each with its threads and tasks in another order.

Take two threads that each do `state.count += 1`, and a check that the count ends at 2:

1. In the first run, thread 1 runs to its end, and then thread 2. The check passes. Each step is
   recorded with what it read and wrote (`frames.py`, `effects.py`).
2. Thread 1 wrote `count` and thread 2 then read it, and no lock put them in that order. That is a
   race (`races.py`), so the search plans a run in which the read comes first (`search.py`).
3. In that run, the scheduler preempts thread 1 just before its write (`scheduler.py`). Thread 2
   adds 1, and thread 1 overwrites that. The check fails, and `report.py` shows the lines.

`primitives.py` and `event_loop.py` keep locks, sleeps and asyncio from blocking where the scheduler
cannot see it, and `patches.py` puts them in place. `scenario.py` calls the user's functions.
"""
