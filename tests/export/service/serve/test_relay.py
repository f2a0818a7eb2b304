"""The relay, before a made-up Triton that holds its replies until it is told."""

import contextlib
import gzip
import http.client
import http.server
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import eventually, relay_before

relay = pytest.importorskip("bicrcl_export.service.serve.relay", reason="needs uvloop")


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/held":
            self.server.held.append(body)
            self.server.go.wait()
        if self.path == "/closes":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")
        if self.path in ("/dies", "/closes"):
            self.close_connection = True
            return
        reply = f"{self.command} {self.path} {self.headers['X-Note']} ".encode() + body
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(reply), reply))

    do_GET = do_POST


class Triton(http.server.ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def relaying(**options):
    """Yields the made-up Triton, the relay's process, and what opens a connection to it."""
    with contextlib.ExitStack() as stack:
        triton = stack.enter_context(Triton(("127.0.0.1", 0), Echo))
        triton.held, triton.go = [], threading.Event()
        threading.Thread(target=triton.serve_forever, args=[0.01]).start()
        stack.callback(triton.shutdown)
        stack.callback(triton.go.set)
        behind = dict.fromkeys(("http", "grpc"), triton.server_port)
        process, ports = stack.enter_context(relay_before(behind, **options))

        def connect(data=b""):
            address = "127.0.0.1", ports["http"]
            connection = stack.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(data)
            return connection

        yield triton, process, connect


def post(path, body=b"", more=""):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{more}\r\n".encode() + body


def reply_on(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return response.status, response.read()


def to_the_end(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


def test_every_form_of_request_gets_through():
    large = bytes(range(256)) * 2**13
    with relaying() as (_, _, connect):
        kept = connect()
        for request, expected in {
            b"GET /v2?a=1 HTTP/1.1\r\nX-Note: kept\r\n\r\n": b"GET /v2?a=1 kept ",
            post("/large", large): b"POST /large None " + large,
            b"POST /bits HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"1\r\na\r\n2\r\nbc\r\n0\r\n\r\n": b"POST /bits None abc",
            post(
                "/java", b"abc", "Connection: Upgrade\r\nUpgrade: h2c\r\n"
            ): b"POST /java None abc",
        }.items():
            kept.sendall(request)
            assert reply_on(kept) == (200, expected)
        curl = connect(post("/curl", b"abc", "Expect: 100-continue\r\n")[:-3])
        assert curl.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        curl.sendall(b"abc")
        assert reply_on(curl) == (200, b"POST /curl None abc")
        (ahead := connect(post("/a", b"first") + post("/b", b"second"))).shutdown(socket.SHUT_WR)
        assert (both := to_the_end(ahead)).index(b"first") < both.index(b"second")
        assert to_the_end(connect(post("/a", b"x", "Connection: close\r\n"))).endswith(b"None x")
        assert reply_on(connect(b"\x16\x03\x01 not HTTP"))[0] == 400
        assert to_the_end(connect(b"GET /old HTTP/1.0\r\n\r\n")).endswith(b"GET /old None ")
        assert reply_on(connect(post("/closes")))[0] == 503
        assert reply_on(connect(b"GET / HTTP/1.1\r\nX-Note: " + b"endless" * 2**18))[0] == 400
        assert reply_on(connect(post("/dies")))[0] == 503


def test_triton_gets_no_more_than_it_can_reply_to_and_each_client_its_own_reply():
    with relaying() as (triton, _, connect):
        leavers = [connect(post("/held", b"gone")) for _ in range(50)]
        eventually(lambda: len(triton.held) == 50)
        for connection in leavers:
            connection.close()
        callers = [connect(post("/held", b"%d" % n)) for n in range(400)]
        eventually(lambda: len(triton.held) >= relay.MOST_POSTS)
        assert reply_on(connect(b"GET /live HTTP/1.1\r\n\r\n"))[0] == 200
        assert len(triton.held) == relay.MOST_POSTS
        triton.go.set()
        assert [*map(reply_on, callers)] == [(200, b"POST /held None %d" % n) for n in range(400)]


def test_a_request_that_gets_no_turn_is_refused_and_a_stop_drops_no_other():
    with relaying(WAIT_SECONDS=0) as (triton, process, connect):
        callers = [connect(post("/held")) for _ in range(relay.MOST_POSTS)]
        eventually(lambda: len(triton.held) == len(callers))
        assert reply_on(connect(post("/a"))) == (503, b'{"error": "Exceeds maximum queue size"}')
        process.terminate()
        triton.go.set()
        assert {reply_on(connection)[0] for connection in callers} == {200}
        assert process.wait(60) == 0


def test_idle_connections_give_way_at_the_limit_on_open_files():
    with relaying(files=400) as (triton, _, connect):
        busy = connect(post("/held"))
        eventually(lambda: triton.held)
        idle = []
        for _ in range(500):
            idle.append(connect(post("/a")))
            assert reply_on(idle[-1])[0] == 200
        assert to_the_end(idle[0]) == b""
        triton.go.set()
        assert reply_on(busy)[0] == 200


def test_a_request_is_refused_at_its_header_but_after_the_replies_that_are_owed():
    head = b"POST /a HTTP/1.1\r\nContent-Length: 1000000000\r\nExpect: 100-continue\r\n\r\n"
    with relaying() as (_, _, connect):
        assert to_the_end(connect(head)).startswith(b"HTTP/1.1 413 ")
        both = to_the_end(connect(post("/a", b"first") + head))
        assert both.index(b"first") < both.index(b"limit of 3 MB")


def test_a_compressed_body_counts_by_its_own_size_too():
    body = gzip.compress(b"{}").ljust(3_000_001)
    head = b"POST /a HTTP/1.1\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
    with relaying() as (_, _, connect):
        assert reply_on(connect(head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)))[0] == 413


def test_a_stalled_upload_is_closed_and_a_slow_one_is_not():
    with relaying(IDLE_SECONDS=2) as (_, _, connect):
        request = post("/slow", b"x" * 30)
        stalled, headless, slow = (
            connect(request[:-1]),
            connect(request[:9]),
            connect(request[:-30]),
        )
        for _ in range(30):
            time.sleep(0.1)
            slow.sendall(b"x")
        assert reply_on(slow)[0] == 200
        assert all(to_the_end(each).startswith(b"HTTP/1.1 408 ") for each in (stalled, headless))


def test_a_large_request_waits_for_room_which_those_in_triton_hold_too():
    with relaying(LEAST_ROOM=0) as (triton, _, connect), ThreadPoolExecutor(6) as pool:
        large = post("/held", bytes(2_500_000))
        replies = [pool.submit(lambda: reply_on(connect(large))[0]) for _ in range(6)]
        eventually(lambda: len(triton.held) >= 2)
        assert reply_on(connect(post("/small", bytes(1_000_000))))[0] == 200
        assert len(triton.held) == 2
        triton.go.set()
        assert [reply.result() for reply in replies] == [200] * 6


def test_the_longest_stalled_gives_way_to_a_request_that_needs_its_room():
    large = post("/a", bytes(2_500_000))
    with relaying(LEAST_ROOM=0, YIELD_SECONDS=0.3) as (_, _, connect):
        first = connect(large[:999])
        assert reply_on(connect(post("/a")))[0] == 200
        second = connect(large[:999])
        assert reply_on(connect(post("/a")))[0] == 200
        assert reply_on(connect(large))[0] == 200
        second.sendall(large[999:])
        assert (reply_on(first)[0], reply_on(second)[0]) == (408, 200)
