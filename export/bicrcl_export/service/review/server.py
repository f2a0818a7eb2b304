"""The page's server, on loopback. Only a request under the secret address reaches the page.

The token is the first part of every path, and not a cookie: a browser would send a cookie to every
other server on this machine too, whatever its port.
"""

import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import waitress
from waitress import wasyncore
from werkzeug import Request, Response

from bicrcl.errors import BicrclError
from bicrcl_export.service.review.desk import Desk, open_desk
from bicrcl_export.service.review.pages import create_app
from bicrcl_export.service.review.settings import Settings

HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self'; script-src 'self'; "
    "style-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
REFUSAL = """<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">
<title>bicrcl review</title><h1>This link does not open the review page</h1>
<p>Use the whole link that <code>bicrcl-review</code> printed. It prints a new one each time it
starts. The labels that you gave before are saved.</p></html>"""


class Guard:
    def __init__(self, app: Any, token: str) -> None:
        self.app, self.token = app, token

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        def start(status: str, headers: list[tuple[str, str]], *more: Any) -> Any:
            return start_response(status, [*headers, *HEADERS.items()], *more)

        given, slash, rest = environ["PATH_INFO"].removeprefix("/").partition("/")
        if not (secrets.compare_digest(given.encode(), self.token.encode()) and _is_ours(environ)):
            return Response(REFUSAL, 403, mimetype="text/html")(environ, start)
        return self.app(environ | {"SCRIPT_NAME": f"/{given}", "PATH_INFO": slash + rest}, start)


def _is_ours(environ: dict[str, Any]) -> bool:
    """Another site may point its own name at this machine, or make the browser send a form."""
    request = Request(environ, populate_request=False)
    if request.host.partition(":")[0] not in (HOST, "localhost"):
        return False
    if request.method in ("GET", "HEAD"):
        return True
    site = request.headers.get("Sec-Fetch-Site", "same-origin")
    return site == "same-origin" and request.origin in (None, f"http://{request.host}")


@contextlib.contextmanager
def serving(settings: Settings, port: int) -> Iterator[tuple[str, Desk]]:
    """Yield the link that opens the page. Port 0 is any free one."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise BicrclError(f"--port {port}: {error.strerror}; choose another") from error
    with listener, open_desk(settings) as desk:
        token, channels = secrets.token_urlsafe(24), dict[int, Any]()
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a grid asks for many at once
        server = waitress.create_server(
            Guard(create_app(desk), token),
            channels,
            sockets=[listener],
            threads=8,
            max_request_body_size=2**18,
            outbuf_overflow=2**30,  # else a large picture would pass through a temporary file
        )
        (thread := threading.Thread(target=server.run, daemon=True)).start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}/{token}/", desk
        finally:
            server.task_dispatcher.shutdown()
            server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
            thread.join(5)
