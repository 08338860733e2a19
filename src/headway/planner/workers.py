"""Runs jobs on all cores, in processes that cannot outlive their parent.

They are forked, so the traffic is shared, not copied, and a caller's script is not run again.
"""

import gc
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, Self, TypeVar

from headway.errors import HeadwayError

State = TypeVar("State")
Tag = TypeVar("Tag")
# A function of a module, and the arguments that follow the state. Both are pickled.
Job = tuple[Callable[..., Any], tuple[Any, ...]]

_MOST_WORKERS = 32
_KILLED = (
    "A planning process was killed, perhaps for lack of memory. Plan for a part of the trace, "
    "with --skip and --duration."
)


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_WORKERS)


class Workers(Generic[State]):
    def __init__(self, state: State) -> None:
        self._state = state
        self._pids: dict[Connection, int] = {}

    def __enter__(self) -> Self:
        self._alive, self._lifeline = os.pipe()
        # Held back until each child ignores it, so that only the parent hears of Ctrl-C.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with suppress(OSError):  # with no process to spare, jobs are run here
                for _ in range(cores()):
                    self._fork()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lifeline)
        os.close(self._alive)
        for pipe, pid in self._pids.items():
            pipe.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def run(self, jobs: Iterable[tuple[Tag, Job]]) -> Iterator[tuple[Tag, Any]]:
        """Results as they come. A job is drawn only once a worker is free, and all the results
        so far have been taken, so `jobs` may depend on them."""
        if not self._pids:
            yield from ((tag, work(self._state, *given)) for tag, (work, given) in jobs)
            return
        waiting, free = iter(jobs), list(self._pids)
        busy: dict[Connection, Tag] = {}
        while True:
            while free and (drawn := next(waiting, None)):
                pipe = free.pop()
                busy[pipe] = drawn[0]
                with suppress(OSError):  # reading from it will tell
                    pipe.send(drawn[1])
            if not busy:
                return
            ready = wait(list(busy))
            for pipe in [pipe for pipe in busy if pipe in ready]:
                free.append(pipe)
                yield busy.pop(pipe), _result(pipe)

    def _fork(self) -> None:
        ours, theirs = Pipe()
        with warnings.catch_warnings():  # of a caller's threads, whose locks no job takes
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if not pid:
            try:
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self._pids[ours] = pid

    def _serve(self, pipe: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.close(self._lifeline)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # HiGHS prints remarks, whatever it is told
        threading.Thread(target=self._exit_with_parent, daemon=True).start()
        gc.freeze()  # the collector would otherwise touch, and so copy, all of the traffic
        while True:
            work, given = pipe.recv()
            try:
                pipe.send(work(self._state, *given))
            except HeadwayError as error:
                pipe.send(error)
            except MemoryError:
                pipe.send(HeadwayError(_KILLED))
            except Exception:
                pipe.send(RuntimeError(traceback.format_exc()))

    def _exit_with_parent(self) -> None:
        os.read(self._alive, 1)
        os._exit(0)


def _result(pipe: Connection) -> Any:
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise HeadwayError(_KILLED) from None
    if isinstance(result, Exception):
        raise result
    return result
