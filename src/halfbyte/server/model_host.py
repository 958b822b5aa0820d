"""One model behind HTTP: what a lone server and a replica on Ray have in common."""

import asyncio
import gc
import logging
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from starlette.types import ASGIApp

from halfbyte.api.protocol import ServedModel
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.frontend.adapter_loader import AdapterLoader
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.startup import open_frontend, pickled_vocabularies, vocabularies
from halfbyte.runtime.planner import plan_model
from halfbyte.runtime.supervisor import CHECK_SECONDS
from halfbyte.server import routes
from halfbyte.server.app import create_app
from halfbyte.server.channel import AdapterLoaded, Orders
from halfbyte.server.engine_adapters import EngineAdapters
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch
from halfbyte.server.service import Service
from halfbyte.server.summary import Facts, announce_ready, gather_facts

logger = logging.getLogger(__name__)

_CHECKS_BEFORE_ASKING = 3
_CHECKS_BEFORE_GIVING_UP = 120
# The event loop waits this long for each busy thread, after every read and write; Python's is 5 ms.
_SWITCH_SECONDS = 0.001


class ModelHost:
    """Connects a `Service` to an engine's process, and loads the model's text side."""

    def __init__(self, launch: Launch, engine: EngineProcess) -> None:
        self.config, self.engine, self.review_plan = launch.config, engine, launch.review_plan
        self.service = Service(self.engine.send, self.config.names[0], self.config.limits)
        self._adapters = EngineAdapters(engine.send)
        self._silent_checks = 0  # since the engine's last report

    def app(self) -> ASGIApp:
        mount = partial(routes.mount, service=self.service)
        return create_app(self.service, self.config, mount)

    async def run(self, url: str) -> None:
        announce_ready(self.config, await self.load(), url)
        await self.relay()

    async def load(self) -> Facts:
        """Opens the service, or raises the reason why the model cannot be served."""
        await self.engine.connect()
        await self.engine.receive()  # the files are here; the text side loads beside the weights
        plan, frontend = await asyncio.to_thread(self._load_text_side)
        self.engine.send(await asyncio.to_thread(pickled_vocabularies, vocabularies(frontend)))
        capacity = await self.engine.receive()
        frontend.set_capacity(capacity)
        self.service.dispatch(await self.engine.receive())
        self.service.metrics.describe_cache(self.config.settings, capacity)
        gc.freeze()  # a full collection would otherwise walk the vocabulary while streams wait
        sys.setswitchinterval(_SWITCH_SECONDS)
        config = self.config
        origin = config.settings.model, plan.commit, plan.adapter, plan.base
        model = ServedModel(frontend, config.limits, config.names, *origin)
        if folder := config.adapter_folder:
            loader = AdapterLoader(config.settings, plan, frontend, self._adapters)
            model = replace(model, adapter_loader=loader, adapter_folder=folder)
        self.service.open(model)
        return gather_facts(config, plan, capacity, frontend.chat.available)

    async def relay(self) -> None:
        """Hands the engine's reports to their requests. Raises when it dies, or hangs for good."""
        tasks = asyncio.create_task(self._hand_out()), asyncio.create_task(self._watch())
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def drain(self) -> None:
        await self.service.drain()

    def fail(self, error: HalfbyteError) -> None:
        self._adapters.answer(error)
        self.service.fail(error)

    async def _hand_out(self) -> NoReturn:
        while True:
            if isinstance(message := await self.engine.receive(), AdapterLoaded):
                self._adapters.answer(message.error)
            else:
                self.service.dispatch(message)
            self._silent_checks = 0
            self._note_stall(None)
            await asyncio.sleep(0)  # a backlog of reports is read without waiting; let others in

    async def _watch(self) -> NoReturn:
        """Asks a silent engine for a report, and keeps `stalled_because` until one comes."""
        stalled_checks = 0
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            self._silent_checks += 1
            if self._silent_checks == _CHECKS_BEFORE_ASKING:
                self.engine.watchdog.reset()
                self.engine.send(Orders())
            elif self._silent_checks > _CHECKS_BEFORE_ASKING:
                with suppress(OSError):  # such as no file left to read /proc with
                    self._note_stall(self.engine.watchdog.check())
            stalled_checks = stalled_checks + 1 if self.service.stalled_because else 0
            if stalled_checks > _CHECKS_BEFORE_GIVING_UP:
                raise EngineError(f"{self.service.stalled_because} Start the server again.")

    def _note_stall(self, cause: str | None) -> None:
        if cause and not self.service.stalled_because:
            logger.error("%s Requests and health checks get 503 until it goes on.", cause)
        elif self.service.stalled_because and not cause:
            logger.info("The engine is working again.")
        self.service.stalled_because = cause

    def _load_text_side(self) -> tuple[LoadPlan, Frontend]:
        config, settings = self.config, self.config.settings
        plan = plan_model(settings)
        self.review_plan(plan)
        frontend = open_frontend(settings, plan)
        frontend.media = config.limits.media
        for chat in {codec.chat for codec in vocabularies(frontend).values()}:
            chat.warm_up()
        return plan, frontend
