"""Many conversations on one context. Its public names are exported from `pyllama`.

Read it in this order:

    engine.py      the public class, which runs on the callers' threads
    job.py         one request, and the states that it goes through
    runner.py      the engine's thread: schedule a batch, run it, deliver the tokens
    scheduler.py   which jobs run, and how many tokens each has in the next batch
    cache.py       which sequence each job has; prefix sharing and eviction
    parking.py     the prefix cache in memory, for what has left the context
    pacing.py      how many prompt tokens one step may prefill

A job may first have to wait for its pictures (encoder.py), or for the store: lookups.py decides
how long, store_io.py has the threads, and stored.py the index. An idle engine prepares for the next
turns of chats (read_ahead.py).
"""
