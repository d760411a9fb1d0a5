"""Runs a non-generative or encoder-decoder model on a batch, in transformers and as an export."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...runtime.model_format.file_names import CPU_GRAPH_FILE, DECODER_GRAPH_FILE, ENCODER_GRAPH_FILE
from ...runtime.model_format.spec import ModelTask
from ..graph.hooks.seq2seq import SOURCE, SOURCE_MASK
from ..graph.step import PAST, PRESENT

_FIRST_CHUNK_LENGTH = 4  # the decoder is given this many tokens at once, and then one at a time


@dataclass(frozen=True)
class TaskBatch:
    """Both `run_` methods return a matrix per row, with one vector per token or one for the whole row."""

    task: ModelTask
    rows: Sequence[Sequence[int]]
    targets: np.ndarray | None = None  # `[rows, tokens]`, which a decoder is fed

    @torch.no_grad()
    def run_original(self, model: Any) -> list[np.ndarray]:
        """A row at a time, unpadded, so that a bug in the export's padding is detected."""
        results = []
        for row_index, row in enumerate(self.rows):
            ids = torch.tensor([row])
            if self.task == ModelTask.SEQ2SEQ:
                output = self._decode_original(model, ids, row_index)
            else:
                output = model(ids, use_cache=False)[0]
            results.append(output.reshape(-1, output.shape[-1]).numpy())
        return results

    def run_export(self, sessions: Mapping[str, Any]) -> list[np.ndarray]:
        """All rows at once, padded on the right. `sessions` are by file name."""
        lengths = [len(row) for row in self.rows]
        ids = np.array([[*row, *[0] * (max(lengths) - len(row))] for row in self.rows], np.int64)
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        session = sessions[ENCODER_GRAPH_FILE if self.task == ModelTask.SEQ2SEQ else CPU_GRAPH_FILE]
        (output,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
        if self.task == ModelTask.SEQ2SEQ:
            return list(
                self._decode_export(sessions[DECODER_GRAPH_FILE], {SOURCE: output, SOURCE_MASK: mask})
            )
        if self.task == ModelTask.CLASSIFICATION:
            return list(output[:, None])
        return [vectors[:length] for vectors, length in zip(output, lengths, strict=True)]

    def _split_targets(self) -> list[np.ndarray]:
        assert self.targets is not None
        length = self.targets.shape[1]
        ends = itertools.pairwise([0, *range(min(_FIRST_CHUNK_LENGTH, length), length + 1)])
        return [self.targets[:, start:end] for start, end in ends]

    def _decode_original(self, model: Any, ids: torch.Tensor, row: int) -> torch.Tensor:
        encoded, cache, logits = model.get_encoder()(ids), None, []
        for chunk in self._split_targets():
            decoder_ids = torch.tensor(chunk[row : row + 1])
            output = model(
                encoder_outputs=encoded, decoder_input_ids=decoder_ids, cache=cache, use_cache=True
            )
            cache = output.cache
            logits.append(output.logits)
        return torch.cat(logits, 1)

    def _decode_export(self, session: Any, source: dict[str, np.ndarray]) -> np.ndarray:
        states, logits = create_empty_states(session, len(self.rows)), []
        names = ["logits", *(name.replace(PAST, PRESENT) for name in states)]
        for chunk in self._split_targets():
            actual, *presents = session.run(names, {"input_ids": chunk} | source | states)
            logits.append(actual)
            states = dict(zip(states, presents, strict=True))
        return np.concatenate(logits, 1)


def create_empty_states(session: Any, batch: int) -> dict[str, np.ndarray]:
    return {
        x.name: np.zeros([batch, *(size if isinstance(size, int) else 0 for size in x.shape[1:])], np.float32)
        for x in session.get_inputs()
        if x.name.startswith(PAST)
    }


def compute_relative_errors(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> np.ndarray:
    """Each vector's error relative to its norm, or to the mean norm if larger: a score may be near zero."""
    actual_rows, expected_rows = np.concatenate(actual), np.concatenate(expected)
    norms = np.linalg.norm(expected_rows, axis=1)
    return np.linalg.norm(actual_rows - expected_rows, axis=1) / np.maximum(norms, max(norms.mean(), 1e-30))
