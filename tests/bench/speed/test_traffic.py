import http.server
import threading

from bicrcl.runtime.client import Client, infer_body
from bicrcl_bench.speed.traffic import send_traffic


class Proxy(http.server.BaseHTTPRequestHandler):
    """Answers as the request's one file says."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.server.ports.add(self.client_address[1])
        answers = {
            b"good": b"200 OK\r\nContent-Length: 2\r\n\r\n{}",
            b"bits": b"200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n",
            b"full": b"503 No\r\nContent-Length: 0\r\n\r\n",
            b"junk": b'400 No\r\nContent-Length: 15\r\n\r\n{"error":"bad"}',
        }
        if body[-4:] in answers:
            self.wfile.write(b"HTTP/1.1 " + answers[body[-4:]])
        else:
            self.close_connection = True


def test_answers_refusals_and_lost_connections_are_counted(monkeypatch):
    monkeypatch.setenv("BICRCL_AUTHORIZATION", "Bearer key")
    batches = [[name] for name in (b"good", b"bits", b"full", b"junk", b"drop")]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.seen, server.ports = [], set()
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/lab"
        traffic = send_traffic(Client(f"{url}/v2/models/cells"), batches, 1, 60, 10)
        server.shutdown()
    route = "/lab/v2/models/cells/infer"
    assert server.seen == [(route, "Bearer key", infer_body(batch)[0]) for batch in batches] * 2
    assert (len(traffic.latencies), len(server.ports)) == (4, 2)
    assert traffic.errors == {
        "refused: the queue is full": 2,
        f"{url}: the server answered 400: bad": 2,
        f"{url}: cannot be reached: it closed the connection": 2,
    }
