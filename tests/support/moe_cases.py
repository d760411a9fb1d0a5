"""Random QMoE and MatMulNBits nodes in every stored form, with their float64 results."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnxruntime
from qmoe.custom_ops import create_session
from qmoe.custom_ops.graph.single_node import GraphInput, build_single_node_model, serialize_model
from qmoe.custom_ops.schemas import reference
from qmoe.custom_ops.schemas.experts import Activation

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def session_options(threads=2, **entries):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key, value in entries.items():
        options.add_session_config_entry(f"qmoe.{key}", str(value))
    return options


def open_qmoe_session(model, threads=2, tiled_for=None, **entries):
    """A session in which every node must run on qmoe's provider."""
    options = session_options(threads, **entries)
    options.add_session_config_entry("qmoe.threads", str(tiled_for or threads))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return create_session(serialize_model(model), options)


def open_ort_session(model):
    return onnxruntime.InferenceSession(serialize_model(model), session_options(), ["CPUExecutionProvider"])


def get_instruction_sets():
    """Those of this CPU, from the library's error for one that does not exist."""
    try:
        open_qmoe_session(Case().model(), isa="none")
    except Exception as error:
        return str(error).split("it has ")[1].split("\n")[0].strip().split(", ")
    raise AssertionError("an unknown instruction set was accepted")


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def pack(codes, bits):
    if bits == 8:
        return codes.astype(np.uint8)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).astype(np.uint8)


