"""`qmoe export FILE.onnx`, against the MoE operator's formula in NumPy."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
import torch
from graph_runs import count_operators, errors, load_rounded, open_exact_session, open_session
from onnx import helper, numpy_helper
from qmoe.custom_ops import InputError
from qmoe.export import export_model

EXPERTS, INNER = 4, 96


@dataclass
class Layer:
    """A float product, then a MoE node whose logits are an input of the graph."""

    attributes: dict = field(default_factory=dict)
    fc3: bool = False
    bias: bool = False
    hidden: int = 64
    dtype: type = np.float32
    opset: int = 14

    def __post_init__(self):
        random, rows = np.random.default_rng(0), INNER * (2 if self.attributes.get("swiglu_fusion") else 1)
        shapes = {"fc1": (EXPERTS, rows, self.hidden), "fc2": (EXPERTS, self.hidden, INNER)}
        shapes |= {"fc3": shapes["fc1"]} if self.fc3 else {}
        shapes |= {f"{name}_bias": shape[:2] for name, shape in shapes.items() if self.bias}
        shapes["dense"] = (self.hidden, self.hidden)
        self.weights = {
            name: (random.standard_normal(shape) / 8).astype(self.dtype) for name, shape in shapes.items()
        }

    def model(self):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        names = [name + suffix for name in ("fc1", "fc2", "fc3") for suffix in ("", "_bias")]
        inputs = ["projected", "logits", *(name if name in self.weights else "" for name in names)]
        nodes = [
            helper.make_node("MatMul", ["x", "dense"], ["projected"]),
            helper.make_node(
                "MoE", inputs, ["y"], "moe", domain="com.microsoft", **{"k": 2} | self.attributes
            ),
        ]
        x, y = (helper.make_tensor_value_info(name, kind, ["batch", "tokens", self.hidden]) for name in "xy")
        logits = helper.make_tensor_value_info("logits", kind, ["rows", EXPERTS])
        tensors = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(
            helper.make_graph(nodes, "layer", [x, logits], [y], tensors), opset_imports=opsets, ir_version=8
        )
        helper.set_model_props(model, {"owner": "someone"})
        return model

    def save(self, directory, external=True):
        onnx.save(
            self.model(),
            directory / "float.onnx",
            save_as_external_data=external,
            location="float.data",
            size_threshold=0,
        )
        return directory / "float.onnx"

    def expected(self, x, logits):
        rows = x.reshape(-1, self.hidden).astype(float) @ self.weights["dense"]
        scores = np.exp(logits.astype(float))
        kept = scores * (scores >= np.sort(scores)[:, -2:-1])
        shares = kept / (kept if self.attributes.get("normalize_routing_weights") else scores).sum(
            1, keepdims=True
        )
        return sum(shares[:, [e]] * self._expert(e, rows) for e in range(EXPERTS)).reshape(x.shape)

    def _expert(self, expert, rows):
        def project(name, values):
            return values @ self.weights[name][expert].T + (
                self.weights[f"{name}_bias"][expert] if self.bias else 0
            )

        get = self.attributes.get
        gate, up = project("fc1", rows), project("fc3", rows) if self.fc3 else 1
        if fusion := get("swiglu_fusion"):
            gate, up = (gate[:, 0::2], gate[:, 1::2]) if fusion == 1 else np.split(gate, 2, 1)
        if limit := get("swiglu_limit"):
            gate, up = gate.clip(max=limit), up.clip(-limit, limit)
        if get("activation_type", "relu") == "relu":
            return project("fc2", gate.clip(min=0))
        swish = gate / (1 + np.exp(-get("activation_alpha", 1) * gate))
        return project("fc2", swish * (up + get("activation_beta", 0)))

    def cases(self):
        """Random routes at several sizes, and then all tokens to each expert in turn."""
        random = np.random.default_rng(1)
        routes = [((1, 1), 0), ((1, 33), 0), ((3, 5), 0), *(((2, 3), 12 * row) for row in np.eye(EXPERTS))]
        for shape, push in routes:
            logits = random.standard_normal((shape[0] * shape[1], EXPERTS)) + push
            yield {
                "x": random.standard_normal((*shape, self.hidden)).astype(self.dtype),
                "logits": logits.astype(self.dtype),
            }


SWIGLU = {"activation_type": "swiglu", "normalize_routing_weights": 1}
CLAMPED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}
LAYERS = {
    "the defaults": {},
    "interleaved and clamped": {"attributes": SWIGLU | CLAMPED | {"swiglu_fusion": 1}, "bias": True},
    "two halves": {"attributes": SWIGLU | {"swiglu_fusion": 2}, "bias": True},
    "a third matrix": {"attributes": {"activation_type": "silu"}, "fc3": True, "bias": True},
    "a size that needs padding": {"hidden": 40, "opset": 18, "bias": True},
}


@pytest.mark.parametrize("kind", LAYERS)
def test_every_form_of_the_node_keeps_its_meaning(kind, tmp_path):
    layer, out = Layer(**LAYERS[kind]), tmp_path / "out"
    export_model(layer.save(tmp_path, external=kind != "two halves"), out)
    for path in tmp_path.glob("float.*"):
        path.unlink()
    counts = count_operators(out)
    assert counts["QMoE"] == 1 and "MoE" not in counts
    onnx.checker.check_model(out / "model.onnx")
    load_rounded({name: torch.from_numpy(array) for name, array in layer.weights.items()}, out)
    for provider in ("cpu", "qmoe"):
        session = open_exact_session(out, provider)
        assert session.get_modelmeta().custom_metadata_map["owner"] == "someone"
        for feeds in layer.cases():
            assert errors(session.run(["y"], feeds)[0], layer.expected(**feeds)).max() < 1e-4


def test_the_formula_is_that_of_onnx_runtimes_float_kernel(tmp_path):
    layer = Layer(**LAYERS["interleaved and clamped"])
    session = open_session(layer.save(tmp_path, external=False))
    for feeds in layer.cases():
        assert errors(session.run(None, feeds)[0], layer.expected(**feeds)).max() < 1e-4


def test_a_float16_file_stays_so_through_the_command(qmoe, tmp_path):
    layer, out = Layer({"activation_type": "swiglu", "swiglu_fusion": 1}, dtype=np.float16), tmp_path / "out"
    outcome = qmoe("export", layer.save(tmp_path), "-o", out, "--bits", 8, "--block-size", 32)
    assert outcome.status == 0, outcome.err
    assert "Cast" not in count_operators(out)
    for provider in ("cpu", "qmoe"):
        session = open_session(out / "model.onnx", provider)
        for feeds in layer.cases():
            assert errors(session.run(None, feeds)[0], layer.expected(**feeds)).max() < 0.03
    again = qmoe("export", out / "model.onnx", "-o", tmp_path / "again")
    assert again.status == 2 and "QMoE nodes already" in again.err


def save_model_without_experts(directory):
    model = Layer().model()
    del model.graph.node[1]
    model.graph.output[0].name = "projected"
    onnx.save(model, directory / "float.onnx")


def transposed(directory):
    layer = Layer()
    layer.weights["fc1"] = layer.weights["fc1"].transpose(0, 2, 1)
    layer.save(directory)


def save_non_finite_model(directory):
    layer = Layer()
    layer.weights["fc2"][1, 2, 3] = np.nan
    layer.save(directory)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (save_model_without_experts, "has no com.microsoft::MoE node"),
        (lambda directory: None, "Cannot read"),
        (
            lambda directory: (directory / "float.onnx").write_text("version https://git-lfs"),
            "not an ONNX model",
        ),
        (lambda directory: (directory / "float.onnx").touch(), "not an ONNX model"),
        (lambda directory: Layer().save(directory).with_suffix(".data").unlink(), "is missing"),
        (lambda directory: Layer().save(directory).with_suffix(".data").write_bytes(b"short"), "has 5 bytes"),
        (lambda directory: Layer({"use_sparse_mixer": 1}).save(directory), "sparse mixer"),
        (lambda directory: Layer(fc3=True).save(directory), "no form for relu"),
        (lambda directory: Layer(hidden=40).save(directory), "needs 18"),
        (transposed, r"fc1 has the shape \[4, 64, 96\]"),
        (save_non_finite_model, "fc2"),
    ],
)
def test_a_file_that_cannot_be_rewritten_is_told_why(write, message, tmp_path):
    write(tmp_path)
    with pytest.raises(InputError, match=message):
        export_model(tmp_path / "float.onnx", tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    "option", [{"dense_bits": 8}, {"overrides": ["head=8"]}, {"overrides": ["experts:7=8"]}]
)
def test_an_option_that_would_do_nothing_is_refused(option, tmp_path):
    with pytest.raises(InputError, match=r"dense-bits|override"):
        export_model(Layer().save(tmp_path), tmp_path / "out", **option)
