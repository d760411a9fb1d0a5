"""What is done to a graph for CUDA leaves its results alone. `test_families.py` goes through each family."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from cuda_mock.cpu_decoding import FILE, IDS, measure_cuda_rewrite_error
from cuda_mock.cpu_device import define_residual_norms
from graph_runs import PARITY_TOLERANCE, errors, open_session, read_graph, run_graph
from qmoe.export import export_model
from qmoe.runtime.runners.gpu.graph import DeviceCapabilities, rewrite_for_device
from tiny_models import save_tiny_checkpoint

LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 13, "factor": 8.0}
LONGROPE |= {"short_factor": [1.0] * 16, "long_factor": np.linspace(1, 8, 16).tolist()}


@pytest.mark.parametrize(
    "rope", [LONGROPE, {"rope_type": "dynamic", "factor": 8.0}], ids=["longrope", "dynamic"]
)
def test_padding_does_not_count_for_a_rope_that_depends_on_the_length(tmp_path, rope):
    settings = {"rope_parameters": rope | {"rope_theta": 1e4}, "max_position_embeddings": 13}
    source = save_tiny_checkpoint("mixtral", tmp_path / "source", sliding_window=None, **settings)
    assert measure_cuda_rewrite_error(export_model(source, tmp_path / "export").folder) < PARITY_TOLERANCE


def test_a_directory_of_the_first_release():
    assert measure_cuda_rewrite_error(Path(__file__).parents[3] / "fixtures" / "format-1") < PARITY_TOLERANCE


def test_a_head_whose_rows_are_not_whole_tiles_is_cut_in_two(family_export):
    model = ir.from_proto(read_graph(family_export("olmoe"), FILE))
    rewrite_for_device(model, DeviceCapabilities(cuda=True))
    rows = [node.attributes["N"].as_int() for node in model.graph if node.op_type == "MatMulNBits"]
    assert sorted(rows[-2:]) == [3, 256]


def test_the_qmoe_librarys_nodes_get_the_right_inputs_and_settings(family_export):
    directory = family_export(
        "glm4_moe", n_group=4, topk_group=2, routed_scaling_factor=2.5, num_hidden_layers=3
    )
    model = ir.from_proto(read_graph(directory, FILE))
    rewrite_for_device(model, DeviceCapabilities(cuda=True, has_group_router=True, has_qmoe_kernels=True))
    assert define_residual_norms(model) >= 3
    fused, plain = (
        open_session(directory / FILE, "qmoe", x) for x in (ir.to_proto(model), read_graph(directory, FILE))
    )
    assert errors(run_graph(fused, IDS[:1, :8]), run_graph(plain, IDS[:1, :8])).max() < 0.01
