"""What both servers share: the socket, the files of a page, errors, and who may ask."""

import contextlib
import ipaddress
import mimetypes
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException

import vit_jax

STATIC = Path(__file__).with_name("static")
# On Windows, Python reads these from the registry, where other programs often leave text/plain.
# A browser then refuses the page's script and style.
MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def new_app(page: str, host: str, max_bytes: int, **about: Any) -> FastAPI:
    """Returns an app that shows `page` at /, and sends every refusal as {"error": ...}."""
    for suffix, media_type in MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app = FastAPI(docs_url=None, redoc_url=None, **about)  # Both would load from the network.
    app.add_middleware(_Guard, host=host, max_bytes=max_bytes)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_api_route("/", lambda: FileResponse(STATIC / page), include_in_schema=False)

    def refuse(_: Request, error: Any) -> JSONResponse:
        if isinstance(error, HTTPException):
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        if isinstance(error, RequestValidationError):
            first = error.errors()[0]
            return JSONResponse({"error": f"{first['loc'][-1]!a}: {first['msg']}."}, 422)
        status = 400 if isinstance(error, vit_jax.InputError) else 500
        return JSONResponse({"error": str(error).encode(errors="replace").decode()}, status)

    for kind in (HTTPException, RequestValidationError, vit_jax.InputError, vit_jax.RunError):
        app.add_exception_handler(kind, refuse)
    return app


class _Guard:
    """Keeps out other sites' pages, which a browser would let reach this machine's loopback.

    Such a page either names its own origin, or has made its host name point here.
    """

    def __init__(self, app: Any, host: str, max_bytes: int) -> None:
        self.app = app
        self.max_bytes = max_bytes
        is_loopback = _is_address(host) and ipaddress.ip_address(host).is_loopback
        self.is_local = host == "localhost" or is_loopback
        self.names = {host.lower(), "localhost", "127.0.0.1", "::1"}
        if not self.is_local:
            self.names.add(socket.gethostname().lower())

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0
        too_large = f"The body is over the limit of {self.max_bytes >> 20} MiB."

        async def counted() -> Any:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.max_bytes:
                raise HTTPException(413, too_large)
            return message

        async def with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
                MutableHeaders(scope=message).setdefault("Cache-Control", "no-store")
            await send(message)

        app = self.app
        headers = Headers(scope=scope)
        is_page = scope["method"] == "GET" and scope["path"] == "/"
        if problem := self._problem(headers, is_page):
            app = JSONResponse({"error": problem}, 403)
        elif int(headers.get("content-length", 0)) > self.max_bytes:
            app = JSONResponse({"error": too_large}, 413)
        await app(scope, counted, with_headers)

    def _problem(self, headers: Headers, is_page: bool) -> str:
        """Returns why a request is refused, or "" if it is not."""
        host = headers.get("host", "")
        name = ""
        with contextlib.suppress(ValueError):
            name = "" if "@" in host else urlsplit(f"//{host}").hostname or ""
        if name not in self.names and (self.is_local or not _is_address(name)):
            return (
                "The request's Host is refused. Use the server's address, localhost, or the name "
                "given as --host."
            )
        same_site = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        same_origin = headers.get("origin", f"//{host}").partition("//")[2] == host
        if is_page or (same_site and same_origin):  # Any site may link to the page itself.
            return ""
        return "Requests from another site's page are refused."


def _is_address(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[socket.socket]:
    """Takes the port at once, so that a refusal comes before any slow start-up."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if not host:  # The system would take an empty host for every interface.
            raise OSError("the host is empty")
        found = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise vit_jax.InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port, or 0 for any."
        ) from error
    with found:
        found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield found


def run(app: FastAPI, listener: socket.socket) -> None:
    """Prints the address, and serves until Ctrl-C."""
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        print(
            "Warning: this server has no login, so anyone who can reach its port can use it.",
            file=sys.stderr,
        )
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:  # An IPv6 address.
        host = f"[{host}]"
    print(f"http://{host}:{port}/", flush=True)
    print("Open that address in a browser. Ctrl-C stops the server.", file=sys.stderr)
    options: Any = {"log_level": "warning", "timeout_graceful_shutdown": 5, "ws": "none"}
    uvicorn.Server(uvicorn.Config(app, **options)).run([listener])
