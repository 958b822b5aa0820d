"""The ASGI application: the protocols' routes, the operational routes and the chat page."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import metadata

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse

from halfbyte.options import ServerConfig
from halfbyte.server import chat_page
from halfbyte.server.admission import Admission
from halfbyte.server.gateway import REQUEST_ID, Gateway

Scrape = Callable[[], Awaitable[bytes]]

router = APIRouter(include_in_schema=False)


def create_app(
    admission: Admission,
    config: ServerConfig,
    mount: Callable[[FastAPI], None],
    scrape: Scrape | None = None,
) -> FastAPI:
    """Returns the application, to which `mount` adds the routes that need a model.

    `scrape` answers /metrics in place of `admission.metrics`.
    """
    app = FastAPI(
        title="halfbyte",
        version=metadata.version("halfbyte"),
        # By default, the docs pages load scripts from a CDN, and requests (with the values that
        # failed validation) go to any OpenTelemetry provider that the process has.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.admission = admission
    app.state.scrape = scrape or partial(asyncio.to_thread, admission.metrics.render)
    app.include_router(router)
    for path in chat_page.ASSET_PATHS:
        app.add_route(path, chat_page.asset, include_in_schema=False)
    mount(app)
    app.add_middleware(Gateway, admission=admission, config=config)
    if config.allowed_origins:  # outermost: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.lower() for origin in config.allowed_origins],
            allow_credentials=config.allow_credentials,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID, "retry-after"],
        )
    return app


@router.api_route("/health", methods=["GET", "HEAD"])
@router.api_route("/ping", methods=["GET", "HEAD", "POST"])
async def health(request: Request) -> Response:
    admission: Admission = request.app.state.admission
    if cause := admission.unavailable_because:
        return JSONResponse({"error": cause, "error_type": "healthcheck"}, 503)
    return Response()


@router.api_route("/", methods=["GET", "HEAD"])
async def home(request: Request) -> Response:
    """Serves the chat page to a browser, and TGI's health check to anything else."""
    if "text/html" in request.headers.get("accept", ""):
        response = chat_page.index()
    else:
        response = await health(request)
    response.headers["vary"] = "accept"
    return response


@router.get("/version")
async def version(request: Request) -> dict[str, str]:
    return {"version": request.app.version}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(await request.app.state.scrape(), media_type="text/plain; version=0.0.4")
