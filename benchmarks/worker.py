"""Run one job in a fresh process: `python -m benchmarks.worker MODULE FUNCTION JSON RESULT`."""

import importlib
import json
import os
import sys
from pathlib import Path


def main() -> None:
    module, function, arguments, result = sys.argv[1:]
    job = getattr(importlib.import_module(module), function)
    Path(result).write_text(json.dumps(job(**json.loads(arguments))))
    sys.stdout.flush()
    os._exit(0)  # A job may leave behind an upload that it has no reason to wait for.


if __name__ == "__main__":
    main()
