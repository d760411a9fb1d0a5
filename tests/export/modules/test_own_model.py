"""A user's own model, with `Experts` in it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_runs import PARITY_TOLERANCE, count_operators, errors, load_rounded, open_exact_session
from qmoe.custom_ops import InputError
from qmoe.export import Experts, export_module

PAGE = Path(__file__).parents[3] / "docs" / "pytorch.md"


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[-1], example := {})
    model, x = example["model"], example["x"]
    counts = count_operators(tmp_path / "mixture")
    assert (counts["QMoE"], counts["Equal"]) == (1, 0)  # Equal belongs to the lowering for signed weights
    assert errors(example["y"] - x.numpy(), (model(x) - x).detach().numpy()).max() < 0.05
    assert model.training


class Classifier(torch.nn.Module):
    """Mixes positions, has sizes that no block divides, and routes with sigmoids."""

    def __init__(self):
        super().__init__()
        self.convolution, self.dropout = torch.nn.Conv1d(3, 40, 3), torch.nn.Dropout()
        self.routers = torch.nn.ModuleList(torch.nn.Linear(40, 5) for _ in range(2))
        self.layers = torch.nn.ModuleList(Experts(5, 40, 24) for _ in range(2))

    def forward(self, signal):
        x = self.dropout(self.convolution(signal).mT)
        for router, experts in zip(self.routers, self.layers, strict=True):
            weights, indices = router(x).sigmoid().topk(3)
            x = experts(x, indices, weights)
        return x.mean(1)


def test_any_model_around_the_experts_exports_for_other_sizes(tmp_path):
    torch.manual_seed(0)
    model = Classifier()
    export_module(model, [torch.randn(2, 3, 9)], tmp_path, dynamic_shapes=[{0: "batch", 2: "length"}])
    load_rounded(model.eval().state_dict(), tmp_path)
    signal = torch.randn(3, 3, 20)
    for provider in ("cpu", "qmoe"):
        (found,) = open_exact_session(tmp_path, provider).run(None, {"signal": signal.numpy()})
        assert errors(found, model(signal).detach().numpy()).max() < PARITY_TOLERANCE


class LogitWeightedMixture(torch.nn.Module):
    """Uses the router's logits as weights, so the input determines their sign."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = torch.nn.Linear(40, 5, bias=False), Experts(5, 40, 24)

    def forward(self, x):
        weights, indices = self.router(x).topk(3)
        return self.experts(x, indices, weights)


@torch.no_grad()
def test_negative_routing_weights_are_applied(tmp_path):
    torch.manual_seed(0)
    model, x = LogitWeightedMixture(), torch.randn(3, 7, 40)
    model.router.weight.abs_()
    export_module(model, [torch.rand(2, 3, 40)], tmp_path, dynamic_shapes=[{0: "batch", 1: "tokens"}])
    load_rounded(model.state_dict(), tmp_path)
    assert (model.router(x).topk(3).values < 0).any()
    for provider in ("cpu", "qmoe"):
        (actual,) = open_exact_session(tmp_path, provider).run(None, {"x": x.numpy()})
        assert errors(actual, model(x).numpy()).max() < PARITY_TOLERANCE


def test_experts_compute_swiglu_and_train():
    experts, x = Experts(3, 4, 2), torch.randn(4)
    y = experts(x, torch.tensor([2]), torch.tensor([0.5]))
    gate, up = (experts.gate_up_proj[2] @ x).split(2)
    assert torch.allclose(y, 0.5 * experts.down_proj[2] @ (gate * gate.sigmoid() * up), atol=1e-6)
    y.sum().backward()
    assert np.flatnonzero(experts.down_proj.grad.abs().sum((1, 2))).tolist() == [2]


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(InputError, match="no experts"):
        export_module(torch.nn.Linear(2, 2), [torch.zeros(2)], tmp_path / "out")
    with pytest.raises(InputError, match="not float32"):
        export_module(Classifier().bfloat16(), [torch.zeros(2, 3, 9)], tmp_path / "out")
    assert not (tmp_path / "out").exists()
