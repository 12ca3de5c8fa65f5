"""The console's web server."""

import asyncio
import logging
import mimetypes
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from headrace.console.api import Api
from headrace.console.console import Console
from headrace.console.guard import Guard, check_exposure
from headrace.core.errors import HeadraceError

log = logging.getLogger("headrace")

STOP_SECONDS = 25
_REQUESTS_END_SECONDS = 3

mimetypes.add_type("text/javascript", ".js")  # a machine's own table may say otherwise


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command owns the signals."""
        yield


def application(console: Console) -> ASGIApp:
    """The page uses only relative addresses, so it also works behind a proxy that strips a prefix."""
    settings = console.config.console
    files = StaticFiles(packages=[("headrace.console", "static")], html=True)
    routes: list[BaseRoute] = [*Api(console).routes(), Mount("/", files)]
    if prefix := settings.prefix:

        async def to_the_page(_: Request) -> RedirectResponse:
            return RedirectResponse(f"{prefix}/")

        routes = [Route("/", to_the_page), Route(prefix, to_the_page), Mount(prefix, routes=routes)]
    return Guard(Starlette(routes=routes), settings)


@asynccontextmanager
async def serving(console: Console, host: str, port: int) -> AsyncIterator[str]:
    """Serve for the length of the block, and yield the page's URL."""
    check_exposure(host, console.config.console)
    options = uvicorn.Config(
        application(console),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_REQUESTS_END_SECONDS,
    )
    server = _Server(options)
    with _listen(host, port) as listener:
        async with console.running():
            address = f"[{host}]" if ":" in host else host
            url = f"http://{address}:{listener.getsockname()[1]}{console.config.console.prefix}/"
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield url
            finally:
                server.should_exit = True
                await task


async def run(console: Console, host: str, port: int) -> None:
    """Serve until cancelled."""
    async with serving(console, host, port) as url:
        log.info("The console is at %s", url, extra={"url": url})
        await asyncio.Event().wait()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such address"
        raise HeadraceError(f"Cannot listen on {host}:{port}: {why}. Change --port or --host.") from None
