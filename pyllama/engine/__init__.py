"""Many conversations on one context. Its public names are exported from `pyllama`.

Read it in this order:

    engine.py      the public class, which runs on the callers' threads
    job.py         one request, and the states that it goes through
    runner.py      the engine's thread: schedule a batch, run it, deliver the tokens
    scheduler.py   which jobs run, and how many tokens each has in the next batch
    cache.py       which sequence each job has; prefix sharing, eviction and swapping
    pacing.py      how many prompt tokens one step may prefill

A job may first have to wait for its stored conversation (lookups.py, over store_io.py) or for its
pictures (encoder.py).
"""
