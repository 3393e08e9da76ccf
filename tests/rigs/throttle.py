"""A TCP proxy on loopback that limits the speed of each connection, as S3 does."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


def _pump(source, target, bytes_per_second):
    free_at = 0.0
    with suppress(OSError):
        while data := source.recv(2**18):
            # A connection that has idled may catch up by a little, so that the sleeps' own delays don't add up.
            free_at = max(free_at, time.monotonic() - 0.02) + len(data) / bytes_per_second
            time.sleep(max(0, free_at - time.monotonic()))
            target.sendall(data)
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    source.close()


@contextmanager
def throttled(endpoint, bytes_per_second):
    """Yields the URL that leads to `endpoint`, which is on loopback too."""

    def serve():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", urlsplit(endpoint).port))
                for source, target in (ends, ends[::-1]):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_pump, args=(source, target, bytes_per_second), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
