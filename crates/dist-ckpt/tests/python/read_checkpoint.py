"""Reads a .dkpt file as docs/checkpoint-format.md says, and compares it with a safetensors file."""

import ctypes
import json
import math
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

WINDOW_BITS = {"gzip": 31, "zlib": 15, "deflate": -15}
BYTES = {"bool": 1, "bf16": 2} | {f"{k}{8 * n}": n for k in "uif" for n in (1, 2, 4, 8)}


def header(file: bytes) -> tuple[int, bytes]:
    """The save id and the index."""
    magic, version, _, save_id, at, size, index_crc, crc = struct.unpack_from("<8sIIQQQII", file)
    assert (magic, crc) == (b"\x89DKPT\r\n\x1a", zlib.crc32(file[:44])) and version in (1, 2)
    assert len(file) == at + size and zlib.crc32(file[at:]) == index_crc
    return save_id, file[at:]


def expand(stored: bytes, codec: str, size: int, word: int) -> bytes:
    if len(stored) == size:
        return stored
    if codec != "zstd":
        return zlib.decompress(stored, WINDOW_BITS[codec])
    planes, count = ctypes.create_string_buffer(size), ctypes.c_size_t
    zstd = ctypes.CDLL("libzstd.so.1")
    assert zstd.ZSTD_decompress(planes, count(size), stored, count(len(stored))) == size
    return bytes(np.frombuffer(planes.raw, np.uint8).reshape(word, -1).T.tobytes())


def elements(part: dict[str, Any], file: bytes, count: int, word: int) -> Any:  # noqa: ANN401
    """A part's elements, as unsigned integers of their size."""
    raw = b""
    for at, size, crc in part["chunks"]:
        assert zlib.crc32(stored := file[at : at + size]) == crc
        raw += expand(
            stored, part["codec"], min(part["chunk_bytes"], count * word - len(raw)), word
        )
    return np.frombuffer(raw, f"{'>' if part['order'] == 'big' else '<'}u{word}")


def read(path: Path) -> dict[str, tuple[str, list[int], bytes]]:
    own = path.read_bytes()
    save_id, index = header(own)
    shards: list[bytes] = []
    tensors: dict[str, Any] = {}
    for record in map(json.loads, index.splitlines()):
        if shard := record.get("shard"):
            shards.append((path.parent / shard["file"]).read_bytes())
            written_by = shard.get("save_id", save_id)
            assert (header(shards[-1])[0], len(shards[-1])) == (written_by, shard["bytes"])
        elif part := record.get("part"):
            label = part["tensor"]
            name = label["name"] + (f".rank{label['rank']}" if "rank" in label else "")
            shape, word = label["shape"], BYTES[label["dtype"]]
            size = math.prod(shape)
            whole = {"offset": [0] * len(shape), "shape": shape, "start": 0, "end": size}
            piece = label.get("piece", whole)
            box = tuple(
                slice(o, o + n) for o, n in zip(piece["offset"], piece["shape"], strict=True)
            )
            places = np.arange(size).reshape(shape)[box].ravel()[piece["start"] : piece["end"]]
            file = shards[part["shard"]] if "shard" in part else own
            flat = tensors.setdefault(name, (label["dtype"], shape, np.zeros(size, f"<u{word}")))[2]
            flat[places] = elements(part, file, len(places), word)
    return {name: (dtype, shape, flat.tobytes()) for name, (dtype, shape, flat) in tensors.items()}


if __name__ == "__main__":
    listed = safetensors.deserialize(Path(sys.argv[2]).read_bytes())
    expected = {name: (it["dtype"].lower(), it["shape"], bytes(it["data"])) for name, it in listed}
    assert expected and read(Path(sys.argv[1])) == expected
