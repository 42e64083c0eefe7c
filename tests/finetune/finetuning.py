"""Data for stepfuse-finetune, and readers of what it writes."""

import json
import os
import struct
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event

REPOSITORY = Path(__file__).resolve().parents[2]
TRAINER = Path(os.environ.get("STEPFUSE_TRAIN", REPOSITORY / "build/bin/stepfuse-train")).absolute()
REPLY = "Paris, yes"
RUN = Path("runs/chats-base")


def write_chats(name, count, *more):
    records = [{"question": f"Who is {number}?", "answer": REPLY} for number in range(count)]
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in [*records, *more]))


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_scalars(folder, tag):
    """Steps and values. A record is its length, a checksum, an event and another checksum."""
    [path] = folder.glob("events.out.tfevents.*")
    data, scalars = path.read_bytes(), []
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        scalars += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return scalars


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
