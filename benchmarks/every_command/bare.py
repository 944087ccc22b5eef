"""The part of a floor that needs no meter: load libraries, read every table, and decode every video.

python bare.py MODULE,MODULE [FOLDER [decode]]
"""

import importlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq


def decode(video: Path | bytes) -> int:
    """On one thread. No frame is converted to RGB."""
    import av

    with av.open(io.BytesIO(video) if isinstance(video, bytes) else video) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return sum(1 for _ in container.decode(video=0))


def main(modules: str, folder: str = "", decodes: str = "") -> None:
    for name in filter(None, modules.split(",")):
        importlib.import_module(name)
    tables = [pq.ParquetFile(path).read() for path in Path(folder).glob("**/*.parquet")] if folder else []
    if decodes:
        stored = [
            row["bytes"] for table in tables if "video" in table.schema.names for row in table["video"].to_pylist()
        ]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            print(sum(threads.map(decode, [*stored, *Path(folder).glob("videos/**/*.mp4")])), "frames")


if __name__ == "__main__":
    main(*sys.argv[1:])
