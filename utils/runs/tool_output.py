"""The --output of a tool. With --overwrite it replaces an earlier result, and never a file of the user's."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from selfsight.utils.atomic import PARTIAL, atomic_files
from selfsight.utils.errors import UserError
from selfsight.utils.runs.manifest import MANIFEST, Entry, Manifest, Role, digest_of
from selfsight.utils.runs.write_checks import inputs_of, require_no_input, require_writable
from selfsight.utils.settings.sources import Sources

if TYPE_CHECKING:
    import numpy as np


class ToolOutput:
    """A file or a folder. The constructor makes the checks that hold for both, and writes nothing."""

    def __init__(self, path: str, flag: str = "--output", *, overwrite: bool, inputs: Mapping[Path, str]) -> None:
        self.path, self._flag, self._inputs = Path(path), flag, inputs
        if not (overwrite or self.is_empty()):
            raise UserError(f"{self.path} already exists. Choose another {flag}, or add --overwrite.")
        require_no_input([self.path], inputs, f"Choose another {flag}.")
        if self.path.is_file():
            self.require_own([self.path])
        require_writable(self.path if self.path.is_dir() else self.path.parent, flag)

    @classmethod
    def of(cls, sources: Sources, flag: str = "output") -> "ToolOutput":
        return cls(sources.require(flag), f"--{flag}", overwrite=sources["overwrite"], inputs=inputs_of(sources))

    def is_empty(self) -> bool:
        """But for what a kill has left."""
        if not self.path.is_dir():
            return not self.path.exists()
        return all(path.name == MANIFEST or path.match(f".*{PARTIAL}") for path in self.path.iterdir())

    def require_own(self, files: list[Path]) -> None:
        """`files` are about to be replaced."""
        require_no_input(files, self._inputs, f"Choose another {self._flag}.")
        if foreign := Manifest(self.path if self.path.is_dir() else self.path.parent).foreign(files):
            self._refuse(foreign)

    def earlier_files(self, role: Role) -> list[Path]:
        """In a folder."""
        return Manifest(self.path).listed(role)

    def require_png(self) -> "ToolOutput":
        if self.path.suffix.lower() != ".png" or self.path.is_dir():
            raise UserError(f"{self._flag} {self.path} must be a file that ends in .png.")
        return self

    @contextlib.contextmanager
    def writing_file(self) -> Iterator[Path]:
        """Yields a path of the same name to write to. Files that appear beside it are part of the result."""
        manifest = Manifest(self.path.parent)
        with atomic_files(self.path.parent, self.path.name) as staging:
            yield staging / self.path.name
            self.require_own([self.path.with_name(file.name) for file in staging.iterdir()])
            manifest.add(Entry(file.name, Role.TOOL_FILE, digest_of(file)) for file in staging.iterdir())

    def writing_folder(self, role: Role) -> contextlib.AbstractContextManager[Path]:
        return Manifest(self.path).writing_set(self.path, role, self._refuse)

    def write_picture(self, pixels: "np.ndarray") -> None:
        from PIL import Image

        with self.writing_file() as file:
            Image.fromarray(pixels).save(file, "PNG")

    def _refuse(self, foreign: list[Path]) -> NoReturn:
        raise UserError(
            f"{foreign[0]} was not written by selfsight, or has been changed since, so --overwrite leaves it alone. "
            f"Move it, or choose another {self._flag}."
        )
