"""Paths on a disk or in a bucket, written so that no reader, and no crash, finds half of a file."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabloop_jax.errors import TabLoopError

_SOFTWARE = "tabloop_jax"


def local_path(name: str | os.PathLike) -> Path:
    """A shell leaves the tilde in --flag=~/file alone, so it is expanded here."""
    if "://" in str(name):
        raise TabLoopError(f"{name} is not a local path")
    return Path(os.path.expanduser(name))


def locate(name: str | os.PathLike) -> Path:
    """A local path, or a gs:// one that has the same interface."""
    if "://" not in str(name):
        return local_path(name)
    if not str(name).startswith("gs://") or not str(name).removeprefix("gs://").strip("/"):
        raise TabLoopError(f"{name} is neither a local path nor gs://BUCKET/...")
    from upath import UPath

    path: Any = UPath(str(name), use_listings_cache=False)
    return path


def in_bucket(path: Path) -> bool:
    return not isinstance(path, Path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary local path, which takes the place of `path` if the block succeeds."""
    if in_bucket(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder, path.name))
            path.write_bytes(temporary.read_bytes())  # An object appears whole, or not at all.
        return
    path = path.resolve()  # A link keeps pointing to the file.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def save_figure(figure: Any, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=120, metadata={"Software": _SOFTWARE})


def is_our_figure(path: Path) -> bool:
    with path.open("rb") as file:
        return f"Software\0{_SOFTWARE}".encode() in file.read(256)


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yields a local file or folder as it is, and a temporary copy of one in a bucket."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        _store(path).get(str(path), str(copy := Path(folder, path.name)), recursive=True)
        yield copy


def upload(folder: Path, path: Path) -> None:
    """Copies the files of a local folder into a bucket's."""
    for file in filter(Path.is_file, folder.rglob("*")):
        (path / file.relative_to(folder).as_posix()).write_bytes(file.read_bytes())


def move_folder(folder: Path, path: Path) -> None:
    if in_bucket(folder):
        _store(folder).mv(str(folder), str(path), recursive=True)
    else:
        path.parent.mkdir(exist_ok=True)
        folder.rename(path)


def remove_folder(folder: Path) -> None:
    if in_bucket(folder):
        _store(folder).rm(str(folder), recursive=True)
    else:
        shutil.rmtree(folder)


def _store(path: Any) -> Any:
    return path.fs
