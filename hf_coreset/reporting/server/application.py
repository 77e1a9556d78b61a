"""Serve a review session on loopback, from a background thread so that it also works in a notebook's event loop."""

import asyncio
import socket
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Thread
from typing import Any

from aiohttp import WSMsgType, web

from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.reporting.server.access import HOST, AccessGuard, add_response_headers
from hf_coreset.reporting.server.messages import parse_message
from hf_coreset.reporting.server.routes import Routes
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.reporting.server.writer import SessionWriter


class PageConnections:
    """The WebSocket of each open page. It carries marks in order, and tells the page when the run has changed."""

    def __init__(self, session: ReviewSession, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.sockets: set[web.WebSocketResponse] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self.writer = SessionWriter(session, lambda: loop.call_soon_threadsafe(self._broadcast_status))

    async def handle_socket(self, request: web.Request) -> web.WebSocketResponse:
        connection = web.WebSocketResponse(timeout=1)
        await connection.prepare(request)
        self.sockets.add(connection)
        try:
            await _send_json(connection, {"status": self.writer.status})
            async for frame in connection:
                if frame.type == WSMsgType.TEXT:
                    self._start_task(self._save_message(connection, frame.data))
        finally:
            self.sockets.discard(connection)
        return connection

    async def close_sockets(self, application: web.Application) -> None:
        await asyncio.gather(*self.tasks)
        await asyncio.gather(*(connection.close() for connection in self.sockets))

    async def _save_message(self, connection: web.WebSocketResponse, text: str) -> None:
        reply: dict[str, Any] = {"id": None}
        try:
            message = parse_message(text)
            reply["id"] = message.id
            await asyncio.wrap_future(self.writer.submit_message(message))
            reply["revision"] = self.writer.session.snapshot.revision
        except Exception as error:  # The page shows it, and reverts the marks.
            reply["error"] = summarize_error(error)
        await _send_json(connection, reply)

    def _broadcast_status(self) -> None:
        for connection in self.sockets:
            self._start_task(_send_json(connection, {"status": self.writer.status}))

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(coroutine)  # Tasks start in order of creation, so marks are queued in order.
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


async def _send_json(connection: web.WebSocketResponse, content: Any) -> None:
    with suppress(ConnectionError):  # The page has closed.
        await connection.send_json(content)


@contextmanager
def serve_session(session: ReviewSession, port: int) -> Iterator[AccessGuard]:
    """Serve `session` on `port`, or on a free one if it is 0. On exit, all marks that were received are saved."""
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server((HOST, port)))
        except OSError as error:
            raise CoresetError(f"Cannot listen on port {port}: {error.strerror}. Pass another --port.") from None
        guard = AccessGuard(listener.getsockname()[1])
        loop = stack.enter_context(_run_event_loop())
        connections = PageConnections(session, loop)
        stack.callback(connections.writer.stop_thread)
        application = web.Application(middlewares=[guard.check_request])
        application.add_routes([*Routes(session).list_routes(), web.get("/api/socket", connections.handle_socket)])
        application.on_response_prepare.append(add_response_headers)
        application.on_shutdown.append(connections.close_sockets)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)  # The log would hold the token.

        async def start_site() -> None:
            await runner.setup()
            await web.SockSite(runner, listener).start()

        asyncio.run_coroutine_threadsafe(start_site(), loop).result()
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result())
        yield guard


@contextmanager
def _run_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
