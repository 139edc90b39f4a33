"""The files that a Workbench's page may list, read and write. A page can send any path."""

import itertools
import os
import secrets
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ortlab.base import files
from ortlab.base.errors import FileError, listing
from ortlab.base.tables import bytes_text, shown

MOST_UPLOAD_BYTES = 2 * 2**30  # Of one file, and of all that a zip holds.
MOST_ZIPPED_FILES = 100_000
_MOST_LISTED = 500


class FileAccess:
    """With a `root`, the page is a stranger's: it reaches nothing outside, and replaces nothing."""

    def __init__(self, root: files.PathLike | None) -> None:
        self.root = None if root is None else files.as_path(root).resolve()
        if self.root is not None and not self.root.is_dir():
            raise FileError(f"root must be a folder, and '{root}' is none.")

    @property
    def home(self) -> Path:
        return self.root or Path.cwd()

    def locate(self, typed: files.PathLike, folder: Path | None = None) -> Path:
        """The absolute path. File managers copy one in quotes."""
        given = files.as_path(typed.strip().strip("\"'") if isinstance(typed, str) else typed)
        path = (folder or self.home) / given
        if self.root is None:
            return path
        if not self._allows(path):
            raise FileError(f"'{shown(str(typed), 80)}' is outside the folder that this Workbench may use.")
        return Path(os.path.realpath(path))

    def check_folder(self, folder: Path) -> None:
        """For a folder that is read as a whole: no link in it may lead outside."""
        visited = set()
        for parent, folders, names in os.walk(folder, followlinks=True) if self.root else ():
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
                continue
            visited.add(real)
            for path in (Path(parent, name) for name in (*folders, *names)):
                if path.is_symlink():
                    self.locate(path)

    def check_model(self, path: Path) -> None:
        """A model brings the settings and the weights that lie beside it, or beside its folder `onnx`."""
        if self.root is None or path.is_dir():
            self.check_folder(path)
            return
        for folder in (path.parent, *([path.parent.parent] if path.parent.name == "onnx" else [])):
            for settings in (
                *self.locate(folder).glob("*.json"),
                *folder.glob("*.txt"),
                *folder.glob("*/config.json"),
            ):
                self.locate(settings)

    def name_of(self, path: Path) -> str:
        """For the page: under a root, it begins with that folder's name."""
        return str(path.relative_to(self.root.parent) if self.root else path)

    def listing(self, folder: Path, suffixes: tuple[str, ...]) -> dict[str, Any]:
        """Rows of a name, a path and a size, which is None for a folder."""
        try:
            with os.scandir(folder) as found:
                entries = [
                    each
                    for each in itertools.islice(found, 50_000)
                    if not each.name.startswith((".", "__"))
                    and each.path.isprintable()
                    and (not each.is_symlink() or self._allows(Path(each.path)))
                    and (each.is_dir() or (each.name.lower().endswith(suffixes) and each.is_file()))
                ]
            entries.sort(key=lambda each: (each.is_dir(), each.name.lower()))
            rows = [
                [shown(each.name, 60), each.name, None if each.is_dir() else bytes_text(each.stat().st_size)]
                for each in entries[:_MOST_LISTED]
            ]
        except OSError as error:
            raise FileError(f"Cannot read '{folder}': {error.strerror}.") from error
        return {
            "path": self.name_of(folder),
            "has_parent": folder not in (self.root, folder.parent),
            "rows": rows,
            "more": len(entries) - len(rows),
        }

    def _allows(self, path: Path) -> bool:
        """Hidden files are a server's own, such as its keys."""
        if self.root is None:
            return True
        real = Path(os.path.realpath(path))
        inside = real.is_relative_to(self.root)
        return inside and not any(part.startswith(".") for part in real.relative_to(self.root).parts)


class Upload:
    """A file that arrives in pieces. It gets its name, one that is free, only when it is whole."""

    def __init__(self, access: FileAccess, name: str, suffixes: tuple[str, ...]) -> None:
        self._name = Path(shown(name, 120).replace("\\", "/")).name.lstrip(".")
        # A server may run some kinds of file, such as a notebook.
        if not self._name.lower().endswith(suffixes):
            raise FileError(f"'{self._name}' is none of {listing(suffixes, 20)}.")
        files.make_folder(folder := access.locate("uploads"))
        self._partial, self._size = folder / f".{secrets.token_hex(6)}.partial", 0

    def add(self, piece: bytes | memoryview) -> None:
        self._size += len(piece)
        try:
            if self._size > MOST_UPLOAD_BYTES:
                raise OSError(0, f"it is over {bytes_text(MOST_UPLOAD_BYTES)}")
            with self._partial.open("ab") as file:
                file.write(piece)
        except OSError as error:
            self.drop()
            raise FileError(f"Cannot store the upload: {error.strerror}.") from error

    def finish(self) -> Path:
        return self._partial.rename(_free_name(self._partial.with_name(self._name)))

    def drop(self) -> None:
        self._partial.unlink(missing_ok=True)


def unzip(archive: Path, suffixes: tuple[str, ...]) -> Path:
    """Unpacks the files with these endings to a new folder beside the archive, and returns it."""
    partial = archive.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with zipfile.ZipFile(archive) as opened:
            members = dict(_members(opened, archive.name, suffixes))
            if not members:
                raise FileError(f"'{archive.name}' holds no pictures. Zip a folder for each class.")
            # zipfile reads no more of a member than its stated size.
            if (
                len(members) > MOST_ZIPPED_FILES
                or sum(m.file_size for m in members.values()) > MOST_UPLOAD_BYTES
            ):
                raise FileError(
                    f"'{archive.name}' holds over {bytes_text(MOST_UPLOAD_BYTES)} or {MOST_ZIPPED_FILES:,} "
                    "files. Unpack it yourself, and choose the folder."
                )
            for name, member in members.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with opened.open(member) as source, (partial / name).open("xb") as target:
                    shutil.copyfileobj(source, target)
        top = partial  # Zipping a folder puts that folder around the classes.
        while len(inside := list(top.iterdir())) == 1 and any(each.is_dir() for each in inside[0].glob("*")):
            top = inside[0]
        return top.rename(_free_name(archive.with_suffix("")))
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise FileError(f"Cannot unpack '{archive.name}': {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _members(
    archive: zipfile.ZipFile, title: str, suffixes: tuple[str, ...]
) -> Iterator[tuple[PurePosixPath, zipfile.ZipInfo]]:
    for member in archive.infolist():
        name = PurePosixPath(_decoded_name(member).replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or any(part[1:2] == ":" for part in name.parts):
            raise FileError(f"'{title}' has a path that leads out of its folder: {shown(str(name), 80)}.")
        hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
        is_file = not member.is_dir() and not stat.S_ISLNK(member.external_attr >> 16)
        if is_file and not hidden and name.name.lower().endswith(suffixes):
            yield name, member


def _decoded_name(member: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and zipfile then reads them as code page 437."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _free_name(path: Path) -> Path:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))
