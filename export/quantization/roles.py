"""The role that decides each matrix's precision."""

from ..plan import Part, Plan, QuantizedEntry, get_layer_index
from .config import Role

# A matrix with this many inputs for each output, such as a per-head gate, gains nothing from fewer bits.
_THIN_ASPECT_RATIO = 16


def get_dense_role(part: Part) -> Role:
    """The role of a matrix outside the routed experts."""
    if get_layer_index(part.name) is None:
        return Role.HEAD
    is_thin = len(part.kept_rows) * _THIN_ASPECT_RATIO <= part.columns
    return Role.KV if part.sensitive or is_thin else Role.DENSE


def get_parameter_roles(plan: Plan) -> dict[str, tuple[Role, int]]:
    """The role and bits of each quantized parameter; of its narrowest part, if it has several."""
    roles: dict[str, tuple[Role, int]] = {}
    for entry in (entry for entry in plan.entries if isinstance(entry, QuantizedEntry)):
        for part in entry.parts:
            bits = part.level_bits or entry.bits
            if part.name not in roles or bits < roles[part.name][1]:
                is_expert = len(entry.shape) == 3 and not part.sensitive  # latent attention stacks its heads
                roles[part.name] = (Role.EXPERTS if is_expert else get_dense_role(part), bits)
    return roles
