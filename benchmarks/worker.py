"""Runs contenders in their own environments, each measurement in a fresh process.

Importing Lightning takes longer than most measurements. So one server per environment does the imports
and nothing else, and forks a child for each call.
"""

import gc
import json
import os
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class BenchmarkError(Exception):
    """A contender failed, or its output was wrong."""


class Workers:
    """Calls functions of `benchmarks.contenders`. What they print goes to `scratch`/ENVIRONMENT.log."""

    def __init__(self, python_of: Callable[[str], Path], scratch: Path) -> None:
        self._python_of, self._scratch = python_of, scratch
        self._servers: dict[str, subprocess.Popen[str]] = {}

    @property
    def started(self) -> list[str]:
        return list(self._servers)

    def call(self, environment: str, function: str, **arguments: Any) -> Any:
        log = self._scratch / f"{environment}.log"
        if environment not in self._servers:
            self._servers[environment] = self._start(environment, log)
        server = self._servers[environment]
        assert server.stdin and server.stdout
        print(json.dumps([function, arguments], default=os.fspath), file=server.stdin, flush=True)
        reply = json.loads(server.stdout.readline() or '{"error": "Its server ended."}')
        if "error" in reply:
            raise BenchmarkError(f"{function} failed in '{environment}' (see {log}):\n{reply['error']}")
        return reply["result"]

    def close(self) -> None:
        for server in self._servers.values():
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.communicate()
        self._servers.clear()

    def _start(self, environment: str, log: Path) -> subprocess.Popen[str]:
        folders = ("LM_DATAMODULES_CACHE", "HF_HOME", "LITDATA_CACHE_DIR")
        folders += ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER")
        with log.open("w") as output:
            return subprocess.Popen(
                [self._python_of(environment), "-m", "benchmarks.worker"],
                cwd=Path(__file__).resolve().parent.parent,
                env=os.environ | _SETTINGS | {name: str(self._scratch / name.lower()) for name in folders},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
                process_group=0,  # So that `close` ends a contender's own workers too.
            )


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        name, arguments = json.loads(line)
        try:
            module, _, function = f"benchmarks.contenders.{name}".rpartition(".")
            reply = _in_child(getattr(import_module(module), function), arguments)
        except Exception:
            reply = json.dumps({"error": traceback.format_exc()})
        print(reply, file=replies, flush=True)


def _in_child(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    # A file, not a pipe, which a worker that outlives the child would hold open.
    with tempfile.TemporaryFile("w+") as reply:
        if not (child := os.fork()):
            try:
                gc.collect()  # Touches every object, so that copy-on-write is paid for off the clock.
                reply.write(json.dumps({"result": function(**arguments)}))
            except BaseException:
                reply.write(json.dumps({"error": traceback.format_exc()}))
            finally:
                reply.flush()
                os._exit(0)
        _, status = os.waitpid(child, 0)
        reply.seek(0)
        return reply.read() or json.dumps({"error": f"It ended with {os.waitstatus_to_exitcode(status)}."})


if __name__ == "__main__":
    _serve()
