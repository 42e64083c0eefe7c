"""Runs stepfuse-prepare, and reads its file by docs/token-files.md alone."""

import csv
import io
import json
import os
import re
import struct
import sys
import zlib
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepfuse.prepare import main

REPOSITORY = Path(__file__).resolve().parents[2]
PAIR = {"prompt": "Q", "completion": "A"}
QUESTION = {"role": "user", "content": "Q"}


@dataclass
class Document:
    ids: list[int]
    trained: list[bool]


def read_token_file(path):
    """The training documents and the validation documents."""
    data = path.read_bytes()
    magic, version, largest, training, validation, count = struct.unpack_from("<8sIIQQQ", data)
    assert (magic, version, data[52:64]) == (b"SFTOKENS", 1, bytes(12))
    assert data[48:52] == struct.pack("<I", zlib.crc32(data[64:]))
    tokens = np.frombuffer(data, "<u4", count, 64)
    starts = np.frombuffer(data, "<u8", offset=64 + 4 * count).tolist()
    assert (len(starts), starts[0], starts[-1]) == (training + validation + 1, 0, count)
    assert min(np.diff(starts)) >= 2
    ids, trained = (tokens % 2**31).tolist(), (tokens >= 2**31).tolist()
    assert largest == max(ids)
    documents = [Document(ids[a:b], trained[a:b]) for a, b in pairwise(starts)]
    return documents[:training], documents[training:]


def chat(*contents, **keys):
    """A record whose messages are the user's and the assistant's in turn."""
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"messages": messages, **keys}


def message(role, content, **keys):
    return {"role": role, "content": content, **keys}


def answered(content, *more, **keys):
    return {"messages": [QUESTION, message("assistant", content, **keys), *more]}


def tool_call(arguments, **keys):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}, **keys}


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _names(records):
    return list(dict.fromkeys(name for record in records for name in record))


def csv_text(records, **dialect):
    """Lists are written as JSON, and absent keys as empty cells."""
    writer = csv.DictWriter(text := io.StringIO(), _names(records), **dialect)
    writer.writeheader()
    for record in records:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()})
    return text.getvalue()


def parquet_bytes(records, **options):
    """Takes a table, or records, whose absent keys become nulls at every level."""
    if isinstance(records, list):
        records = pa.table({name: [each.get(name) for each in records] for name in _names(records)})
    pq.write_table(records, data := io.BytesIO(), **options)
    return data.getvalue()


class Preparer:
    """A folder with a model in it. Data is a list of records, or a file's text or bytes."""

    def __init__(self, folder, tokenizer, capsys):
        self.folder, self.tokenizer, self.capsys = folder, tokenizer, capsys
        self.model, self.output = folder / "model", folder / "out.tokens"
        tokenizer.save_pretrained(self.model)

    def write(self, data, name="data.jsonl"):
        data = json_lines(data) if isinstance(data, list) else data
        (self.folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return self.folder / name

    def edit(self, name, change):
        """Calls `change` on the value of one of the model's JSON files, and saves it."""
        value = json.loads((self.model / name).read_text())
        change(value)
        (self.model / name).write_text(json.dumps(value))

    def __call__(self, data, *flags, name="data.jsonl"):
        path = self.write(data, name)
        main([f"--model={self.model}", f"--output={self.output}", str(path), *map(str, flags)])
        self.log = self.capsys.readouterr().out
        self.training, self.validation = read_token_file(self.output)
        return self.training

    def marked(self, data, *flags, **options):
        """Each training document's text, with its trained tokens in « »."""
        return [self.mark(document) for document in self(data, *flags, **options)]

    def mark(self, document):
        runs = groupby(zip(document.ids, document.trained, strict=True), key=lambda pair: pair[1])
        return "".join(
            ("«{}»" if trained else "{}").format(self.tokenizer.decode([id for id, _ in run]))
            for trained, run in runs
        )

    def refusal(self, data, *flags, name="data.jsonl"):
        """The message of a run that must fail and change nothing."""
        self.write(data, name)
        self.output.write_text("SFTOKENS, an earlier result")
        before = self.files()
        with pytest.raises(SystemExit) as ended:
            self(data, *flags, name=name)
        assert self.files() == before
        assert ended.value.code.startswith("stepfuse-prepare: ")
        return ended.value.code.replace(f"{self.folder}/", "")

    def refusal_of_last(self, *records):
        """The refusal must name the last record's line."""
        refusal = self.refusal(list(records))
        assert f"data.jsonl:{len(records)}: " in refusal
        return refusal

    def files(self):
        return {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}


def install_commands(folder):
    """An environment whose PATH has this tree's commands, and `hf`, as pip would write them."""
    project = (REPOSITORY / "pyproject.toml").read_text()
    commands = dict(re.findall(r'^(stepfuse-(?!train)\w+) = "(.*)"$', project, re.M))
    commands["hf"] = metadata.entry_points(group="console_scripts")["hf"].value
    folder.mkdir()
    for name, target in commands.items():
        module, function = target.split(":")
        script = f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n"
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    return os.environ | {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY / "bindings/python"),
    }
