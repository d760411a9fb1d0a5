"""The orientation of a LoRA update of a 3-D expert parameter, which differs between peft releases.

For a parameter of the shape `[experts, m, n]`, the columns of lora_A run along axis 1 (m) or axis 2 (n), and
the rows of lora_B along the other one. That axis is the "A axis". The shapes determine it unless m == n.
"""

from packaging.version import InvalidVersion, Version

from ..tensors import LazyTensor

_RELEASES = _LEGACY, _INVERTED, _CURRENT = Version("0.18.1"), Version("0.19.0"), Version("0.19.1")


def get_a_axes_from_shapes(shape: tuple[int, ...], lora_a: LazyTensor, lora_b: LazyTensor) -> set[int]:
    """The A axes that the factors' shapes allow for a parameter of `shape`."""
    sizes = (lora_a.columns, lora_b.row_count)
    return {axis for axis in (1, 2) if sizes == (shape[axis], shape[3 - axis])}


def get_a_axes_from_version(peft_version: object, is_transposed: bool) -> set[int]:
    """The A axes that `peft_version` allows. `is_transposed` is the attribute of the experts module."""
    try:
        version = Version(str(peft_version).partition("@")[0])
    except InvalidVersion:  # peft before 0.18 records no version, and neither do some other tools
        return {_get_a_axis(release, is_transposed) for release in (_LEGACY, _CURRENT)}
    # A development build is named after the next release, whichever changes it has.
    is_transitional = version.is_devrelease and _LEGACY <= Version(version.base_version) <= _CURRENT
    return {_get_a_axis(release, is_transposed) for release in (_RELEASES if is_transitional else [version])}


def _get_a_axis(version: Version, is_transposed: bool) -> int:
    if version >= _CURRENT:
        return 1 if is_transposed else 2
    return 2 if version >= _INVERTED and is_transposed else 1
