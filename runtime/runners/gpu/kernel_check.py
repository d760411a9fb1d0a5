"""Before a model runs on a GPU, one small node of each kind that it uses must give the right result there.

Kernel selection depends on the GPU and the driver, and an incorrect kernel raises no error.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ....custom_ops.errors import InputError
from ...model_format.providers import DEVICE_CHECK
from .backend import Backend, open_model
from .kernel_cases import Arrays, KernelCase, build_cases

# Decoding and prompts use different kernels.
TOKEN_COUNTS = (1, 16)


def check_device(backend: Backend, nodes: Iterable[ir.Node]) -> None:
    """Raises `InputError`, naming every operator that is wrong."""
    errors: dict[str, float] = {}
    for operator, case in build_cases(nodes):
        if not (error := measure_max_error(backend, case)) <= case.tolerance:
            errors[operator] = error
    if errors:
        summary = ", ".join(f"{operator} (off by {error:.2%})" for operator, error in errors.items())
        raise InputError(
            f"The {backend.provider.name} provider computes {summary} wrongly on this GPU. Update the driver "
            f"and onnxruntime, or use --provider qmoe. The session entry {DEVICE_CHECK}=0 skips this check."
        )


def measure_max_error(backend: Backend, case: KernelCase) -> float:
    """The error's norm over the norm of the expected result."""
    session = backend.open_session(case.model)
    cpu_session = None if case.expected else open_model(case.model)
    errors = []
    for feeds in map(case.feeds, TOKEN_COUNTS):
        actual = case.result(_run_case(backend, session, case, feeds))
        expected = cpu_session.run(None, feeds)[0] if cpu_session else case.expected and case.expected(feeds)
        expected = np.asarray(expected, np.float64)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return float(np.max(errors))


def _run_case(
    backend: Backend, session: ort.InferenceSession, case: KernelCase, feeds: Arrays
) -> list[np.ndarray]:
    """A cache is written in place, as in generation: some kernels are used only then."""
    binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
    caches = {name: backend.upload(session, feeds[name]) for name in case.in_place.values()}
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, caches.get(name) or ort.OrtValue.ortvalue_from_numpy(array))
    for name in names:
        if name in case.in_place:
            binding.bind_ortvalue_output(name, caches[case.in_place[name]])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    outputs = zip(names, binding.get_outputs(), strict=True)
    return [value.numpy() for name, value in outputs if name not in case.in_place]
