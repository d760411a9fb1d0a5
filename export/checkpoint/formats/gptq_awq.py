"""GPTQ and AWQ. Both store one row per input, and a scale and a zero point per group of inputs."""

import math
import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from packaging.version import InvalidVersion, Version

from ....custom_ops.errors import InputError
from ....custom_ops.formats.quantized_matrix import unpack_codes
from ..files import StoredTensor
from ..tensors import CodeFormat, CodeRows, get_or_compute
from .common import FormatConfig, ModuleFinder, Tensors, find_prefixes, make_unsupported_error, pop_tensor
from .dequantization import ScaledIntegers

_WORD_BITS = 32
_GPTQ_BITS = (2, 4, 8)
# Bit offsets of eight consecutive outputs in an AWQ word.
_AWQ_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)
_FIRST_PER_FIELD_GPTQMODEL = Version("7.8")
# Development builds from this version on may use either subtraction.
_LAST_PER_WORD_GPTQMODEL = Version("7.7")


class _ZeroPointEncoding(Enum):
    """Format gptq_v2 stores each zero point unchanged, and format gptq stores it minus 1."""

    UNCHANGED = auto()
    PER_FIELD = auto()  # each field wraps around by itself
    PER_WORD = auto()  # one subtraction per packed word, so a zero point of 0 borrows from the next field
    UNKNOWN = auto()  # PER_FIELD or PER_WORD


