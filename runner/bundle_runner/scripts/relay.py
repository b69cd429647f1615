"""On a job's node: joins the laptop's connections, all on one pipe, to a port or socket there.

As with the agent, the laptop sends this file's text, and it runs on Python 3.6. A frame is a
connection's number, a length and that many bytes. A new number connects, and no bytes hang up.
"""

import os
import select
import socket
import struct
import sys
from typing import Dict

GREETING = b"bundle-relay-1\n"
HEADER = struct.Struct("!II")


def connect(endpoint: str) -> socket.socket:
    if endpoint.isdigit():
        return socket.create_connection(("127.0.0.1", int(endpoint)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(endpoint)
    return connection


def send(number: int, data: bytes) -> None:
    sys.stdout.buffer.write(HEADER.pack(number, len(data)) + data)
    sys.stdout.buffer.flush()


def read(count: int) -> bytes:
    data = b""
    while len(data) < count:
        more = os.read(0, count - len(data))
        if not more:
            sys.exit()
        data += more
    return data


def serve(endpoint: str) -> None:
    sys.stdout.buffer.write(b"\n" + GREETING)
    sys.stdout.buffer.flush()
    connections: Dict[int, socket.socket] = {}
    newest = 0
    while True:
        ready = select.select([0, *(c.fileno() for c in connections.values())], [], [])[0]
        for number in [n for n, connection in connections.items() if connection.fileno() in ready]:
            try:
                data = connections[number].recv(1 << 16)
            except OSError:
                data = b""
            send(number, data)
            if not data:
                connections.pop(number).close()
        if 0 in ready:
            number, size = HEADER.unpack(read(HEADER.size))
            data = read(size)
            try:
                if number > newest:
                    newest, connections[number] = number, connect(endpoint)
                elif not data and number in connections:
                    connections.pop(number).close()
                if number in connections:
                    connections[number].sendall(data)
            except OSError:
                send(number, b"")


if __name__ == "__main__":
    serve(sys.argv[1])
