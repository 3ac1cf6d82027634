"""`megatron-det` commands that share one import of Megatron. Each is a plain fork."""

import contextlib
import json
import os
import signal
import subprocess
import sys


@contextlib.contextmanager
def server():
    """Yields `call(folder, *argv)`, which returns the exit status and both outputs. The input is one line, "in"."""

    def call(folder, *argv):
        folder.mkdir(exist_ok=True)
        folder.with_name(f"{folder.name}.in").write_text("in")
        print(json.dumps([str(each) for each in (folder, *argv)]), file=process.stdin, flush=True)
        status = int(process.stdout.readline())
        return status, *(folder.with_name(f"{folder.name}.{name}").read_text() for name in ("out", "err"))

    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield call


if __name__ == "__main__":
    import megatron_det.launch._preload  # noqa: F401
    from megatron_det.cli import main

    for line in sys.stdin:
        folder, *argv = json.loads(line)
        if not os.fork():
            signal.alarm(60)
            os.chdir(folder)
            for number, name in enumerate(("in", "out", "err")):
                os.dup2(
                    os.open(f"{folder}.{name}", os.O_RDWR | os.O_CREAT | os.O_TRUNC * bool(number)), number
                )
            status = main(argv)
            sys.stdout.flush()
            os._exit(status)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
