"""Runs `convert` in a fork of an interpreter that has its imports, which are most of a short run.

As a program, this is that interpreter. It reads a request on each line, and answers with a status.
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading

_one_at_a_time = threading.Lock()
_server = None


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


_USUAL = _environment()


def run(words, cwd=None):
    """Like subprocess.run. None if only a new interpreter would do, as imports may depend on it."""
    global _server
    if _environment() != _USUAL or not _one_at_a_time.acquire(blocking=False):
        return None
    try:
        if not _server:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            _server = subprocess.Popen([sys.executable, "-P", __file__], **pipes)
        with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as errors:
            request = [words, os.path.abspath(cwd or "."), out.name, errors.name]
            print(json.dumps(request), file=_server.stdin, flush=True)
            status = int(_server.stdout.readline())
            said = [file.read().decode(errors="surrogateescape") for file in (out, errors)]
        return subprocess.CompletedProcess(words, status, *said)
    except BaseException:
        _stop()
        raise
    finally:
        _one_at_a_time.release()


@atexit.register
def _stop():
    global _server
    if _server:
        with _server:
            _server.kill()
    _server = None


def _serve():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import convert.commands.inspect
    import convert.commands.verify
    import convert.formats.caffe.format
    import convert.run.imageset  # noqa: F401
    from convert.cli.main import main

    for line in sys.stdin:
        words, cwd, *outputs = json.loads(line)
        if not (child := os.fork()):
            for descriptor, path in enumerate([os.devnull, *outputs]):
                opened = os.open(path, os.O_RDWR)
                os.dup2(opened, descriptor)
                os.close(opened)
            os.chdir(cwd)
            sys.argv = ["convert", *words]
            main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
