"""Chooses the runner for a session, from its ModelSpec and the providers that its nodes were assigned to."""

from dataclasses import replace
from typing import Any

from ...custom_ops.errors import InputError
from ...custom_ops.native.sequence_cache import CACHE_TYPES, DEFAULT_CACHE
from ...custom_ops.native.session import NativeSession
from ..cache.device import Device
from ..cache.memory_budget import LIMIT_ENTRY, MemoryBudget
from ..cache.rope_scaling import DynamicRopeScaling
from ..cache.sequence_cache import CacheLayout
from ..model_format.directory import ModelDirectory
from ..model_format.providers import Provider
from ..model_format.spec import ModelSpec, StateKind
from .forward_batch import RunnerTraits
from .model_runner import ModelRunner
from .native import NativeRunner
from .onnxruntime import OrtRunner
from .sessions import Session, SessionConfig, get_node_assignment, open_session

# The ONNX Runtime operators that give a token the same bits in any shape: they move values, round once, or
# treat each row alike. Any other, above all a matrix product, may sum in a different order.
_BATCH_INVARIANT_OPERATORS = frozenset(
    """Abs Add And ArgMax Cast Clip Concat ConstantOfShape Cos CumSum Div Equal Expand Floor Gather
    GatherBlockQuantized GatherElements GatherND Greater GreaterOrEqual Identity LayerNormalization Less
    LessOrEqual Max Min Mod Mul Neg Not Or Pad QuickGelu Range ReduceMax ReduceMin ReduceSum Relu Reshape
    RMSNormalization RotaryEmbedding ScatterElements Shape Sigmoid Sign SimplifiedLayerNormalization Sin Slice
    Softmax Split Squeeze Sub Tanh TopK Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


def check_cache_type(cache_type: str | None) -> None:
    if cache_type is not None and cache_type not in CACHE_TYPES:
        raise InputError(f"There is no cache type {cache_type!r}. Choose one of {', '.join(CACHE_TYPES)}.")


def open_runner(
    directory: ModelDirectory,
    config: SessionConfig,
    budget: MemoryBudget | None = None,
    cache_type: str | None = None,
    edited_graph: bytes | None = None,
) -> ModelRunner:
    """Open a session and its runner. `edited_graph` adds outputs, and keeps its states as tensors."""
    native = NativeSession() if config.uses_native_kernels else None
    entries = {LIMIT_ENTRY: str(budget.limit_bytes)} if budget else {}
    entries |= {**(native.config_entries if native else {}), **config.entries}
    session = open_session(directory, replace(config, entries=entries), edited_graph)
    spec, allows_paging = (
        directory.get_spec(config.provider.is_gpu),
        directory.is_qmoe_export and not edited_graph,
    )
    budget = replace(budget, expert_cache=native) if budget and native else None
    runner = create_runner(session, spec, config.provider, native, budget, cache_type, allows_paging)
    runner.calibrate_cache(directory.context_length)
    return runner


def create_runner(
    session: Session,
    spec: ModelSpec,
    provider: Provider,
    native: NativeSession | None = None,
    budget: MemoryBudget | None = None,
    cache_type: str | None = None,
    allows_paging: bool = False,
) -> ModelRunner:
    """With `allows_paging`, qmoe's kernels keep a paged KV cache. Otherwise it has the graph's own type."""
    spec.check_is_language_model()
    is_native, is_gpu = provider.name == "qmoe", provider.is_gpu
    assignment = get_node_assignment(session)
    ort_operators = {operator for name, counts in assignment.items() if name != "qmoe" for operator in counts}
    is_paged = (
        is_native and allows_paging and bool(spec.states) and "GroupQueryAttention" not in ort_operators
    )
    is_ragged = is_paged and native is not None and native.get_ragged_unsupported_reason() is None
    tensor_types = {state.dtype for state in spec.get_states(StateKind.KV_CACHE)}
    if cache_type and not is_paged and tensor_types - {cache_type}:
        raise InputError(
            f"Here the cache is the graph's own, in {tensor_types.pop()}, so leave its type out. A choice "
            "needs the qmoe provider and a directory from `qmoe export`."
        )
    native_states = tuple(
        state
        for state in spec.states
        if is_ragged or (is_paged and (state.kind == StateKind.KV_CACHE or state.in_place))
    )
    tensor_states = {
        kind: tuple(x for x in spec.get_states(kind) if x not in native_states) for kind in StateKind
    }
    layout = CacheLayout(
        _open_device(session, is_gpu),
        {kind: states for kind, states in tensor_states.items() if states},
        (cache_type or DEFAULT_CACHE) if is_paged else None,
        native_states,
        budget.expert_cache.reserve if budget and not is_gpu else None,
    )
    traits = RunnerTraits(
        is_ragged=is_ragged,
        is_batch_invariant=is_native and ort_operators <= _BATCH_INVARIANT_OPERATORS,
        is_gpu=is_gpu,
        is_paged=is_paged,
        is_recurrent=bool(spec.get_states(StateKind.RECURRENT)),
        has_indexer=bool(spec.get_states(StateKind.INDEXER_CACHE)),
        rope=DynamicRopeScaling.from_spec(spec.rope),
        attention_parity_length=_get_attention_parity_length(spec),
    )
    return (NativeRunner if is_ragged else OrtRunner)(session, spec, layout, traits, budget, native)


def _get_attention_parity_length(spec: ModelSpec) -> int:
    """Multiplications per token in the experts, over those per cached key in attention."""
    expert_work = sum(3 * node.top_k * node.hidden_size * node.expert_size for node in spec.experts)
    work_per_key = sum(2 * node.heads * node.head_size for node in spec.attention if not node.window)
    return max(1, expert_work // max(work_per_key, 1))


def _open_device(session: Any, is_gpu: bool) -> Device:
    if not is_gpu:
        return Device(session)
    from .gpu.device import GpuDevice  # imports onnx, which is slow

    return GpuDevice(session)
