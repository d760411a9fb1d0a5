"""onnxruntime-gpu replaces the onnxruntime package, so whatever uses it runs in a process of its own."""

import os
import pickle
import subprocess
import sys
import traceback

from cuda_mock.build import environment


class Worker:
    """Calls functions of `scenarios.py` in a process that has the CUDA provider and the mock."""

    def __init__(self, mock_directory, **settings):
        command = [sys.executable, "-m", "cuda_mock.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment(mock_directory, **settings), **pipes)

    def __call__(self, scenario, *arguments, **options):
        pickle.dump((scenario, arguments, options), self._process.stdin)
        self._process.stdin.flush()
        result, error = pickle.load(self._process.stdout)  # EOFError: the process crashed
        if error:
            raise error
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the provider prints to stdout
    from qmoe.custom_ops import InputError

    from cuda_mock import scenarios

    while sys.stdin.buffer.peek(1):
        scenario, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(scenarios, scenario)(*arguments, **options), None
        except InputError as error:
            reply = None, error
        except Exception:
            reply = None, RuntimeError(traceback.format_exc())
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
