"""Saves and loads a model as Python users do: `checkpoint_torch.py MODEL.safetensors FOLDER`.

Each line of standard input names a format. It is saved into FOLDER, which is empty, with an fsync,
then loaded into memory several times.
The answer is a line with the seconds that the save and the fastest load took.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

LOADS = 12


def into_memory(path: Path) -> dict[str, torch.Tensor]:
    """`load_file` alone only maps the file."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def sync(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def seconds(load: Callable[[], object]) -> float:
    start = time.perf_counter()
    _kept_until_the_clock_is_read = load()
    return time.perf_counter() - start


def main(model: Path, folder: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    state, file = into_memory(model), folder / "model"
    formats: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "safetensors": (lambda: save_file(state, file), lambda: into_memory(file)),
        "torch.save": (lambda: torch.save(state, file), lambda: torch.load(file)),
        "torch DCP": (
            lambda: dcp.save(state, checkpoint_id=folder),
            lambda: dcp.load(state, checkpoint_id=folder),
        ),
    }
    for line in sys.stdin:
        save, load = formats[line.strip()]
        start = time.perf_counter()
        save()
        sync(folder)
        saved = time.perf_counter() - start
        print(saved, min(seconds(load) for _ in range(LOADS)), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
