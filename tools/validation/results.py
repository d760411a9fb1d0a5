"""A validation's results. Errors are relative; KL is in nats, from the original's distribution."""

from dataclasses import dataclass
from typing import Any

# The components of an Attribution, besides the values of `Role`.
CACHE = "cache"
PROVIDER = "provider"
WEIGHTS_AND_PROVIDER = "weights_and_provider"  # without dequantized weights, the two cannot be separated


@dataclass(frozen=True)
class LayerResult:
    """One MoE layer, on the first window. The dequantized weights are known of qmoe's own exports only."""

    layer: int
    bits: int
    # The QMoE node alone, on the inputs and routes that it received.
    output_error: float  # the original weights against ONNX Runtime
    quantization_error: float | None  # the original weights against the dequantized ones
    implementation_error: float | None  # the dequantized weights against ONNX Runtime
    loss_share: float  # of all layers' errors, each measured against the residual stream
    # The whole model up to this layer.
    drift: float  # of the experts' input, for the median token
    route_changes: float  # fraction of selected experts that the original did not select
    expert_load: tuple[float, ...]


@dataclass(frozen=True)
class Continuation:
    """A greedy generation with the cache, scored by the original."""

    prompt: str
    text: str
    tokens: int
    parts_at: int | None  # index of the first token that differs from the original's; None if none

    @property
    def agreement(self) -> str:
        return f"all {self.tokens}" if self.parts_at is None else f"{self.parts_at} of {self.tokens}"


@dataclass(frozen=True)
class WorstToken:
    kl: float
    context: str
    original: str  # each model's likeliest next token
    exported: str
    # The probabilities that the original gives those two tokens, and then those that the export gives.
    original_probability: float
    exported_probability_in_original: float
    original_probability_in_export: float
    exported_probability: float


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # NaN fails


@dataclass(frozen=True)
class Attribution:
    """The KL that each component causes in isolation, on one window of a failed check."""

    window: str  # a description
    total_kl: float
    component_kl: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Validation:
    # From the export's manifest; None for another tool's directory.
    model: str
    export_id: str | None = None
    source: str | None = None
    revision: str | None = None  # the Hub's commit
    adapter: str | None = None  # merged into the weights
    adapter_revision: str | None = None
    recipe: dict[str, Any] | None = None
    weight_bytes: int | None = None
    export_versions: dict[str, str] | None = None

    # This validation.
    reference: str
    reference_revision: str | None
    reference_adapter: str | None
    text: str
    text_digest: str  # of the tokens
    provider: str
    cache: str | None  # the type of qmoe's own KV cache; None where the graph keeps it
    layer_cache_types: tuple[str, ...]  # what the type `auto` selected for each attention layer
    versions: dict[str, str]
    date: str

    tokens: int  # that were scored
    mean_kl: float
    kl_standard_error: float
    p99_kl: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    # These two are of the first window.
    quantization_kl: float | None  # the original against the dequantized weights, both in PyTorch
    implementation_kl: float | None  # the dequantized weights in PyTorch against ONNX Runtime
    decode_kl: float | None  # the original against cached decode, over the continuations
    cache_kl: float | None  # the export's prefill against its own cached decode
    long_run_tokens: int | None
    long_run_kl: float | None  # at its end, from the original
    long_run_implementation_kl: float | None  # and from the dequantized weights
    layers: tuple[LayerResult, ...]
    tied_layers: tuple[int, ...]  # where the original's router gives several experts the same score
    worst_tokens: tuple[WorstToken, ...]
    continuations: tuple[Continuation, ...]
    notes: tuple[str, ...]  # what was not checked
    unchecked_reader: str | None  # the kind of checkpoint, if the reference shares the exporter's reader

    checks: tuple[Check, ...] = ()
    attribution: Attribution | None = None
    advice: tuple[str, ...] = ()
    passed: bool = False
