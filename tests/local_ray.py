"""A Ray of the tests' own, which stays on loopback."""

import contextlib
import os
import site
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.components import require_module


@contextlib.contextmanager
def local_serve():
    """Start Ray and Serve, and give Serve's URL. Ray must not have been imported before."""
    # A short path, as Ray makes Unix sockets under it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks cloud metadata services where it runs, even with usage
        # statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Read at import, on Linux too. Without it Ray swaps 127.0.0.1 for the address that
            # leads to a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        assert "ray" not in sys.modules, "Ray was imported before it was confined to loopback"
        with mock.patch.dict(os.environ, settings):
            ray, serve = require_module("ray"), require_module("ray.serve")
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            try:
                ray.init(
                    address="local",
                    _node_ip_address="127.0.0.1",
                    _temp_dir=home,
                    include_dashboard=False,
                    num_cpus=2,
                    num_gpus=0,
                    resources={"TPU": 0},  # a TPU's name comes from cloud metadata too
                    object_store_memory=100 << 20,
                    log_to_driver=False,
                )
                serve.start(http_options={"host": "127.0.0.1", "port": port})
                yield f"http://127.0.0.1:{port}/"
                serve.shutdown()
            finally:
                ray.shutdown()
