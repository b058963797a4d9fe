"""A real Redis of the tests' own."""

import socket
import subprocess

from tests.components import require_program


class RedisServer:
    """Listens on a free loopback port once started. Nothing survives `kill`."""

    def __init__(self, folder, *options, tls=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}/0"
        self._command = [require_program("redis-server"), "--bind", "127.0.0.1"]
        self._command += ["--port", "0", "--tls-port"] if tls else ["--port"]
        self._command += [str(self.port), "--dir", str(folder), "--save", ""]
        self._command += ["--loglevel", "notice", *options]
        self.process = None

    def start(self):
        """Return when it accepts connections, always on the same port. Harmless if it runs."""
        if self.process is not None:
            return
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True)
        log = []
        for line in self.process.stdout:
            if "Ready to accept connections" in line:
                return
            log.append(line)
        self.kill()
        raise RuntimeError(f"redis-server did not start:\n{''.join(log)}")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