class Projection:
    """`[experts, rows, depth]` weights. A block of 0 means one scale per row."""

    def __init__(self, rng, shape, bits, block, scale_type, *, bias_type=None, zero_points=False, fp4=False):
        experts, rows, depth = shape
        blocks = -(-depth // block) if block else 1
        codes = rng.integers(0, 2**bits, (experts, rows, blocks, block or depth))
        self.codes = pack(codes.reshape(experts, rows, -1), bits)
        self.zero_points = self.global_scale = None
        if fp4:
            exponents = rng.integers(-7, -4, (experts, rows, blocks, 1))
            self.scales = (exponents[..., 0] + 127).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
            self.global_scale = rng.choice([1, 0.75], experts).astype(np.float32)
            values = E2M1[codes] * 2.0**exponents * self.global_scale[:, None, None, None]
        else:
            scales = rng.uniform(0.5, 1.5, codes.shape[:3]) * rng.choice([-1, 1], codes.shape[:3])
            scales = (scales * 3 / 2**bits / depth**0.5).astype(scale_type)
            zeros = np.full(scales.shape, 2 ** (bits - 1))
            if zero_points:
                zeros = rng.integers(0, 2**bits, scales.shape)
                self.zero_points = pack(zeros if block else zeros[..., 0], bits)
            self.scales = scales if block else scales[..., 0]
            values = (codes - zeros[..., None]) * scales[..., None].astype(np.float64)
        self.values = values.reshape(experts, rows, -1)[..., :depth]
        self.bias = rng.normal(0, 0.3, (experts, rows)).astype(bias_type) if bias_type else None

    def __call__(self, expert, rows):
        return rows @ self.values[expert].T + (0 if self.bias is None else self.bias[expert])


def make_matmul_model(weights, bits, block, level):
    _, rows, depth = weights.values.shape
    parts = [
        None if part is None else part[0]
        for part in (weights.scales, weights.zero_points, None, weights.bias)
    ]
    codes = weights.codes.reshape(rows, -1, block * bits // 8)
    attributes = {"N": rows, "K": depth, "bits": bits, "block_size": block, "accuracy_level": level}
    return build_single_node_model("MatMulNBits", [GraphInput("input"), codes, *parts], attributes)


@dataclass
class Case:
    hidden: int = 128
    inner: int = 64
    experts: int = 6
    k: int = 2
    bits: tuple = (4, 4, 4)
    block: int = 32
    scale_type: type = np.float32
    dtype: type = np.float32
    bias: bool = False
    zero_points: bool = False
    fp4: bool = False
    activation: Activation = field(default_factory=Activation)
    fusion: int = 1
    fc3: bool = False
    normalize: bool = True
    mixing: bool = False
    sparse_mixer: bool = False
    level: int = 0
    seed: int = 0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.fused = self.activation.gated and self.fusion > 0
        self.fc1 = self._projection(0, self.inner * (2 if self.fused else 1), self.hidden)
        self.fc2 = self._projection(1, self.hidden, self.inner)
        separate = self.fc3 or (self.activation.gated and not self.fused)
        self.third = self._projection(2, self.inner, self.hidden) if separate else None

    def _projection(self, index, rows, depth):
        return Projection(
            self.rng,
            (self.experts, rows, depth),
            self.bits[index],
            self.block,
            self.scale_type,
            bias_type=self.dtype if self.bias else None,
            zero_points=self.zero_points,
            fp4=self.fp4,
        )

    def inputs(self):
        projections = [self.fc1, self.fc2, self.third]
        return [
            GraphInput("input", self.dtype),
            GraphInput("logits", self.dtype),
            *(getattr(p, part, None) for p in projections for part in ("codes", "scales", "bias")),
            *(getattr(p, "zero_points", None) for p in projections),
            GraphInput("mixing", self.dtype) if self.mixing else None,
            self.fc1.global_scale,
            self.fc2.global_scale,
        ]

    def attributes(self):
        activation = self.activation
        attributes = {
            "k": self.k,
            "expert_weight_bits": self.bits[0],
            "activation_type": activation.kind,
            "activation_alpha": activation.alpha,
            "activation_beta": activation.beta,
            "swiglu_fusion": self.fusion if activation.gated else 0,
            "normalize_routing_weights": int(self.normalize),
            "use_sparse_mixer": int(self.sparse_mixer),
            "accuracy_level": self.level,
            "weights_prepacked": int(self.fp4),
            "quant_type": "fp4" if self.fp4 else "int",
        }
        optional = {
            "block_size": self.block,
            "swiglu_limit": activation.limit,
            "swiglu_limit_after_activation": int(activation.limit_after_activation),
            "fc2_expert_weight_bits": self.bits[1] != self.bits[0] and self.bits[1],
            "fc3_expert_weight_bits": self.third and self.bits[2] != self.bits[0] and self.bits[2],
        }
        return attributes | {name: value for name, value in optional.items() if value}

    def model(self, replace=None, **attributes):
        inputs = [(replace or {}).get(index, item) for index, item in enumerate(self.inputs())]
        return build_single_node_model("QMoE", inputs, self.attributes() | attributes)

    def feeds(self, tokens):
        shapes = {"input": self.hidden, "logits": self.experts} | (
            {"mixing": self.experts} if self.mixing else {}
        )
        feeds = {name: self.rng.normal(size=(tokens, size)) for name, size in shapes.items()}
        if self.mixing and self.normalize:
            feeds["mixing"] = np.abs(feeds["mixing"]) + 0.01
        if self.sparse_mixer:
            feeds["logits"] = 5 + 0.1 * feeds["logits"]
        return {name: value.astype(self.dtype) for name, value in feeds.items()}

    def expected(self, feeds):
        expert_indices, weights = reference.route(
            feeds["logits"],
            self.k,
            normalize=self.normalize,
            mixing=feeds.get("mixing"),
            sparse_mixer=self.sparse_mixer,
        )
        return reference.mix_experts(feeds["input"], expert_indices, weights, self._expert)

    def _expert(self, expert, rows):
        gate, up = self.fc1(expert, rows), self.third and self.third(expert, rows)
        if self.fused:
            gate, up = (gate[:, 0::2], gate[:, 1::2]) if self.fusion == 1 else np.split(gate, 2, axis=1)
        return self.fc2(expert, reference.activate(self.activation, gate, up))
