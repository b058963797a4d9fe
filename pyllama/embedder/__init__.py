"""Embedding and ranking for many callers on one context. `Embedder` is exported from `pyllama`.

Read it in this order:

    embedder.py   the public class, which tokenizes and waits on the callers' threads
    schedule.py   one call's job, and which jobs are in the next batch
    runner.py     the embedder's thread: take a batch, compute it, hand out the rows
"""
