"""Writes the same records as JSON lines, and as parquet in each way that users do.

Usage: write_parquet.py FOLDER. It prints the names of the parquet files.
"""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

CODECS = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]


def record(number: int) -> dict[str, Any]:
    arguments = {"town": "Köln"} if number % 2 else {"days": number, "share": 0.5}
    calls = [{"type": "function", "function": {"name": "look", "arguments": arguments}}]
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": f"Question {number} 世界"},
        {"role": "assistant", "content": f"Answer {number}"},
    ]
    if number % 3 == 0:
        messages[1]["tool_calls"] = calls
    return {"messages": messages}


def main() -> None:
    folder = Path(sys.argv[1])
    records = [record(number) for number in range(300)]
    (folder / "records.jsonl").write_text("".join(json.dumps(it) + "\n" for it in records))
    rows = [it | {"seen": datetime(2020, 1, 1), "image": b"\xff"} for it in records]
    table = pa.Table.from_pylist(rows)
    for codec in CODECS:
        pq.write_table(table, folder / f"arrow-{codec}.parquet", compression=codec)
    # `datasets` chooses the codec itself.
    datasets.Dataset(table).to_parquet(folder / "datasets.parquet")
    pq.write_table(table, folder / "groups.parquet", row_group_size=7, data_page_version="2.0")
    pq.write_table(table, folder / "old-lists.parquet", use_compliant_nested_type=False)
    as_json = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(records, as_json).to_parquet(folder / "json.parquet")
    json.dump(sorted(path.name for path in folder.glob("*.parquet")), sys.stdout)


if __name__ == "__main__":
    main()
