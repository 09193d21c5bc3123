"""Making the batches of a recipe that has Python steps."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack

from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.stage import BatchParams
from dali_pipes.sampling import Step
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.python_steps.planner import Planner
from dali_pipes.wrappers.python_steps.pool import Pool
from dali_pipes.wrappers.python_steps.workers import THREAD_NAME
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.producer import FinishedGroup, Producer

#: While one batch is with the workers, one can be in DALI before them, and one after.
_BATCHES_AT_ONCE = 3
_Made = tuple[Sequence[Step], BatchParams, Sequence[DaliBatch]]


class PythonProducer(Producer):
    """Each batch has a thread that takes it through all sections. They are finished in order."""

    def __init__(self, config: Config, compiled: CompiledRecipe, trace: Trace) -> None:
        super().__init__(config, compiled, trace)
        self._pool = Pool(compiled.functions, config.hardware.workers)

    def is_current(self) -> bool:
        return self._pool.workers.are_current()

    def interrupt(self, wait: bool = False) -> None:
        self._pool.workers.close(wait)

    def _build_pipelines(self, resources: ExitStack) -> None:
        self._planner = Planner(
            self._config, self._compiled, self._pool.run, self._trace, resources
        )

    def _made(
        self, groups: Iterator[list[Step]], is_cancelled: Callable[[], bool]
    ) -> Iterator[FinishedGroup]:
        under_way: deque[Future[_Made]] = deque()
        try:
            while not is_cancelled():
                while len(under_way) < _BATCHES_AT_ONCE and (steps := next(groups, None)):
                    under_way.append(self._start(steps))
                if not under_way:
                    return
                yield self._finished(*under_way.popleft().result())
        finally:
            wait(under_way)  # they use the pipelines

    def _start(self, steps: Sequence[Step]) -> Future[_Made]:
        """An executor's threads would keep Python from exiting while a user's function hangs."""
        future: Future[_Made] = Future()

        def make() -> None:
            try:
                future.set_result(self._make(steps))
            except BaseException as error:
                future.set_exception(error)

        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[make], name=THREAD_NAME, daemon=True).start()
        return future

    def _make(self, steps: Sequence[Step]) -> _Made:
        devices.prepare_thread(self._hardware.device)
        devices.use_stream(self._stream)
        with self._users_code():
            batch = self._planner.arrived(steps)
            return steps, batch, self._planner.run(self._compiled, batch)