@dataclass(frozen=True, eq=False)
class _GptqTensor(ScaledIntegers):
    shape: tuple[int, ...]
    layout: CodeFormat
    module_name: str
    words: StoredTensor  # [inputs * bits / 32, outputs]
    scales: StoredTensor  # [groups, outputs]
    zero_points: StoredTensor  # [groups, outputs * bits / 32]
    zero_point_encoding: _ZeroPointEncoding
    group_indices: StoredTensor | None  # g_idx: [inputs]
    is_reordered: bool  # groups are not contiguous, so no operator can use the codes

    @property
    def code_format(self) -> CodeFormat | None:
        return None if self.is_reordered else self.layout

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        arrays = get_or_compute(self, self._read_transposed)
        words, scales, zero_points = (array[start:stop] for array in arrays)
        return CodeRows(unpack_codes(words, self.layout.bits), scales, zero_points)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        if not self.is_reordered:
            return super().read_rows(start, stop)
        codes, scales, zero_points = self.read_code_rows(start, stop)
        group_indices = self._read_group_indices()
        values = np.subtract(codes, zero_points.take(group_indices, axis=1), dtype=np.float32)
        values *= scales.take(group_indices, axis=1)
        return values

    def _read_transposed(self) -> tuple[np.ndarray, ...]:
        """The packed codes, the scales and the zero points, with one row per output."""
        self._read_group_indices()
        return self.words.read().T, self.scales.read().astype(np.float32).T, self._read_zero_points().T

    def _read_zero_points(self) -> np.ndarray:
        bits, words = self.layout.bits, self.zero_points.read()
        fields, max_code, midpoint = unpack_codes(words, bits), (1 << bits) - 1, 1 << (bits - 1)
        # sym=true fixes the zero point at the midpoint. Some checkpoints name the wrong format for it.
        if not self.layout.has_zero_points and fields.min() == fields.max() in (midpoint - 1, midpoint):
            return np.full_like(fields, midpoint)
        if self.zero_point_encoding == _ZeroPointEncoding.UNCHANGED:
            return fields
        per_field = (fields + np.uint8(1)) & max_code
        if self.zero_point_encoding == _ZeroPointEncoding.PER_FIELD:
            return per_field
        one_in_each_field = np.uint32(((1 << _WORD_BITS) - 1) // max_code)
        per_word = unpack_codes(words.view(np.uint32) + one_in_each_field, bits)
        if self.zero_point_encoding == _ZeroPointEncoding.UNKNOWN and not np.array_equal(per_word, per_field):
            raise InputError(
                f"{self.module_name}.qzeros has a zero point of 0, which GPTQ tools store in different ways "
                "under checkpoint_format=gptq, and meta.quantizer names no GPTQModel release. Use a "
                "checkpoint in the format gptq_v2, or the unquantized one."
            )
        return per_word

    def _read_group_indices(self) -> np.ndarray:
        sequential = np.arange(self.columns) // self.layout.group_size
        indices = self.group_indices.read() if self.group_indices else sequential
        if not np.array_equal(np.sort(indices) if self.is_reordered else indices, sequential):
            raise InputError(
                f"{self.module_name}.g_idx does not match the group_size and desc_act of the "
                "quantization_config. Use the config that was saved with these weights."
            )
        return indices


@dataclass(frozen=True, eq=False)
class _AwqTensor(ScaledIntegers):
    shape: tuple[int, ...]
    layout: CodeFormat
    words: StoredTensor  # [inputs, outputs / 8]
    scales: StoredTensor  # [groups, outputs]
    zero_points: StoredTensor  # [groups, outputs / 8]

    def read_code_rows(self, start: int, stop: int) -> CodeRows:
        words, scales, zero_points = get_or_compute(self, self._read_transposed)
        codes = _unpack_awq_rows(words, start, stop)
        return CodeRows(codes, scales[start:stop], _unpack_awq_rows(zero_points, start, stop))

    def _read_transposed(self) -> tuple[np.ndarray, ...]:
        return self.words.read().T, self.scales.read().astype(np.float32).T, self.zero_points.read().T


def _unpack_awq_rows(words: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The codes of outputs `start:stop`, from `words`, which has one row per eight outputs."""
    selected = np.ascontiguousarray(words[start // 8 : math.ceil(stop / 8)]).view(np.uint32)
    codes = (selected[:, None] >> _AWQ_SHIFTS[:, None]).astype(np.uint8)
    codes &= 15
    return codes.reshape(-1, words.shape[1])[start % 8 :][: stop - start]


def get_format_name(config: FormatConfig) -> str | None:
    name = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format")
    return name or config.get("format")


def decode_gptq(stored: dict[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder) -> Tensors:
    zero_point_encoding = _get_zero_point_encoding(config)
    if config["bits"] not in _GPTQ_BITS:
        raise make_unsupported_error(f"{config['bits']}-bit GPTQ weights")
    decoded: Tensors = {}
    for module_name in find_prefixes(stored, ".qweight"):
        module_config = _resolve_module_config(config, module_name)
        words, scales, zero_points = _pop_module_tensors(stored, module_name)
        index_name = f"{module_name}.g_idx"
        group_indices = pop_tensor(stored, index_name, "I32", "I64") if index_name in stored else None
        # qzeros packs one field per column of qweight, so the two shapes determine the width.
        bits = zero_points.columns * _WORD_BITS // words.columns
        if bits not in _GPTQ_BITS:
            raise make_unsupported_error(f"the {bits}-bit GPTQ weights of {module_name}")
        shape = (words.columns, words.shape[0] * _WORD_BITS // bits)
        group_size = _get_group_size(module_name, shape, scales, zero_points, bits, module_config)
        layout = CodeFormat(bits, group_size, has_zero_points=not module_config.get("sym", True))
        has_activation_order = module_config.get("desc_act") and not module_config.get("static_groups")
        decoded[f"{module_name}.weight"] = _GptqTensor(
            shape,
            layout,
            module_name,
            words,
            scales,
            zero_points,
            zero_point_encoding,
            group_indices,
            is_reordered=bool(has_activation_order and group_indices and scales.shape[0] > 1),
        )
    return decoded


def decode_awq(stored: dict[str, StoredTensor], config: FormatConfig, find_module: ModuleFinder) -> Tensors:
    format_name = str(config.get("version") or get_format_name(config) or "gemm").lower()
    bits = config.get("bits", config.get("w_bit"))
    if (format_name, bits) != ("gemm", 4):
        raise make_unsupported_error(f"AWQ weights of {bits} bits in the {format_name} layout")
    decoded: Tensors = {}
    for module_name in find_prefixes(stored, ".qweight"):
        module_config = _resolve_module_config(config, module_name)
        words, scales, zero_points = _pop_module_tensors(stored, module_name)
        shape = (words.columns * 8, words.shape[0])
        group_size = _get_group_size(module_name, shape, scales, zero_points, bits, module_config)
        layout = CodeFormat(bits, group_size, has_zero_points=bool(module_config.get("zero_point", True)))
        decoded[f"{module_name}.weight"] = _AwqTensor(shape, layout, words, scales, zero_points)
    return decoded


def _get_zero_point_encoding(config: FormatConfig) -> _ZeroPointEncoding:
    format_name = get_format_name(config) or "gptq"
    if format_name == "gptq_v2":
        return _ZeroPointEncoding.UNCHANGED
    if format_name != "gptq":
        raise make_unsupported_error(f"GPTQ weights that were repacked for {format_name}")
    version = _get_gptqmodel_version(config)
    if version is None:
        return _ZeroPointEncoding.UNKNOWN
    if version >= _FIRST_PER_FIELD_GPTQMODEL:
        return _ZeroPointEncoding.PER_FIELD
    is_ambiguous = version.is_prerelease and version >= _LAST_PER_WORD_GPTQMODEL
    return _ZeroPointEncoding.UNKNOWN if is_ambiguous else _ZeroPointEncoding.PER_WORD


def _get_gptqmodel_version(config: FormatConfig) -> Version | None:
    """meta.quantizer is one `name:version` string, or a list of them."""
    producers = (config.get("meta") or {}).get("quantizer") or []
    pairs = (
        text.lower().partition(":") for text in ([producers] if isinstance(producers, str) else producers)
    )
    try:
        return next((Version(version) for name, _, version in pairs if name == "gptqmodel"), None)
    except InvalidVersion:
        return None


def _resolve_module_config(config: FormatConfig, module_name: str) -> FormatConfig:
    """Apply GPTQModel's `dynamic` overrides: the first pattern that matches from the start of the name.

    A `-:` pattern excludes modules from quantization, so it cannot apply to one that has a qweight.
    """
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), module_name):
            return {**config, **overrides}
    return config


def _pop_module_tensors(stored: dict[str, StoredTensor], module_name: str) -> tuple[StoredTensor, ...]:
    return (
        pop_tensor(stored, f"{module_name}.qweight", "I32"),
        pop_tensor(stored, f"{module_name}.scales", "F16", "BF16", "F32"),
        pop_tensor(stored, f"{module_name}.qzeros", "I32"),
    )


def _get_group_size(
    module_name: str,
    shape: tuple[int, int],
    scales: StoredTensor,
    zero_points: StoredTensor,
    bits: int,
    module_config: FormatConfig,
) -> int:
    """The configured group size, where -1 means one group per row, validated against the tensors' shapes."""
    output_count, input_count = shape
    configured_size = module_config.get("group_size") or module_config["q_group_size"]
    group_size = input_count if configured_size == -1 else min(configured_size, input_count)
    group_count = math.ceil(input_count / group_size)
    expected = ((group_count, output_count), (group_count, output_count * bits // _WORD_BITS))
    if (scales.shape, zero_points.shape) != expected:
        raise InputError(
            f"The scales of {module_name} have the shape {scales.shape} and its zero points "
            f"{zero_points.shape}, but group_size={group_size} implies {expected[0]} and {expected[1]}. Use "
            "the config that was saved with these weights."
        )
    return group_size
