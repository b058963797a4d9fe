"""Abort and Ctrl-C. Each piece of work here would take many seconds if it ran to its end."""

import contextlib
import logging
import signal
import threading

import pytest

import pyllama
from pyllama import Abort, AbortedError, BusyError
from pyllama.core.model.gguf_file import GgufFile
from pyllama.raw import lib
from tests.core.support import (
    assert_continues,
    batch_of,
    context,
    feed,
    holding,
    noise,
    signal_during_work,
)

TEXT, LONG = noise(20), batch_of(noise(100_000))


def roomy(model, n_threads=1):
    return holding(model, TEXT, n_ctx=2**17, n_threads=n_threads)


def test_abort_from_another_thread(each_kind):
    ctx, abort, under_way = roomy(each_kind), Abort(), threading.Event()
    thread = threading.Thread(target=lambda: (under_way.wait(), abort.set()), daemon=True)
    thread.start()
    with signal_during_work(lambda *_: under_way.set()), pytest.raises(AbortedError):
        ctx.decode(LONG, abort)
    assert abort.is_set()
    abort.clear()
    feed(ctx, [1], abort)
    assert_continues(ctx, [*TEXT, 1])


def test_ctrl_c_in_a_decode(each_kind):
    ctx = roomy(each_kind, n_threads=2)
    with pytest.raises(KeyboardInterrupt), signal_during_work():
        ctx.decode(LONG)
    assert_continues(ctx, TEXT)


def test_a_signal_handler_cannot_enter_the_context(plain):
    ctx = roomy(plain)
    with pytest.raises(BusyError), signal_during_work(lambda *_: ctx.close()):
        ctx.decode(LONG)
    assert_continues(ctx, TEXT)


def test_ctrl_c_in_a_load(tiny_of):
    seen = []
    with pytest.raises(KeyboardInterrupt):
        tiny_of(progress=lambda done: (seen.append(done), signal.raise_signal(signal.SIGINT)))
    assert seen == [0]


def test_ctrl_c_in_quantize(f16_path, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "pyllama")
    copy_into = GgufFile.copy_into

    def copy_and_start_the_timer(file, folder):  # or the signal could come before llama.cpp starts
        copy = copy_into(file, folder)
        stack.enter_context(signal_during_work())
        return copy

    monkeypatch.setattr(GgufFile, "copy_into", copy_and_start_the_timer)
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        pyllama.quantize(f16_path, tmp_path / "small.gguf", n_threads=2)
    lib.llama_time_us()  # delivers the log
    assert "failed to quantize: interrupted" in caplog.text
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_as_a_context_is_made_frees_it(plain, caplog):
    def interrupt(record):
        if "n_seq_max" in record.getMessage():
            raise KeyboardInterrupt

    caplog.set_level(logging.DEBUG, "pyllama")
    logger = logging.getLogger("pyllama.llama")
    logger.addFilter(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            context(plain)
    finally:
        logger.removeFilter(interrupt)
    lib.llama_time_us()
    assert "~llama_context" in caplog.text
