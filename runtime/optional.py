"""Imports of packages that a small install leaves out."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ..custom_ops.errors import InputError


def require_packages(purpose: str, packages: str) -> AbstractContextManager[None]:
    """Around an import: says what to install if it fails."""
    return _translate_import_error(purpose, f"Run `pip install {packages}`.")


def require_full_install(purpose: str) -> AbstractContextManager[None]:
    """The same, for work that needs many of the packages."""
    return _translate_import_error(
        purpose, "Run `pip install .` in qmoe's source directory, which installs everything."
    )


@contextmanager
def _translate_import_error(purpose: str, advice: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs {error.name}, which is missing. {advice}") from error
