"""The laptop's end of the script `callback`: a port that lets in only the job that it invited.

The invitation holds a certificate and a key, both made for this process alone. The job trusts that
certificate and no other, and then shows the key. Until it has, nothing is sent, and nothing that
it sends is looked at.
"""

from __future__ import annotations

import datetime
import hmac
import json
import os
import secrets
import select
import socket
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bundle_runner.scripts import callback

_HANDSHAKE_SECONDS = 5


class Listener:
    """Accepts connections from a job that calls back to this machine."""

    def __init__(self, interface: str, port: int, known_as: str) -> None:
        self._socket = socket.create_server((interface, port))
        self._context, certificate = _identity()
        self._key = secrets.token_hex(32)
        self._pipes: list[TlsPipe] = []
        port = self._socket.getsockname()[1]
        self.address = f"{known_as}:{port}"
        self.invitation = json.dumps([known_as, port, certificate, self._key])

    def accept(self, command: str, seconds: float) -> TlsPipe | None:
        """Has the job run `command`. Returns None if it has not come within that time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self._socket], [], [], left)[0]:
                with suppress(OSError):  # Anybody may knock.
                    self._pipes.append(self._admit(self._socket.accept()[0], command))
                    return self._pipes[-1]
        return None

    def close(self) -> None:
        self._socket.close()
        while self._pipes:
            self._pipes.pop().close()

    def _admit(self, plain: socket.socket, command: str) -> TlsPipe:
        plain.settimeout(_HANDSHAKE_SECONDS)
        callback.keep_alive(plain)
        connection = self._context.wrap_socket(plain, server_side=True)
        try:
            # It is sent as one record, so one read has it whole.
            if not hmac.compare_digest(connection.recv(len(self._key)), self._key.encode()):
                raise PermissionError
            connection.sendall(command.encode())
        except OSError:
            connection.close()
            raise
        connection.settimeout(None)
        return TlsPipe(connection)


class TlsPipe:
    def __init__(self, connection: ssl.SSLSocket) -> None:
        self._connection = connection

    def write(self, data: bytes) -> None:
        with _as_a_cut():
            self._connection.sendall(data)

    def read(self, most: int) -> bytes:
        with _as_a_cut():
            return self._connection.recv(min(most, callback.CHUNK))

    def complaints(self) -> str:
        return ""

    def close(self) -> None:
        self._connection.close()


@contextmanager
def _as_a_cut() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # TLS has errors of its own, and so has a route that has gone.
        raise ConnectionError(str(error)) from None


def _identity() -> tuple[ssl.SSLContext, str]:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "bundle")])
    # It dies with this process, so its dates need only survive a node's wrong clock.
    now, year = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=365)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, now - year, now + year)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    # The ssl module loads a key only from a file, so it is there briefly, and encrypted.
    password = secrets.token_hex(32).encode()
    encryption = serialization.BestAvailableEncryption(password)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "identity.pem"), "wb") as file:
            file.write(certificate + private)
        context.load_cert_chain(path, password=password)
    return context, certificate.decode()
