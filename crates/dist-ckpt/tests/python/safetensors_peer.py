"""`write FOLDER` makes files for distkit to read; `check FOLDER` reads those that distkit made."""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
COUNTED = torch.arange(300).reshape(25, 12)
TYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
)


def samples() -> Tensors:
    tensors = {f"torch.{name}": COUNTED.to(getattr(torch, name)) for name in TYPES.split()}
    tensors["torch.float4"] = COUNTED.to(torch.uint8).view(torch.float4_e2m1fn_x2)
    return tensors | {"scalar": torch.tensor(1.5), "empty": torch.zeros(2, 0, 3)}


def write(folder: Path) -> None:
    tensors = samples()
    save_file(tensors, folder / "theirs.safetensors", metadata={"format": "pt"})
    save_file({}, folder / "theirs-nothing.safetensors")
    weight_map = {name: f"theirs-{at % 3}.safetensors" for at, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "theirs.safetensors.index.json").write_text(json.dumps(index, indent=2))
    torch.save(COUNTED, folder / "zip.pt")
    torch.save(COUNTED, folder / "legacy.pt", _use_new_zipfile_serialization=False)


def assert_same(actual: Tensors, expected: Tensors) -> None:
    def bits(tensor: torch.Tensor) -> object:
        return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()

    assert actual.keys() == expected.keys(), actual.keys()
    for name, tensor in expected.items():
        assert bits(actual[name]) == bits(tensor), name


def check(folder: Path) -> None:
    assert_same(load_file(folder / "ours.safetensors"), samples())
    with safe_open(folder / "ours.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    weight_map = json.loads((folder / "ours.safetensors.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 3
    assert_same({name: load_file(folder / at)[name] for name, at in weight_map.items()}, samples())
    counted = COUNTED.to(torch.int16)
    views = {
        "scalar": torch.tensor(5, dtype=torch.int16),
        "empty": torch.zeros(2, 0, 3, dtype=torch.int16),
        "tied": counted,
        "tied_too": counted,
        "transposed": counted.T,
        "reversed": counted.flip(0, 1)[:, ::2].contiguous(),
    }
    assert_same(load_file(folder / "views.safetensors"), views)
    assert load_file(folder / "nothing.safetensors") == {}


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
