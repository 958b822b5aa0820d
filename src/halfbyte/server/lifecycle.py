"""A server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import uvicorn

from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.checkpoint.generation import read_generation_defaults
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.checkpoint.planner import plan_checkpoint
from halfbyte.errors import HalfbyteError
from halfbyte.server.app import create_app
from halfbyte.server.config import ServerConfig
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.errors import UnavailableError
from halfbyte.server.listener import url_of
from halfbyte.server.service import ServedModel, Service
from halfbyte.server.summary import summarize
from halfbyte.serving.frontend import Frontend
from halfbyte.serving.startup import open_frontend

logger = logging.getLogger(__name__)

# Enough that a few slow grammars hold nobody up; each busy one takes turns with the event loop.
_WORKER_THREADS = 8
_LAST_WORDS_SECONDS = 2  # for failed requests to send their errors before connections are closed


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours: the port stays open during a drain, to answer 503


@dataclasses.dataclass
class Lifecycle:
    config: ServerConfig
    listener: socket.socket
    engine: EngineProcess
    review_plan: Callable[[LoadPlan], None]  # is shown the checkpoint before requests are taken

    def __post_init__(self) -> None:
        settings = self.config.settings
        names = self.config.served_names or (settings.model,)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service = Service(self.engine, ServedModel(names, settings.model), self.config.limits)
        self._signals: asyncio.Queue[None] = asyncio.Queue()

    async def run(self) -> None:
        """Returns after a signal and a drain. Raises if the model won't load or the engine dies."""
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._signals.put_nowait, None)
        model = asyncio.create_task(self._run_model())
        drain = asyncio.create_task(self._drain_on_signal())
        http = self._http_server()
        serving = asyncio.create_task(http.serve([self.listener]))
        reason: HalfbyteError = UnavailableError("The server shut down before it could finish.")
        try:
            done, _ = await asyncio.wait(
                (model, drain, serving), return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                task.result()
        except HalfbyteError as error:
            reason = error
            raise
        finally:
            model.cancel()
            drain.cancel()
            self._service.fail(reason)
            http.should_exit = True
            await serving

    def _http_server(self) -> uvicorn.Server:
        app = create_app(self._service, self.config.api_keys, self.config.allowed_origins)
        return _HttpServer(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                workers=1,
                log_config=None,
                access_log=False,  # the gateway writes it, without query strings
                server_header=False,
                timeout_keep_alive=75,  # longer than load balancers keep idle connections
                timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
            )
        )

    async def _run_model(self) -> None:
        await self.engine.connect()
        await self.engine.receive()  # the files are here; the text side loads beside the weights
        plan, frontend = await asyncio.to_thread(self._load_text_side)
        loaded = await self.engine.receive()
        service = self._service
        service.dispatch(await self.engine.receive())
        service.model = dataclasses.replace(service.model, commit=plan.commit)
        gc.freeze()  # a full collection would otherwise walk the vocabulary while streams wait
        service.open(frontend, loaded.capacity)
        sys.stderr.write(summarize(self.config, plan, service, url_of(self.listener)))
        del plan  # it keeps the checkpoint's files open
        while True:
            service.dispatch(await self.engine.receive())
            await asyncio.sleep(0)  # a backlog of reports is read without waiting; let others in

    def _load_text_side(self) -> tuple[LoadPlan, Frontend]:
        config, settings = self.config, self.config.settings
        plan = plan_checkpoint(settings.model, revision=settings.revision, adapter=settings.adapter)
        self.review_plan(plan)
        if config.generation_config in ("auto", settings.model):
            defaults = plan.generation
        elif config.generation_config == "none":
            defaults = GenerationDefaults()
        else:
            defaults = read_generation_defaults(config.generation_config)
        defaults = dataclasses.replace(defaults, **config.generation_overrides)
        frontend = open_frontend(settings, plan, defaults)
        frontend.chat.warm_up()
        return plan, frontend

    async def _drain_on_signal(self) -> None:
        await self._signals.get()
        self._service.closed_because = "The server is shutting down."
        timeout = self.config.shutdown_timeout
        logger.info(
            "Shutting down: requests in flight have %g s; a second signal ends them.", timeout
        )
        idle = asyncio.create_task(self._service.until_idle())
        impatience = asyncio.create_task(self._signals.get())
        await asyncio.wait((idle, impatience), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
