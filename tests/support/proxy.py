"""An HTTP CONNECT proxy on loopback, which knows made-up host names."""

import base64
import os

from tests.support.relay import Relay


class Proxy(Relay):
    """Tunnels to `routes[HOST:PORT]`, for clients that give `user:password` if there is one."""

    def __init__(self, routes, password=None, **faults):
        self.routes = routes
        self.password = password
        self.asked_for = []
        super().__init__(None, **faults)

    def export(self, monkeypatch, login="", variable="HTTPS_PROXY"):
        """Make this the only proxy that the environment names."""
        for name in list(os.environ):
            if name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv(variable, f"http://{login}{self.address}")

    def destination(self, client):
        request = b""
        while not request.endswith(b"\r\n\r\n"):
            if not (byte := client.recv(1)):
                return None
            request += byte
        target = request.split()[1].decode()
        self.asked_for.append(target)
        token = base64.b64encode(f"user:{self.password}".encode())
        if self.password and b" Basic " + token + b"\r\n" not in request:
            client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return None
        status = b"200 OK" if target in self.routes else b"502 Bad Gateway"
        client.sendall(b"HTTP/1.1 " + status + b"\r\n\r\n")
        return self.routes.get(target)
