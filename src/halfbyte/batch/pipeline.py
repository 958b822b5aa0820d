"""Keeps an engine busy with a window of lines, so that memory does not depend on the file."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halfbyte.batch.order import Reorder
from halfbyte.batch.source import Source
from halfbyte.batch.values import Answer, BatchError, Format, Line, Part, Task
from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import Update
from halfbyte.errors import EngineError, HalfbyteError, RequestError

# Answers wait for the oldest unfinished line, so no line starts when this much is waiting.
WINDOW_LINES = 8192
WINDOW_CHARACTERS = 64 << 20
_QUEUED_STEPS = 2  # the engine's queue holds this many steps' worth of prompts


@dataclass
class _Open:
    line: Line
    task: Task
    unfinished: int


class Pipeline:
    def __init__(self, engine: Engine, source: Source, format: Format) -> None:
        self._engine = engine
        self._source = source
        self._format = format
        self._done = Reorder[int]()  # the sizes of the answers
        self._held = 0  # characters, of open lines and of answers that wait
        self._parts: dict[int, tuple[Part, _Open]] = {}
        self._queued: deque[int] = deque()  # the lengths of the prompts that have not begun
        self._broken: EngineError | None = None

    def skip(self, number: int) -> bool:
        """Notes a line that an earlier run answered, and says whether that is news."""
        known = number in self._done
        self._done.put(number, 0)
        return not known

    def steps(self) -> Iterator[list[Answer]]:
        """The answers that each step finishes, in no particular order."""
        lines = (line for line in self._source.lines() if line.number not in self._done)
        last, more, fault = 0, True, None
        while more or self._parts:
            self._forget_begun()
            while more and (not self._parts or (self._has_room(last) and self._source.ready())):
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
            answers = [self._deliver(update) for update in self._engine.step()]
            yield [self._finished(answer) for answer in answers if answer]
            if self._broken:
                raise self._broken
        if fault:
            raise fault

    def _has_room(self, last: int) -> bool:
        capacity = self._engine.capacity
        return (
            last + 1 - self._done.due < WINDOW_LINES
            and self._held < WINDOW_CHARACTERS
            and len(self._queued) < capacity.max_num_seqs
            and sum(self._queued) < _QUEUED_STEPS * capacity.max_num_batched_tokens
        )

    def _forget_begun(self) -> None:
        waiting = self._engine.stats().waiting
        while len(self._queued) > waiting:
            self._queued.popleft()

    def _start(self, line: Line) -> Answer | None:
        """The answer, if it needs no computing."""
        if line.fault:
            return self._failure(line, RequestError(line.fault))
        if not line.text:
            return Answer(line.number, self._format.blank)
        try:
            task = self._format.start(line)
        except RequestError as error:
            return self._failure(line, error)
        opened = _Open(line, task, len(task.parts))
        self._held += len(line.text)
        for part in task.parts:
            self._parts[part.request.id] = part, opened
            self._queued.append(len(part.request.prompt))
            self._engine.add(part.request)
        return None

    def _deliver(self, update: Update) -> Answer | None:
        if update.id not in self._parts:  # another part of its line has failed
            return None
        part, opened = self._parts[update.id]
        try:
            part.advance(update)
        except HalfbyteError as error:
            for each in opened.task.parts:
                self._close(each)
            self._held -= len(opened.line.text)
            if isinstance(error, EngineError) and not self._engine_works():
                self._broken = error
                return None
            return self._failure(opened.line, error)
        if part.finish is None:
            return None
        self._close(part)
        opened.unfinished -= 1
        if opened.unfinished:
            return None
        self._held -= len(opened.line.text)
        return opened.task.conclude()

    def _close(self, part: Part) -> None:
        self._parts.pop(part.request.id, None)
        self._engine.cancel(part.request.id)  # it knows nothing of stop strings

    def _engine_works(self) -> bool:
        """Tells a line that the model cannot compute from a device that computes nothing."""
        if self._broken:
            return False
        try:
            return bool(np.isfinite(self._engine.runner.logits([0])).all())
        except Exception:
            return False

    def _failure(self, line: Line, error: HalfbyteError) -> Answer:
        return Answer(line.number, self._format.failure(line, error), error=str(error))

    def _finished(self, answer: Answer) -> Answer:
        size = len(answer.output)
        self._held += size - sum(self._done.put(answer.line, size))
        return answer
