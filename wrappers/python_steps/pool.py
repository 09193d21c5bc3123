"""Sharing a batch's Python work out among the workers, and reporting what fails there."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from dali_pipes.errors import DaliPipesError, OptionError, listing
from dali_pipes.wrappers.python_steps.jobs import Failure, Functions, Job, Reply, work
from dali_pipes.wrappers.python_steps.workers import WorkerError, Workers

#: More samples in one message would only take more memory.
_MOST_SAMPLES = 16


class Pool:
    """Several threads may use it at once."""

    def __init__(self, functions: Functions, count: int) -> None:
        self.workers = Workers(count, partial(work, functions), state=list(functions.values()))

    def run(self, job: Job, titles: Sequence[str], name_of: Callable[[int], str]) -> Reply:
        """Its `seconds` are what the job has taken with the workers side by side.

        `titles` name the job's calls, and `name_of` its samples by their indices.
        """
        count = len(job.samples)
        length = min(math.ceil(count / len(self.workers)), _MOST_SAMPLES)
        chunks = [range(start, min(start + length, count)) for start in range(0, count, length)]
        futures = [
            self.workers.submit(job._replace(samples=job.samples[chunk.start : chunk.stop]))
            for chunk in chunks
        ]
        whole = Reply([], [0.0] * len(job.calls))
        for chunk, future in zip(chunks, futures, strict=True):
            try:
                reply = future.result()
            except WorkerError as death:
                raise DaliPipesError(
                    f"A worker process {death}. It was running {listing(titles)} on one of "
                    f"{listing(map(name_of, chunk))}."
                ) from None
            if failure := reply.failure:
                raise error_of(failure, titles[failure.call], name_of(chunk[failure.sample]))
            whole.results.extend(reply.results)
            for call, seconds in enumerate(reply.seconds):
                whole.seconds[call] += seconds / min(len(chunks), len(self.workers))
        return whole


class UsersCodeError(DaliPipesError):
    """An exception in a worker. It is also of the original's class, as from a `DataLoader`."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self._message = message

    def __str__(self) -> str:
        return str(DaliPipesError(self._message))  # a `KeyError` would put it in quotes


def error_of(failure: Failure, title: str, sample: str) -> DaliPipesError:
    if failure.kind is None:
        return OptionError(f"{title} on {sample}: {failure.text.rstrip('.')}.")
    message = f"{title} failed on {sample}, in a worker process:\n{failure.text.rstrip()}"
    if issubclass(failure.kind, StopIteration):  # which would end the user's loop in silence
        return UsersCodeError(message)
    try:
        both = type(failure.kind.__name__, (UsersCodeError, failure.kind), {})
        error: DaliPipesError = both(message)
    except TypeError:  # not all classes can be combined
        return UsersCodeError(message)
    return error
