"""Says where a PostgreSQL server is, and opens sockets to it."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import psycopg

PORT = 5432
SSL_REQUEST = (8).to_bytes(4) + (80877103).to_bytes(4)


@dataclass(frozen=True)
class Login:
    host: str  # A host name, or the folder of a Unix socket.
    port: int
    user: str
    database: str
    password: str = field(default="", repr=False)
    sslmode: str = "disable"
    root_certificate: str = ""
    address: str = ""  # The IP address that libpq reached. Resolving the host name again might give another.

    def without_password(self, text: str) -> str:
        if password := self.password:
            for spelling in (quote(password, safe=""), repr(password)[1:-1], password, " ".join(password.split())):
                text = text.replace(spelling or password, "***")
        return text

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """The new error has no cause attached, because psycopg's message may hold the password."""
        try:
            yield
        except psycopg.Error as error:
            raise ConnectionError(self.without_password(f"PostgreSQL: {error}")) from None


def connect(login: Login) -> socket.socket:
    """Returns a socket that is connected to the server, with TLS if the login asks for it, but not yet logged in."""
    if not login.address and login.host.startswith("/"):
        server = socket.socket(socket.AF_UNIX)
        try:
            server.connect(f"{login.host}/.s.PGSQL.{login.port}")
        except OSError:
            server.close()
            raise
        return server
    server = socket.create_connection((login.address or login.host, login.port), timeout=30)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if login.sslmode == "disable":
        return server
    server.sendall(SSL_REQUEST)
    if server.recv(1) != b"S":
        server.close()
        raise ConnectionError("the server refused TLS")
    context = ssl.create_default_context(cafile=login.root_certificate or None)
    # Since Python 3.13, the default certificate checks are stricter than those of libpq, which has already accepted
    # this server's certificate.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = login.sslmode == "verify-full"
    if not login.sslmode.startswith("verify"):
        context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(server, server_hostname=login.host)
