"""Download each shard on demand and delete it after its last use, to bound disk usage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import huggingface_hub as hub
from huggingface_hub.utils import disable_progress_bars

from ....runtime.model_format.hub import call_hub
from ..files import StoredTensor
from ..tensors import LazyTensor
from .repository import Repository

WorkItem = TypeVar("WorkItem")


class ShardStream(Generic[WorkItem]):
    """Yields batches of work items, each while the shards that it reads are in `directory`.

    Shards in other locations, such as the Hub cache, are neither downloaded nor deleted.
    """

    def __init__(
        self,
        repository: Repository,
        directory: Path,
        headers: Mapping[str, StoredTensor],
        work: Iterable[WorkItem],
        get_inputs: Callable[[WorkItem], Iterable[LazyTensor]],
    ) -> None:
        self._repository, self._directory = repository, directory
        self._sizes: dict[Path, int] = defaultdict(int)
        for tensor in headers.values():
            self._sizes[tensor.path] += tensor.byte_count
        streamed_paths = {path for path in self._sizes if path.is_relative_to(directory)}
        get_shards = cache(lambda tensor: set(_list_source_files(tensor)) & streamed_paths)
        self._batches: dict[frozenset[Path], list[WorkItem]] = defaultdict(list)
        for item in work:
            self._batches[frozenset().union(*map(get_shards, get_inputs(item)))].append(item)
        self._present = {path for path in streamed_paths if path.exists()}  # from an interrupted export

    @property
    def peak_bytes(self) -> int:
        """The peak additional disk usage."""
        peak = max((self._sum_sizes(resident) for _, resident in self._schedule_batches()), default=0)
        return max(peak - self._sum_sizes(self._present), 0)

    def __iter__(self) -> Iterator[list[WorkItem]]:
        present = self._present
        for required, resident in self._schedule_batches():
            for path in present - resident:
                path.unlink()
            for path in sorted(resident - present):
                self._download_shard(path)
            present = resident
            yield self._batches[required]
        for path in present:
            path.unlink()

    def _schedule_batches(self) -> Iterator[tuple[frozenset[Path], set[Path]]]:
        """Each batch's required shards and resident shards. The batch with the smallest download is next."""
        pending, resident = list(self._batches), self._present
        while pending:
            resident = resident.intersection(frozenset().union(*pending))
            required = min(pending, key=lambda shards, resident=resident: self._sum_sizes(shards - resident))
            pending.remove(required)
            resident = resident | required
            yield required, resident

    def _sum_sizes(self, shards: Iterable[Path]) -> int:
        return sum(self._sizes[path] for path in shards)

    def _download_shard(self, path: Path) -> None:
        name, file = self._repository.name, path.relative_to(self._directory).as_posix()
        with disable_progress_bars():
            call_hub(
                hub.hf_hub_download, name, file, revision=self._repository.revision, local_dir=self._directory
            )


def _list_source_files(tensor: LazyTensor) -> Iterator[Path]:
    if isinstance(tensor, StoredTensor):
        yield tensor.path
    for part in tensor.get_inputs():
        yield from _list_source_files(part)
