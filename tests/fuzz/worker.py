"""`python -m tests.fuzz.worker TARGET [libFuzzer's arguments]` fuzzes a target, or replays a file.

An input's first byte chooses the case, and the rest replaces that case's part.
"""

import signal
import sys
import warnings

import atheris

CPU_SECONDS_FOR_AN_INPUT = 10


class TooSlow(BaseException):
    """By CPU time, since libFuzzer's own clock also counts the wait for a busy machine."""


def too_slow(*_):
    raise TooSlow


def main():
    with atheris.instrument_imports(include=["cloudckpt"]):
        import cloudckpt  # noqa: F401
    from tests.fuzz import targets

    cases = targets.TARGETS[sys.argv[1]].cases()

    def one_input(data):
        case = cases[data[0] % len(cases) if data else 0]
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_AN_INPUT)
        targets.parse(case.sample, case.files_with(data[1:]))
        signal.setitimer(signal.ITIMER_PROF, 0)

    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, too_slow)
    atheris.Setup([sys.argv[0], *sys.argv[2:]], one_input)
    atheris.Fuzz()


main()
