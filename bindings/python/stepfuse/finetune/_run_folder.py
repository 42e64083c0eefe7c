"""A run's folder, and the record by which the same command finds it again."""

import fcntl
import glob
import hashlib
import itertools
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from stepfuse._command_line import InputError, replacing

# All that decides a run's weights, by the names that messages use.
Recipe = dict[str, str]

_EXPORTS = ("model", "adapter")
_RESULTS = (*_EXPORTS, "exports")
_PARTS = (
    *_RESULTS,
    "checkpoints",
    "data.tokens",
    "validation.tokens",
    "metrics.jsonl",
    "loss.png",
    "tensorboard",
)


def checksum(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(f"{path.stat().st_size}\n".encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens, self.validation_tokens = path / "data.tokens", path / "validation.tokens"
        self.metrics, self.plot = path / "metrics.jsonl", path / "loss.png"
        self.tensorboard = path / "tensorboard"
        self._record = path / "finetune.json"
        self._lock: IO[bytes] | None = None

    @classmethod
    def with_recipe(cls, usual: Path, recipe: Recipe) -> "RunFolder | None":
        """The one of `usual`, `usual`-2, ... that has this run."""
        others = sorted(usual.parent.glob(f"{glob.escape(usual.name)}-[0-9]*"))
        runs = map(cls, [usual, *others])
        return next((run for run in runs if run.record.get("recipe") == recipe), None)

    @classmethod
    def first_free(cls, usual: Path) -> "RunFolder":
        numbered = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2))
        runs = map(cls, itertools.chain([usual], numbered))
        return next(r for r in runs if not r._is_foreign and not r.has_results and r._try_lock())

    @property
    def record(self) -> dict[str, Any]:
        if not self._record.is_file():
            return {}
        try:
            record = json.loads(self._record.read_bytes())
            return {**record, "recipe": {**record["recipe"]}}
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{self._record} is damaged; choose another --output") from error

    @property
    def has_checkpoint(self) -> bool:
        return any(self.path.glob("checkpoints/step-*[0-9]/*"))

    @property
    def best_step(self) -> int | None:
        """The step of the checkpoint that --keep-best has kept, if any."""
        for path in sorted(self.path.glob("checkpoints/step-*[0-9]/manifest.json"), reverse=True):
            # The trainer explains a damaged checkpoint, and passes over it.
            with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
                best = json.loads(path.read_bytes()).get("best")
                return int(best["step"]) if best else None
        return None

    @property
    def has_export(self) -> bool:
        return any((self.path / name).exists() for name in _EXPORTS)

    @property
    def has_results(self) -> bool:
        return self.has_checkpoint or any((self.path / name).exists() for name in _RESULTS)

    @property
    def lock_descriptor(self) -> int:
        """A process that inherits it keeps the folder locked."""
        assert self._lock is not None
        return self._lock.fileno()

    def differences(self, recipe: Recipe) -> str:
        recorded = self.record["recipe"]
        keys = [key for key in recipe | recorded if recipe.get(key) != recorded.get(key)]
        # The other values are checksums.
        flags = [key for key in keys if key.startswith("--") and key != "--validation-data"]
        return ", ".join(
            f"{key} (was {recorded.get(key, 'not given')})" if key in flags else key for key in keys
        )

    def claim(self, recipe: Recipe, overwrite: bool) -> None:
        """Locks the folder, and leaves it with this recipe's results or with none."""
        if self._is_foreign:
            raise InputError(
                f"{self.path} has files that stepfuse-finetune did not write; "
                "choose another --output"
            )
        if not self._try_lock():
            print(f"waiting for the run that is using {self.path}", flush=True)
            fcntl.flock(self.lock_descriptor, fcntl.LOCK_EX)
        if self.has_results and overwrite:
            print(f"moved the earlier run to {self._set_aside()}")
        if not self.has_results:
            # The trainer replaces them only once it has taken a step.
            self.metrics.unlink(missing_ok=True)
            self._write({"recipe": recipe})
        elif differences := self.differences(recipe):
            raise InputError(
                f"{self.path} holds a run that differs in {differences}. Give the same again to go "
                "on with it, choose another --output, or pass --overwrite to start again"
            )

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def update(self, **changes: Any) -> None:
        self._write(self.record | changes)

    @property
    def _is_foreign(self) -> bool:
        if self._record.is_file():
            return False
        return self.path.is_file() or any(os.path.lexists(self.path / name) for name in _PARTS)

    def _try_lock(self) -> bool:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # Not every file system has locks.
        return True

    def _set_aside(self) -> Path:
        places = (self.path / f"earlier-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not os.path.lexists(place))
        aside.mkdir()
        RunFolder(aside)._write(self.record)
        for name in _PARTS:
            if os.path.lexists(self.path / name):
                (self.path / name).rename(aside / name)
        return aside

    def _write(self, record: dict[str, Any]) -> None:
        with replacing(self._record, [], "a run's record", lambda _: True) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")
