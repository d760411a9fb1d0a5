"""Switch Transformers and NLLB-MoE, driven by optimum's names alone."""

import copy
import itertools

import numpy as np
import pytest
import torch
from checking.encoder_models import CAPACITY, EXPERTS, make_tiny_task_model, reference, save
from graph_runs import PARITY_TOLERANCE, empty_states, errors, make_exact_graph, open_session, random_ids
from qmoe.custom_ops import InputError
from qmoe.export import estimate_export, export_model
from qmoe.export.graph import build_graphs
from qmoe.export.graph.forwards import seq2seq
from qmoe.export.manifest import read_manifest
from qmoe.export.quantization.config import QuantizationConfig
from transformers import NllbMoeForConditionalGeneration
from transformers.modeling_outputs import MoEModelOutput

CLASSES = {
    "switch_transformers": "SwitchTransformersForConditionalGeneration",
    "nllb-moe": "NllbMoeForConditionalGeneration",
}
FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")


@pytest.fixture(scope="module", params=CLASSES)
def exported(request, tmp_path_factory):
    """The export's directory, and transformers' model with its rounded weights."""
    directory, name = tmp_path_factory.mktemp("seq2seq"), CLASSES[request.param]
    export_model(save(make_tiny_task_model(request.param, name), directory / "source"), directory / "out")
    return directory / "out", reference(directory / "source", name, directory / "out")


def open_graphs(export, provider, router_bias=None):
    """`router_bias` replaces every router's."""
    sessions = []
    for file in FILES:
        graph = make_exact_graph(export, file)
        for tensor in graph.graph.initializer:
            if router_bias is not None and tensor.name.endswith("router.classifier.bias"):
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
                tensor.raw_data = router_bias.numpy().tobytes()
        sessions.append(open_session(export / file, provider, graph))
    return sessions


@torch.no_grad()
def check(sessions, model, mask, ends):
    encoder, decoder = sessions
    ids = np.where(mask, random_ids(*mask.shape), model.config.pad_token_id)
    targets = random_ids(len(ids), ends[-1], seed=1)
    (hidden,) = encoder.run(["last_hidden_state"], {"input_ids": ids, "attention_mask": mask})
    # The reference encodes each row without its padding, which must not use up an expert's capacity.
    encoded = MoEModelOutput(last_hidden_state=torch.ones(hidden.shape))
    for row, is_real in enumerate(mask > 0):
        encoded[0][row, is_real] = model.get_encoder()(torch.tensor(ids[row, is_real])[None])[0][0]
    assert errors(hidden, encoded[0].numpy())[mask > 0].max() < PARITY_TOLERANCE

    states, cache = empty_states(decoder, len(ids)), None
    source = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
    for start, end in itertools.pairwise([0, *ends]):
        chunk = targets[:, start:end]
        logits, *presents = decoder.run(None, {"input_ids": chunk} | source | states)
        output = model(
            None,
            torch.tensor(mask),
            torch.tensor(chunk),
            encoder_outputs=encoded,
            cache=cache,
            use_cache=True,
        )
        assert errors(logits, output.logits.numpy()).max() < PARITY_TOLERANCE
        states, cache = dict(zip(states, presents, strict=True)), output.cache


def make_padded_mask():
    mask = np.ones((3, 20), np.int64)
    mask[1, 7:], mask[2, :4] = 0, 0
    return mask


@pytest.mark.parametrize("provider", ["cpu", "qmoe"])
def test_several_sizes_match_with_and_without_the_cache(exported, provider):
    """The long ones pass the capacity, the largest relative distance and the table of positions."""
    export, model = exported
    sessions = open_graphs(export, provider)
    check(sessions, model, np.ones((1, 1), np.int64), [1, 2, 3])
    check(sessions, model, np.ones((1, 40), np.int64), [30])
    check(sessions, model, make_padded_mask(), [1, 2, 15, 16])


@pytest.mark.parametrize("expert", range(EXPERTS))
def test_every_expert_in_turn(exported, expert):
    export, model = exported[0], copy.deepcopy(exported[1])
    bias = 12.0 * torch.eye(EXPERTS)[expert]
    for name, module in model.named_modules():
        if name.endswith("router.classifier"):
            module.bias.data = bias
    for provider in ("cpu", "qmoe"):
        check(open_graphs(export, provider, bias), model, make_padded_mask(), [CAPACITY + 3, CAPACITY + 4])


def test_the_caches_are_named_and_ordered_as_optimum_expects(exported):
    decoder = open_graphs(exported[0], "cpu")[1]
    names = [".".join(name) for name in itertools.product("01", ("decoder", "encoder"), ("key", "value"))]
    assert [x.name for x in decoder.get_inputs()][3:] == [f"past_key_values.{name}" for name in names]
    assert [x.name for x in decoder.get_outputs()] == ["logits", *(f"present.{name}" for name in names)]


def test_a_dry_run_and_inspect_know_the_two_graphs(exported, qmoe):
    export, _ = exported
    estimate = estimate_export(export.with_name("source"))
    assert (estimate.experts, estimate.output_bytes) == (EXPERTS, read_manifest(export).plan.size)
    assert '"qmoe_nodes": 2' in qmoe("inspect", export, "--json").out
    assert "not a chat model" in qmoe("run", export, "Hello").err


def test_transformers_still_needs_its_nllb_loop_repaired(tmp_path):
    """When this fails, the repair and its note can go."""
    make_tiny_task_model("nllb-moe", CLASSES["nllb-moe"]).save_pretrained(tmp_path)
    block, used = NllbMoeForConditionalGeneration.from_pretrained(tmp_path).model.encoder.layers[1].ffn, set()
    for name, expert in block.experts.items():
        expert.register_forward_hook(lambda *_, name=name: used.add(name))
    block(torch.randn(1, 200, 96))
    assert used == {"expert_0", "expert_1"}


@pytest.mark.parametrize(
    "field", [{"moe_eval_capacity_token_fraction": 0.5}, {"second_expert_policy": "random"}]
)
def test_routing_that_the_graph_would_not_follow_is_refused(field, tmp_path):
    save(make_tiny_task_model("nllb-moe", CLASSES["nllb-moe"], **field), tmp_path)
    with pytest.raises(InputError, match=next(iter(field))):
        estimate_export(tmp_path)


def test_a_capacity_that_no_probe_reaches_stays_in_the_graph():
    config = make_tiny_task_model(
        "switch_transformers", CLASSES["switch_transformers"], expert_capacity=200
    ).config
    for model in build_graphs(config, QuantizationConfig()).models.values():
        assert "CumSum" in {node.op_type for node in model.graph}


def test_the_self_check_sees_a_capacity_that_is_not_applied(tmp_path, monkeypatch):
    save(make_tiny_task_model("switch_transformers", CLASSES["switch_transformers"]), tmp_path)
    monkeypatch.setattr(seq2seq, "compute_cumulative_sum", lambda x: x)
    with pytest.raises(InputError, match="failed its self-check"):
        estimate_export(tmp_path)
