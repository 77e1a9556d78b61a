"""Restrict the server to the person who started it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile

from aiohttp import web
from aiohttp.typedefs import Handler

HOST = "127.0.0.1"
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class AccessGuard:
    """Every request needs `token` in its query. A cookie would also be sent to other users' ports on this host."""

    port: int
    token: str = field(default_factory=secrets.token_urlsafe)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/?token={self.token}"

    @contextmanager
    def write_redirect_page(self, directory: Path) -> Iterator[str]:
        """Yield the URI of a file that leads to `url`, and that only this user can read.

        Other users can read a browser's command line, so it must not contain the token.
        """
        with NamedTemporaryFile("w", prefix="review-", suffix=".html", dir=directory, delete_on_close=False) as file:
            file.write(f'<!DOCTYPE html><meta http-equiv="refresh" content="0; url={self.url}">')
            file.close()
            yield Path(file.name).resolve().as_uri()

    @web.middleware
    async def check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        suffix = "" if self.port == 80 else f":{self.port}"
        if host not in (HOST + suffix, "localhost" + suffix):  # DNS rebinding sends another site's name.
            raise web.HTTPForbidden(text=f"Expected the Host header {HOST}{suffix}.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="Requests from another Origin are rejected.")
        token = request.query.get("token", "").encode(errors="replace")
        if not secrets.compare_digest(token, self.token.encode()):
            raise web.HTTPForbidden(
                text="The token is missing or wrong. Open the URL that `hf-coreset review` printed."
            )
        return await handler(request)


async def add_response_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(RESPONSE_HEADERS)
