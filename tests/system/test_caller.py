"""A call leaves its caller's process as it was, and shares nothing with calls in other threads."""

import gc
import logging
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
from support import make_set, write_list

import convert
from convert.errors import collected, log, silenced


def job_without(folder, missing):
    """Its one warning comes from a writer's thread."""
    images = make_set(folder, 4, size=(8, 8), classes=1)
    write_list(images.list, [*images.names, missing], [0] * 5)
    return convert.Job(images.root, images.list, folder / "out", workers=1)


def test_conversions_in_two_threads_each_get_exactly_their_own_warnings(tmp_path):
    jobs = [job_without(tmp_path / name, f"{name}.jpg") for name in ("first", "second")]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(convert.convert_imageset, jobs))
    for result, name in zip(results, ("first", "second"), strict=True):
        (warning,) = result.warnings
        assert f"{name}.jpg is skipped" in warning


def test_a_result_has_its_warnings_though_the_caller_has_muted_the_logger(tmp_path, caplog):
    with caplog.at_level(logging.ERROR, "convert"):
        (warning,) = convert.convert_imageset(job_without(tmp_path, "gone.jpg")).warnings
    assert "gone.jpg is skipped" in warning
    assert not caplog.messages


def test_one_thread_does_not_silence_another(caplog):
    with collected() as warnings, silenced():
        log.warning("dropped")
        (other := threading.Thread(target=log.warning, args=("100% shown",))).start()
        other.join()
    assert (warnings, caplog.messages) == ([], ["100% shown"])


def shared_state():
    logger = logging.getLogger("convert")
    return {
        "environment": dict(os.environ),
        "script": sys.modules["__main__"],
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "logger": (
            logger.level,
            logger.disabled,
            logger.propagate,
            *logger.handlers,
            *logger.filters,
        ),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "streams": (sys.stdout, sys.stderr, sys.excepthook, sys.unraisablehook),
        "random": random.getstate(),
        "folder": os.getcwd(),
        "stack": threading.stack_size(),
    }


def test_the_caller_sees_no_change_during_a_call_or_after_it(tmp_path):
    job = job_without(tmp_path, "gone.jpg")
    convert.convert_imageset(job)  # Libraries set variables as they are imported.
    before, children, frozen = shared_state(), psutil.Process().children(), gc.get_freeze_count()

    def work():
        convert.dry_run(job)
        convert.verify(job.out)

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(work)
        while not threading.Event().wait(0.001) and not done.done():
            assert shared_state() == before
        done.result()
    assert shared_state() == before
    assert gc.get_freeze_count() <= frozen  # It falls as frozen objects are freed.
    assert set(psutil.Process().children()) <= set(children)
