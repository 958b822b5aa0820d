"""One model behind HTTP: what a lone server and a replica on Ray have in common."""

import asyncio
import dataclasses
import gc
from typing import NoReturn

import prometheus_client

from halfbyte.api.protocol import ServedModel, StatusError
from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.checkpoint.generation import read_generation_defaults
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.startup import open_frontend
from halfbyte.runtime.planner import plan_model
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch
from halfbyte.server.service import Service
from halfbyte.server.summary import Facts, gather_facts

SHUT_DOWN = StatusError(503, "The server shut down before it could finish.")


class ModelHost:
    """Connects a `Service` to an engine's process, and loads the model's text side."""

    def __init__(self, launch: Launch, engine: EngineProcess) -> None:
        self.config, self.engine, self.review_plan = launch.config, engine, launch.review_plan
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.service = Service(self.engine.send, self.config.names[0], self.config.limits)

    async def load(self) -> Facts:
        """Opens the service, or raises the reason why the model cannot be served."""
        await self.engine.connect()
        await self.engine.receive()  # the files are here; the text side loads beside the weights
        plan, frontend = await asyncio.to_thread(self._load_text_side)
        capacity = await self.engine.receive()
        frontend.set_capacity(capacity)
        self.service.dispatch(await self.engine.receive())
        gc.freeze()  # a full collection would otherwise walk the vocabulary while streams wait
        config = self.config
        self.service.open(
            ServedModel(frontend, config.limits, config.names, config.settings.model, plan.commit)
        )
        return gather_facts(config, plan, capacity, frontend.chat.available)

    async def relay(self) -> NoReturn:
        """Hands the engine's reports to their requests, and raises EngineError when it dies."""
        while True:
            self.service.dispatch(await self.engine.receive())
            await asyncio.sleep(0)  # a backlog of reports is read without waiting; let others in

    async def drain(self) -> None:
        """Takes no more requests, and returns when there are none."""
        self.service.closed_because = "The server is shutting down."
        await self.service.until_idle()

    def _load_text_side(self) -> tuple[LoadPlan, Frontend]:
        config, settings = self.config, self.config.settings
        plan = plan_model(settings)
        self.review_plan(plan)
        if config.generation_config in ("auto", settings.model):
            defaults = plan.generation
        elif config.generation_config == "none":
            defaults = GenerationDefaults()
        else:
            defaults = read_generation_defaults(config.generation_config)
        defaults = dataclasses.replace(defaults, **config.generation_overrides)
        frontend = open_frontend(settings, plan, defaults)
        frontend.media = config.limits.media
        frontend.chat.warm_up()
        return plan, frontend
