"""Triton's HTTP protocol, as far as our commands need it. It needs no extra."""

import contextlib
import json
import os
import re
import ssl
import struct
from collections.abc import Sequence
from typing import Any

import httpx
import numpy as np

from bicrcl.errors import BicrclError

AUTHORIZATION = "BICRCL_AUTHORIZATION"
TIMEOUT = 300


class Refused(BicrclError):
    """The server answered, but with an error."""

    def __init__(self, url: str, status: int, cause: str) -> None:
        super().__init__(f"{url}: the server answered {status}: {cause}")
        self.cause, self.too_large = cause, status == 413
        self.overloaded = status in (429, 503) or "maximum queue size" in cause


def infer_body(files: Sequence[bytes], site: str | None = None) -> tuple[bytes, int]:
    """A request's JSON followed by its files, and the length of that JSON."""
    data = b"".join(struct.pack("<I", len(file)) + file for file in files)
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(files), 1]}
    inputs = [tensor | {"parameters": {"binary_data_size": len(data)}}]
    header = json.dumps({"inputs": inputs} | ({"parameters": {"site": site}} if site else {}))
    return header.encode() + data, len(header)


def headers(json_length: int | None) -> dict[str, str]:
    found = {}
    if json_length is not None:
        found["Inference-Header-Content-Length"] = str(json_length)
        found["Content-Type"] = "application/octet-stream"
    if credentials := os.environ.get(AUTHORIZATION):
        found["Authorization"] = credentials
    return found


def error_in(body: bytes, otherwise: str) -> str:
    """Triton's own words for a refusal. A proxy's page has none."""
    try:
        return str(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return otherwise


class Client:
    """`url` is a server's, or one model's: http://host:8000[/v2/models/NAME[/infer]][?site=NAME]."""

    def __init__(self, url: str, timeout: float = TIMEOUT) -> None:
        parts = httpx.URL()
        with contextlib.suppress(httpx.InvalidURL):
            parts = httpx.URL(url)
        if parts.scheme not in ("http", "https") or not parts.host:
            raise BicrclError(
                f"{url}: expected Triton's HTTP address, such as http://127.0.0.1:8000"
            )
        if parts.userinfo:
            raise BicrclError(f"a URL cannot hold credentials; put the header in {AUTHORIZATION}")
        if parts.params.keys() - {"site"}:
            raise BicrclError(f"{url}: only site=NAME may follow the question mark")
        self.site, url = parts.params.get("site"), url.partition("?")[0].rstrip("/")
        named = re.fullmatch(r"(.*)/v2/models/([\w-]+)(/infer)?", url)
        self.url, self.model = (named[1], named[2]) if named else (url, "bicrcl")
        self._http = httpx.Client(
            timeout=timeout,
            # Triton waits for idle connections before it stops. With none, nothing needs closing.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),  # the system's authorities, and SSL_CERT_FILE
            trust_env=parts.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy for these
        )

    def call(self, route: str, body: bytes | None = None, json_length: int | None = None) -> Any:
        method, url = "GET" if body is None else "POST", f"{self.url}/v2/{route}".rstrip("/")
        try:
            answer = self._http.request(method, url, content=body, headers=headers(json_length))
            if answer.is_success:
                return answer.json()
        except (httpx.ProtocolError, httpx.DecodingError, ValueError) as error:
            raise BicrclError(f"{self.url}: does not answer as Triton's HTTP port does") from error
        except (httpx.HTTPError, OverflowError) as error:
            raise BicrclError(f"{self.url}: cannot be reached: {error}") from error
        raise Refused(self.url, answer.status_code, error_in(answer.content, answer.reason_phrase))

    def infer(self, files: Sequence[bytes], model: str | None = None) -> dict[str, np.ndarray]:
        """The model's outputs by name, for images as they are on disk."""
        answer = self.call(f"models/{model or self.model}/infer", *infer_body(files, self.site))
        try:
            return {t["name"]: np.array(t["data"]).reshape(t["shape"]) for t in answer["outputs"]}
        except (KeyError, TypeError, ValueError) as error:
            raise BicrclError(f"{self.url}: does not answer as Triton's HTTP port does") from error
