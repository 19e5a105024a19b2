"""Starting `python -m experiments...` as real processes, which talk over loopback only."""

import contextlib
import os
import socket
import subprocess
import sys
import time

from tests.helpers import ROOT

SMOKE = "--config=experiments/configs/smoke.py"


def start(module, *arguments, devices=4):
    """With as many devices as the tests have, it shares their compiled programs."""
    return subprocess.Popen(
        [sys.executable, "-m", f"experiments.{module}", *arguments],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "TQDM_MININTERVAL": "5"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    output, _ = process.communicate(timeout=400)
    assert process.returncode == status and "Traceback" not in output, output
    return output


@contextlib.contextmanager
def job(*arguments, processes=2, devices=2):
    """The launcher in each process. None of them outlives the block."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={processes}"
    flags = [(*cluster, f"--process_id={i}") if processes > 1 else () for i in range(processes)]
    started = [start("launch", *arguments, *own, devices=devices) for own in flags]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()
            process.stdout.close()


def wait_until(process, condition, pause=0.05):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(pause)
