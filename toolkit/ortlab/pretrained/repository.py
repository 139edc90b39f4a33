"""A model's files, in a folder or on the Hugging Face Hub, behind one interface."""

import contextlib
import contextvars
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ortlab.base import files
from ortlab.base.errors import FileError, UsageError, suggestion
from ortlab.base.json_files import read_object
from ortlab.graph import reading, walking

SCHEME = "hf://"
_PATIENCE = 30  # Seconds.
_REPOSITORY = re.compile(r"[\w-]+/[\w.-]+(?<!\.onnx)")
# Called with what is being done, and how many of how many bytes are done. The total may be None.
Listener = Callable[[str, int, int | None], None]
_LISTENER = contextvars.ContextVar[Listener | None]("listener", default=None)


@contextlib.contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Downloads that this thread starts show no bar, and tell `listener` of their progress."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def announce(activity: str) -> None:
    """For slow work of unknown length."""
    if listener := _LISTENER.get():
        listener(activity, 0, None)


def inform(text: str) -> None:
    """For what a user should know, and need not act on."""
    (announce if _LISTENER.get() else print)(text)


class Repository:
    """A folder. Files are named by their path within it, with forward slashes."""

    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder

    def has(self, name: str) -> bool:
        """A settings file may name another, but none outside the folder."""
        inside = ".." not in PurePosixPath(name).parts and not os.path.isabs(name)
        return inside and os.path.isfile(self._folder / name)

    def listed(self, suffix: str) -> list[str]:
        """A folder may be as large as a home directory, so this looks only one level down."""
        found = (*self._folder.glob(f"*{suffix}"), *self._folder.glob(f"*/*{suffix}"))
        return sorted(path.relative_to(self._folder).as_posix() for path in found if path.is_file())

    def path(self, name: str) -> Path:
        return self._folder / name

    def graph_path(self, name: str) -> Path:
        """The path of an ONNX file, whose data files lie beside it."""
        return self.path(name)

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is no such file."""
        return read_object(self.path(name)) if self.has(name) else {}


class HubRepository(Repository):
    """Downloads each file when it is first asked for. Without a network, it has the files in the cache."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        import huggingface_hub

        self.name = f"{SCHEME}{repo_id}@{revision}" if revision else f"{SCHEME}{repo_id}"
        self._id, self._revision, self._unreachable = repo_id, revision, ""
        try:
            with self._restating_errors():
                # Unlike list_repo_files, this does not try again for half a minute when there is no network.
                about = huggingface_hub.model_info(repo_id, revision=revision, timeout=_PATIENCE)
            self._names = {file.rfilename for file in about.siblings or ()}
        except _UnreachableError as error:
            self._unreachable = str(error)
            with self._restating_errors():
                folder = Path(
                    huggingface_hub.snapshot_download(
                        repo_id, revision=revision, local_files_only=True, ignore_patterns="*"
                    )
                )
            self._names = {
                path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
            }
            if not self.listed(".onnx") and not self.listed(".safetensors"):
                raise

    def has(self, name: str) -> bool:
        return name in self._names

    def listed(self, suffix: str) -> list[str]:
        return sorted(name for name in self._names if name.endswith(suffix))

    def path(self, name: str) -> Path:
        import huggingface_hub

        if not self.has(name) and self._unreachable:
            raise FileError(f"'{name}' has not been downloaded. {self._unreachable}")
        if not self.has(name):
            similar = self.listed(PurePosixPath(name).suffix) or sorted(self._names)
            raise FileError(f"'{self.name}' has no file '{name}'. {suggestion(name, similar)}")
        with self._restating_errors():
            return Path(
                huggingface_hub.hf_hub_download(
                    self._id,
                    name,
                    revision=self._revision,
                    local_files_only=bool(self._unreachable),
                    tqdm_class=_reporting_bar(f"Downloading {name}"),
                )
            )

    def graph_path(self, name: str) -> Path:
        path = self.path(name)
        for location in data_files(path):
            self.path(str(PurePosixPath(name).parent / location))
        return path

    @contextlib.contextmanager
    def _restating_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError as error:
            raise UsageError(f"'{self.name}' is no name of a repository: {error}") from error
        except errors.GatedRepoError as error:
            raise FileError(
                f"'{self.name}' is gated. Accept its terms on its page, and log in with `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileError(f"'{self._id}' has no branch, tag or commit '{self._revision}'.") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (401, 403, 404):
                raise self._cannot_reach(f"it answers with status {status}") from error
            raise FileError(
                f"There is no repository '{self.name}', or you may not read it (status {status}). Check the "
                "name. For a private one, log in with `hf auth login`."
            ) from error
        except errors.OfflineModeIsEnabled as error:
            raise self._cannot_reach("HF_HUB_OFFLINE is set") from error
        except errors.LocalEntryNotFoundError as error:
            raise FileError(self._unreachable or str(self._cannot_reach("the download failed"))) from error
        except errors.HTTPError as error:  # type: ignore[attr-defined]
            raise self._cannot_reach(str(error) or type(error).__name__) from error
        except PermissionError as error:
            raise FileError(f"Cannot write to '{error.filename}'. Set HF_HOME to another folder.") from error

    def _cannot_reach(self, cause: str) -> FileError:
        return _UnreachableError(
            f"The Hugging Face Hub cannot be reached ({cause}), and '{self.name}' is not in its cache here. "
            "Connect to the network, or load a folder that holds the model."
        )


class _UnreachableError(FileError):
    pass


def _reporting_bar(activity: str) -> Any:
    """A class of progress bars that tell the listener. With no listener None, for the Hub's own bars."""
    from tqdm import tqdm

    if (found := _LISTENER.get()) is None:
        return None
    listener: Listener = found

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: int = 1) -> None:
            self.n += n
            listener(activity, int(self.n), self.total)

    return Bar


def data_files(graph_file: Path) -> list[str]:
    """The files that hold a graph's weights, as it names them."""
    locations = {
        entry.value
        for graph in walking.graphs(reading.parse_file(graph_file).graph)
        for tensor in (*graph.initializer, *(each.t for node in graph.node for each in node.attribute))
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return sorted(locations)


def is_on_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


def is_repository(source: object) -> bool:
    """Whether `source` is a folder or an address on the Hub, and not one file on this machine."""
    return is_on_hub(source) or (isinstance(source, str | os.PathLike) and files.as_path(source).is_dir())


def locate(source: files.PathLike) -> tuple[Repository, str | None]:
    """The repository, and the file in it if `source` names one."""
    if not is_on_hub(source):
        path = files.as_path(source)
        if path.is_dir():
            return Repository(path), None
        if not os.path.lexists(path) and not path.parent.exists() and _REPOSITORY.fullmatch(str(source)):
            raise FileError(f"There is no file or folder '{source}'. For the Hub, write '{SCHEME}{source}'.")
        root = path.parent.parent if path.parent.name == "onnx" else path.parent
        return Repository(root), path.relative_to(root).as_posix()
    first, *rest = str(source).removeprefix(SCHEME).strip("/").split("/")
    repo_id, _, revision = "/".join([first, *rest[:1]]).partition("@")
    return HubRepository(repo_id, unquote(revision) or None), "/".join(rest[1:]) or None
