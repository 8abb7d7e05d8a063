"""Serve until interrupted."""

import argparse
import contextlib
import signal
import tempfile
from pathlib import Path

from tests.servers.gcs.server import HttpServer


def main() -> None:
    parser = argparse.ArgumentParser(description="A small, strict GCS server on 127.0.0.1.")
    parser.add_argument("--port", type=int, required=True, help="0 picks a free port")
    parser.add_argument("--dir", help="an existing folder to hold object data while it runs")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(dir=arguments.dir, ignore_cleanup_errors=True) as folder,
        HttpServer(arguments.port, Path(folder)) as server,
    ):
        print(f"http://127.0.0.1:{server.server_address[1]}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
