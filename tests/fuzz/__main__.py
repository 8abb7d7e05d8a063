"""`python -m tests.fuzz [SECONDS] [TARGET ...]` runs the targets side by side, 600 s by default.

Inputs, logs and findings stay in CLOUDCKPT_FUZZ, or else in .nox/fuzzing, for the next run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests import samples
from tests.fuzz.targets import TARGETS

WORK = Path(os.environ.get("CLOUDCKPT_FUZZ") or samples.ROOT / ".nox" / "fuzzing")


def start(name, seconds):
    inputs = WORK / name
    inputs.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(TARGETS[name].cases()):
        (inputs / f"seed-{number}").write_bytes(bytes([number]) + case.seed)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={inputs}-", "-print_final_stats=1"]
    # A folder's other files cover what a seed does, so libFuzzer would drop it as nothing new.
    flags += ["-keep_seed=1", "-rss_limit_mb=1024", "-max_len=32768"]
    command = [sys.executable, "-m", "tests.fuzz.worker", name, inputs, *flags]
    with open(f"{inputs}.log", "w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def finish(name, process):
    _, status, usage = os.wait4(process.pid, 0)
    log = (WORK / f"{name}.log").read_text(errors="replace")
    done = re.search(r"Done (\d+) runs in (\d+) second", log)
    if status or not done:
        print(f"{name}: FAILED, see {WORK / name}.log", flush=True)
        return False
    cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10
    print(f"{name}: {done[1]} inputs in {done[2]} s ({cpu:.0f} s of CPU, {peak} MiB)", flush=True)
    return True


def main(arguments):
    seconds = int(arguments.pop(0)) if arguments and arguments[0].isdecimal() else 600
    if unknown := set(arguments) - set(TARGETS):
        sys.exit(f"No target {', '.join(sorted(unknown))}. Choose from: {', '.join(TARGETS)}.")
    os.environ.setdefault("CLOUDCKPT_SAMPLES", str(WORK / "samples"))
    running = {name: start(name, seconds) for name in arguments or TARGETS}
    passed = [finish(name, process) for name, process in running.items()]
    sys.exit(not all(passed))


main(sys.argv[1:])
