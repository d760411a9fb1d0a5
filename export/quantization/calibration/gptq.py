"""GPTQ (Frantar et al., 2022): round one column at a time, and compensate its error in the later columns."""

import torch
from torch import Tensor

# Candidate offsets of a block's largest weight from the lowest code. The range is wider than the uncalibrated
# search's, since clipping a large weight with a small input can reduce the error.
PEAK_OFFSETS = tuple(step * 0.3 for step in range(-6, 6))


def round_with_feedback(
    weights: Tensor, hessians: Tensor, bits: int, block_size: int
) -> tuple[Tensor, Tensor]:
    """Quantize `weights[matrices, N, K]` for inputs whose second moments are `hessians[matrices, K, K]`.

    Returns the int8 levels and the fp16 scales.
    """
    count, rows, columns = weights.shape
    order = _get_rounding_order(hessians.diagonal(dim1=1, dim2=2), block_size)
    matrix_indices = torch.arange(count, device=weights.device)[:, None]
    feedback, importance = _compute_feedback(
        hessians[matrix_indices[..., None], order[:, :, None], order[:, None, :]]
    )
    remaining = weights.mT[matrix_indices, order]  # a row for each column, in the order of rounding
    levels = torch.empty_like(remaining)
    scales = weights.new_empty(count, columns // block_size, rows)
    for index, start in enumerate(range(0, columns, block_size)):
        block, later = slice(start, start + block_size), slice(start + block_size, None)
        # Search the scale after the earlier columns' errors have been propagated to this block.
        scales[:, index] = _search_scales(remaining[:, block], importance[:, None, block], bits).half()
        _round_block(remaining[:, block], feedback[:, block, block], scales[:, index], levels[:, block], bits)
        remaining[:, later].baddbmm_(feedback[:, block, later].mT, remaining[:, block], alpha=-1)
    block_order = order[:, ::block_size] // block_size
    return levels[matrix_indices, order.argsort()].mT.to(torch.int8), scales[
        matrix_indices, block_order.argsort()
    ].mT.half()


def _search_scales(blocks: Tensor, importance: Tensor, bits: int) -> Tensor:
    """The minimum-error scale of each column of `blocks[..., size, N]`.

    Rows are weighted by `importance[..., 1, size]`. The sign maps the column's peak to the lowest code.
    """
    lowest = -(1 << (bits - 1))
    high, low = blocks.amax(-2), blocks.amin(-2)
    peak = torch.where(high > -low, high, low)
    unit = blocks / torch.where(peak == 0, 1, peak)[..., None, :]
    best_fit, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for offset in PEAK_OFFSETS:
        levels = (unit * (lowest + offset)).round_().clamp_(lowest, -lowest - 1)
        # Least squares: the optimal scale is <q,w>/<q,q>, with a residual of <w,w> - fit.
        overlap = (importance @ (levels * unit))[..., 0, :]
        energy = (importance @ (levels * levels))[..., 0, :]
        scale = overlap / torch.where(energy == 0, 1, energy)
        best_scale = torch.where(overlap * scale > best_fit, scale, best_scale)
        best_fit = torch.maximum(overlap * scale, best_fit)
    return best_scale * peak


def _get_rounding_order(energy: Tensor, block_size: int) -> Tensor:
    """Columns by descending input energy, so that later columns can compensate. Blocks stay contiguous."""
    blocks = energy.unflatten(1, (-1, block_size))
    starts = torch.arange(0, energy.shape[1], block_size, device=energy.device)[:, None]
    column_order = blocks.argsort(descending=True, stable=True) + starts
    block_order = blocks.sum(-1).argsort(descending=True, stable=True)
    return column_order.take_along_dim(block_order[..., None], dim=1).flatten(1)


def _compute_feedback(hessians: Tensor) -> tuple[Tensor, Tensor]:
    """Coefficients that propagate each column's error to later columns, and the weight of its residual."""
    # H = U U' with U upper triangular, so U's inverse is the Cholesky factor of H's inverse.
    upper = torch.linalg.cholesky(hessians.flip(1, 2)).flip(1, 2)
    pivots = upper.diagonal(dim1=1, dim2=2)
    return torch.linalg.solve_triangular(upper, pivots.diag_embed(), upper=True, left=False), pivots.square()


def _round_block(block: Tensor, feedback: Tensor, scales: Tensor, levels: Tensor, bits: int) -> None:
    """Fills `levels`, and leaves each column's error in `block`."""
    lowest = -(1 << (bits - 1))
    reciprocals = torch.where(scales == 0, 0, 1 / scales)
    for index, (column, level) in enumerate(zip(block.unbind(1), levels.unbind(1), strict=True)):
        level.copy_((column * reciprocals).round_().clamp_(lowest, -lowest - 1))
        column.addcmul_(level, scales, value=-1)
        block[:, index + 1 :].addcmul_(feedback[:, index, index + 1 :, None], column[:, None], value=-1)
