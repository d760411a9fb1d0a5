"""scikit-build-core, with ONNX Runtime's headers put into the source package so that it builds offline."""

from ort_headers import fetch_headers
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  # pyright: ignore[reportWildcardImportFromLibrary]


def build_sdist(sdist_directory: str, config_settings: dict[str, list[str] | str] | None = None) -> str:
    fetch_headers()
    return build.build_sdist(sdist_directory, config_settings)
