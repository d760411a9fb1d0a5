"""Puts ONNX Runtime's API headers in cpp/ort/include. No PyPI wheel has them; conda-forge's package does."""

import asyncio
import shutil
import tempfile
from pathlib import Path

HEADERS = Path(__file__).resolve().parent.parent / "ort" / "include"

# The oldest API that has kernel registries for plugins. The headers are platform-independent.
PACKAGE = "onnxruntime-cpp==1.24.2"
SHA256 = bytes.fromhex("b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c")


def fetch_headers() -> None:
    if HEADERS.is_dir():
        return
    with tempfile.TemporaryDirectory(dir=HEADERS.parent) as folder:
        asyncio.run(_download(Path(folder)))
        headers = Path(folder, "include", "onnxruntime", "core", "session")
        shutil.copy(Path(folder, "info", "licenses", "LICENSE"), headers)
        headers.rename(HEADERS)


async def _download(folder: Path) -> None:
    from rattler import Client, Gateway
    from rattler.package_streaming import download_and_extract

    (records,) = await Gateway().query(["conda-forge"], ["linux-64"], [PACKAGE], recursive=False)
    urls = [record.url for record in records if record.sha256 == SHA256]
    if not urls:
        raise RuntimeError(f"conda-forge has no {PACKAGE} with the pinned hash. Set ORT_INCLUDE_DIR.")
    digest, _ = await download_and_extract(Client(), urls[0], folder, SHA256)
    if digest != SHA256:
        raise RuntimeError(f"{PACKAGE} does not have the pinned hash")


if __name__ == "__main__":
    fetch_headers()
