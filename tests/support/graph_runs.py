"""Drive an exported graph by its public contract alone, and compare it with eager transformers."""

import itertools
import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import torch
from qmoe.custom_ops import create_session
from qmoe.export.dequantized import ExportedWeights
from qmoe.export.manifest import read_manifest
from qmoe.export.plan import expand_parameter_name
from qmoe.export.verification.exact import make_exact
from qmoe.export.verification.weights import get_quantized_bits
from transformers import AutoModelForCausalLM

PARITY_TOLERANCE = 1e-4  # float32 rounding leaves about 1e-6
ROUNDING_TOLERANCE = 0.1  # int8 activations leave about 0.03 on the same routes, fp16 ones less
ROW_TOLERANCE = 0.25  # at 4 bits, which move a row of weights by about 0.09; each further bit halves it
GRAPH_FILES = ("model.onnx", "model_fp16.onnx")
LENGTH = 24  # past every shrunken window, chunk and trained length
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_session(path, provider="cpu", edited=None):
    """A session on a graph's file, or on an `edited` copy of that graph."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if edited:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
    model = edited.SerializeToString() if edited else path
    if provider == "qmoe":
        return create_session(model, options)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def make_exact_graph(directory, file="model.onnx"):
    """The graph with float32 activations for its int8 or float16 ones, so that only its wiring can differ."""
    model = read_graph(directory, file)
    make_exact(model)
    return model


def open_exact_session(directory, provider="cpu", file="model.onnx"):
    return open_session(directory / file, provider, make_exact_graph(directory, file))


def make_exact_copy(directory, copy):
    """An export that `load` runs with float32 activations."""
    shutil.copytree(directory, copy)
    (copy / "model.onnx").write_bytes(make_exact_graph(directory).SerializeToString())
    return copy


def read_graph(directory, file="model.onnx"):
    return onnx.load(directory / file, load_external_data=False)


def count_operators(directory, file="model.onnx"):
    return Counter(node.op_type for node in read_graph(directory, file).graph.node)


def load_eager_model(checkpoint, export=None):
    """With `export`, the model computes with that export's dequantized weights."""
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    if export:
        load_rounded(model.state_dict(), export)
    return model.eval()


def load_rounded(state, export):
    """Overwrite the original's tensors with the export's, having checked that rounding is all that differs.

    Without the check, a reference would repeat whatever the export had put in the wrong place.
    """
    exported = ExportedWeights.open(export)
    for name, bits in get_quantized_bits(read_manifest(export).plan).items():
        rounded = exported.read(name)
        tensors = [state[member] for member in expand_parameter_name(name, len(rounded))]
        original = torch.stack(tensors).reshape(rounded.shape)
        is_mismatched = (rounded - original).norm(dim=-1) > ROW_TOLERANCE / 2 ** (bits - 4) * original.norm(
            dim=-1
        )
        assert not is_mismatched.any(), (
            f"{name} is not the original's at {is_mismatched.nonzero()[0].tolist()}"
        )
        for tensor, values in zip(tensors, rounded.reshape(len(tensors), -1), strict=True):
            tensor.copy_(values.reshape(tensor.shape))


def empty_states(session, batch):
    return {
        x.name: np.zeros([batch, *(n if isinstance(n, int) else 0 for n in x.shape[1:])], _TYPES[x.type])
        for x in session.get_inputs()
        if x.name.startswith("past_key_values.")
    }


def run_steps(session, ids, mask=None, ends=None, outputs=("logits",), more_inputs=None):
    """Feed the columns up to each of `ends` in turn. Gives each run's `outputs`, by name."""
    mask = np.ones_like(ids) if mask is None else mask
    states, results = empty_states(session, len(ids)), []
    presents = [name.replace("past_key_values", "present") for name in states]
    for step, (start, end) in enumerate(itertools.pairwise([0, *(ends or [ids.shape[1]])])):
        feeds = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end], **states}
        values = session.run([*outputs, *presents], feeds | (more_inputs[step] if more_inputs else {}))
        results.append(dict(zip(outputs, values[: len(outputs)], strict=True)))
        states = dict(zip(states, values[len(outputs) :], strict=True))
    return results


def run_graph(session, ids, mask=None, ends=None, more_inputs=None):
    """Logits for every position, feeding the columns up to each of `ends` in turn."""
    steps = run_steps(session, ids, mask, ends, more_inputs=more_inputs)
    return np.concatenate([step["logits"] for step in steps], 1)


@torch.no_grad()
def run_eager(model, row, ends=None):
    """One unpadded row. With `ends` it goes through transformers' cache, as length-dependent RoPE needs."""
    row = torch.as_tensor(row)[None]
    model(row[:, :1], use_cache=False)  # dynamic RoPE remembers the longest row until it sees a short one
    if not ends:
        return model(row, use_cache=False).logits[0].numpy()
    cache, chunks = None, []
    for start, end in itertools.pairwise([0, *ends]):
        output = model(row[:, start:end], cache=cache, use_cache=True)
        cache = output.cache
        chunks.append(output.logits[0])
    return torch.cat(chunks).numpy()


def errors(actual, expected):
    """For each position, relative to the size of its logits."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def random_ids(batch, length=LENGTH, seed=0):
    return np.random.default_rng(seed).integers(3, 256, (batch, length))


def scenarios():
    """For each way of feeding a graph: the mask, and the columns at which a run ends."""
    full, prompt = np.ones((3, LENGTH), np.int64), LENGTH - 5
    left, right = full.copy(), full.copy()
    left[1, :7], left[2, : prompt - 1] = 0, 0
    right[0, 10:prompt], right[2, 1:prompt], right[1, -3:-1] = 0, 0, 0
    then_decode = list(range(prompt, LENGTH + 1))
    return {
        "prefill": (full[:2], [LENGTH]),
        "decode": (full[:2], list(range(1, LENGTH + 1))),
        "chunked prefill": (full[:1], [2, 9, 10, LENGTH]),
        "left padding": (left, then_decode),
        "right padding": (right, then_decode),
    }


def expected_logits(model, scenario, cached_reference=False):
    """Transformers' logits for the real tokens of a scenario, one row after the other."""
    mask, ends = scenarios()[scenario]
    rows = []
    for row, real in zip(random_ids(len(mask)), mask.astype(bool), strict=True):
        row_ends = sorted({int(real[:end].sum()) for end in ends}) if cached_reference else None
        rows.append(run_eager(model, row[real], row_ends))
    return np.concatenate(rows)


def measure_parity_error(session, scenario, expected):
    """The largest error of any real token."""
    mask, ends = scenarios()[scenario]
    return errors(run_graph(session, random_ids(len(mask)), mask, ends)[mask.astype(bool)], expected).max()


def measure_parity_errors(sessions, model, cached_reference=False):
    """For each scenario and each of the named sessions."""
    parity_errors = {}
    for scenario in scenarios():
        expected = expected_logits(model, scenario, cached_reference)
        parity_errors |= {
            (scenario, name): measure_parity_error(session, scenario, expected)
            for name, session in sessions.items()
        }
    return parity_errors
