"""`python -m tests.samples FOLDER GROUP` writes a group's samples, and GROUP.json beside them."""

import json
import sys
from pathlib import Path

from tests import samples


def main(folder, chosen):
    folder.mkdir(parents=True, exist_ok=True)
    answers = {}
    for name, (group, _, make) in samples.makers().items():
        if group == chosen:
            (folder / name).parent.mkdir(exist_ok=True)
            answers[name] = {key: described(array) for key, array in make(folder / name).items()}
    (folder / f"{chosen}.json").write_text(json.dumps(answers))


def described(array):
    return list(array.shape), str(array.dtype).removeprefix("torch."), samples.weighted_sum(array)


main(Path(sys.argv[1]).resolve(), sys.argv[2])
