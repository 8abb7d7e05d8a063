"""Fuzzing the parsers with atheris: `nox -s fuzz -- [SECONDS] [TARGET ...]`."""
