"""Every MoE family in transformers. Run this file to rewrite the table in docs/families.md."""

import re
from pathlib import Path

import transformers
from qmoe.custom_ops import InputError
from qmoe.export.graph import build_graphs
from qmoe.export.quantization.config import QuantizationConfig
from tiny_models import tiny_config
from transformers import CONFIG_MAPPING
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def _has_experts(family):
    directory = Path(transformers.__file__).parent / "models" / model_type_to_module_name(family)
    return any(
        re.search(r"class \w*(Experts|MoE|Moe)\w*\(nn", path.read_text())
        for path in directory.glob("modeling_*")
    )


FAMILIES = [
    family
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if _has_experts(family) and "text_config" not in CONFIG_MAPPING[family].sub_configs
]
REFUSED = {"doge", "inkling2_loop_text", "inkling2_text", "kolibri1_1"}
EXPORTED = [family for family in FAMILIES if family not in REFUSED]
# What has been tried outside these tests. docs/families.md explains the kinds and names the checkpoints.
EVIDENCE = {
    "real weights": "granitemoe",
    "published layout": "deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe_lite glm_moe_dsa gpt_oss kimi_linear "
    "minimax_m2 qwen3_5_moe_text qwen3_moe",
    "published config": "deepseek_v2 gemma4_text glm4_moe granitemoehybrid lfm2_moe llama4_text mixtral "
    "nemotron_h olmoe phimoe qwen2_moe qwen3_next",
}


def table():
    rows = [_row(family) for family in FAMILIES]
    exported = [row for row in rows if len(row) > 2]
    refused = [row for row in rows if len(row) == 2]
    return "\n".join(
        [
            f"{len(exported)} of the {len(rows)} families export.\n",
            _markdown(["Family", "Router", "States", "CPU kernels", "genai", "Evidence"], exported),
            f"These {len(refused)} are refused:\n",
            _markdown(["Family", "Because it uses"], refused),
        ]
    )


def _row(family):
    try:
        graphs = build_graphs(tiny_config(family), QuantizationConfig())
    except InputError as error:
        return [family, str(error.__cause__)]
    graph = graphs.models["model.onnx"].graph
    routers = {_router(node) for node in graph if node.op_type == "QMoE"}
    kinds = {
        re.sub(r"_\d+$", "", x.name.rpartition(".")[2]) for x in graph.inputs if x.name.startswith("past")
    }
    kernels = "qmoe" if graphs.needs_qmoe_kernels else "qmoe, ONNX Runtime"
    return [
        family,
        ", ".join(sorted(routers)),
        ", ".join(sorted(kinds)),
        kernels,
        "yes" * bool(graphs.genai_config),
        next((kind for kind, families in EVIDENCE.items() if family in families.split()), "tiny model"),
    ]


def _router(experts):
    scores = experts.inputs[1].producer()
    if scores.op_type == "GroupedTopK":
        return "GroupedTopK"
    return "as traced" if _follows_a_scatter(scores, steps=3) else "in QMoE"


def _follows_a_scatter(node, steps):
    """A traced router's choices are scattered into a score for each expert, and then take a logarithm."""
    earlier = node.predecessors() if steps else ()
    return node.op_type == "ScatterElements" or any(_follows_a_scatter(one, steps - 1) for one in earlier)


def _markdown(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
