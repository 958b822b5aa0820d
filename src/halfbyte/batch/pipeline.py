"""Keeps an engine busy with a window of lines, so that memory does not depend on the file."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from halfbyte.batch.order import ReorderBuffer
from halfbyte.batch.source import Input
from halfbyte.batch.values import BatchError, Line, LineFormat, LineResult, Task
from halfbyte.errors import EngineError, HalfbyteError, RequestError
from halfbyte.frontend.driver import probe_device
from halfbyte.frontend.local import LocalEngine

# Answers wait for the oldest unfinished line, so no line starts when this much is waiting.
WINDOW_LINES = 8192
WINDOW_CHARACTERS = 64 << 20
_QUEUED_STEPS = 2  # the engine's queue holds this many steps' worth of prompts


class Pipeline:
    def __init__(self, local: LocalEngine, source: Input, format: LineFormat) -> None:
        self._local = local
        self._source = source
        self._format = format
        self._done = ReorderBuffer[int]()  # the sizes of the answers
        self._held = 0  # characters, of open lines and of answers that wait
        self._ended: list[tuple[Line, Task, Exception | None]] = []  # in the last step
        self._queued: deque[int] = deque()  # the lengths of the prompts that have not begun

    def skip(self, number: int) -> bool:
        """Notes a line that an earlier run answered, and says whether that is news."""
        known = number in self._done
        self._done.put(number, 0)
        return not known

    def steps(self) -> Iterator[list[LineResult]]:
        """Yields the answers that each step finishes, in no particular order."""
        lines = (line for line in self._source.lines() if line.number not in self._done)
        last, more, fault = 0, True, None
        dispatcher = self._local.dispatcher
        while more or dispatcher.sequences:
            self._forget_begun()
            while more and (not dispatcher.sequences or self._can_start_more(last)):
                try:
                    line = next(lines, None)
                except BatchError as error:  # the lines before it are still owed their answers
                    line, fault = None, error
                if line is None:
                    more = False
                    break
                last = line.number
                if answer := self._start(line):
                    yield [self._finished(answer)]
            self._local.step()
            ended, self._ended = self._ended, []
            self._held -= sum(len(line.text) for line, _, _ in ended)
            yield [self._finished(task.conclude()) for _, task, error in ended if error is None]
            yield [self._fail(line, error) for line, _, error in ended if error is not None]
        if fault:
            raise fault

    def _can_start_more(self, last: int) -> bool:
        capacity = self._local.engine.capacity
        return (
            last + 1 - self._done.due < WINDOW_LINES
            and self._held < WINDOW_CHARACTERS
            and len(self._queued) < capacity.max_num_seqs
            and sum(self._queued) < _QUEUED_STEPS * capacity.max_num_batched_tokens
            and self._source.ready()
        )

    def _forget_begun(self) -> None:
        waiting = self._local.engine.stats().waiting
        while len(self._queued) > waiting:
            self._queued.popleft()

    def _start(self, line: Line) -> LineResult | None:
        """Sends a line to the engine, or returns its answer if it needs no computing."""
        if line.fault:
            return self._failure(line, RequestError(line.fault))
        if not line.text:
            return LineResult(line.number, self._format.blank)
        try:
            task = self._format.start(line)
        except RequestError as error:
            return self._failure(line, error)
        except RecursionError:  # templates and schemas take several frames for each level
            return self._failure(line, RequestError("The line is nested too deeply."))
        self._held += len(line.text)
        self._queued += (len(choice.prompt_ids) for choice in task.generation.choices)
        self._local.dispatcher.start(
            task.generation,
            lambda error: self._ended.append((line, task, error)),
            group=0,  # lines do not compete for places, but run in order
        )
        return None

    def _fail(self, line: Line, error: Exception) -> LineResult:
        """Returns a failed line's answer, but raises if no other line could be computed either."""
        if not isinstance(error, HalfbyteError) or (
            isinstance(error, EngineError)
            and not np.isfinite(probe_device(self._local.engine)).all()
        ):
            raise error
        return self._finished(self._failure(line, error))

    def _failure(self, line: Line, error: HalfbyteError) -> LineResult:
        return LineResult(line.number, self._format.failure(line, error), error=str(error))

    def _finished(self, answer: LineResult) -> LineResult:
        size = len(answer.output)
        self._held += size - sum(self._done.put(answer.line, size))
        return answer
