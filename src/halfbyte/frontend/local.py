"""An engine in the caller's own process."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial

from halfbyte.engine.engine import Engine
from halfbyte.errors import EngineError, naming_prompt
from halfbyte.frontend.adapter_loader import AdapterLoader
from halfbyte.frontend.dispatcher import Dispatcher
from halfbyte.frontend.driver import Driver
from halfbyte.frontend.events import Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.startup import open_frontend, start_engine, vocabularies
from halfbyte.options import Settings
from halfbyte.runtime.draft_model import plan_draft
from halfbyte.runtime.startup import open_checkpoint


class LocalEngine(Driver):
    """A driver whose updates go straight to its own dispatcher."""

    adapters: AdapterLoader  # set by `start_locally`

    def __init__(self, engine: Engine) -> None:
        self.dispatcher = Dispatcher(self.order)
        super().__init__(engine, self.dispatcher.dispatch)

    def resume_after_fork(self, held: bool) -> None:
        super().resume_after_fork(held)
        self.dispatcher.fail_all(
            EngineError("This call began before the process was forked; make it again.")
        )

    def start_together(
        self,
        generations: Sequence[Generation],
        on_end: Callable[[int, Exception | None], object],
        on_output: Callable[[Output], object],
    ) -> None:
        """Starts generations that have one share of the engine. `on_end` gets each one's index."""
        group = generations[0].choices[0].engine_request.id if generations else None
        for index, generation in enumerate(generations):
            self.dispatcher.start(generation, partial(on_end, index), on_output, group=group)

    def run(self, generations: Sequence[Generation]) -> Generator[Output, None, None]:
        """Runs generations together, and yields their events as they come.

        The first error is raised. That, or closing the iterator, cancels all the generations.
        """
        inbox: deque[Output | Exception | None] = deque()  # None is a generation's end

        def on_end(index: int, error: Exception | None) -> None:
            inbox.append(error and naming_prompt(error, index, len(generations)))

        unfinished = len(generations)
        try:
            self.start_together(generations, on_end, inbox.append)
            while unfinished:
                while not inbox:
                    self.step(unless=inbox.__len__)
                if (news := inbox.popleft()) is None:
                    unfinished -= 1
                elif isinstance(news, Exception):
                    raise news
                else:
                    yield news
        finally:
            if unfinished:
                for generation in generations:
                    self.dispatcher.cancel(generation)

    def complete(self, generations: Sequence[Generation]) -> None:
        """Runs generations to their ends, as `run` does. The events stay on their choices."""
        with closing(self.run(generations)) as outputs:
            for _ in outputs:
                pass


def start_locally(settings: Settings) -> tuple[Frontend, LocalEngine]:
    plan = open_checkpoint(settings)
    frontend = open_frontend(settings, plan)
    draft = plan_draft(settings, plan)
    engine = start_engine(settings, plan, draft, partial(vocabularies, frontend))
    frontend.set_capacity(engine.capacity)
    local = LocalEngine(engine)
    local.adapters = AdapterLoader(settings, plan, frontend, weakref.proxy(local))
    return frontend, local
