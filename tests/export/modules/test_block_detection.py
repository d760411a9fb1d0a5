"""`export_module` on models that know nothing of qmoe."""

import copy
from functools import partial

import pytest
import torch
from graph_runs import (
    PARITY_TOLERANCE,
    count_operators,
    errors,
    load_rounded,
    open_exact_session,
    open_session,
)
from looping_blocks import (
    BiasedBlock,
    CappedBlock,
    GatedExpert,
    LoopingBlock,
    PlainExpert,
    SharedExpertBlock,
    make_switch_block,
)
from qmoe.custom_ops import InputError
from qmoe.export import export_module
from tiny_models import tiny_model
from torch import nn

SHAPES = ((1, 1), (1, 40), (3, 7))
DYNAMIC = {"dynamic_shapes": [{0: "batch", 1: "tokens"}]}


class Residual(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        y = self.block(x)
        return x + (y[0] if isinstance(y, tuple) else y)


class RowsOnly(LoopingBlock):
    """Takes a matrix of tokens, and nothing else."""

    def forward(self, rows):
        _, _ = rows.shape
        return super().forward(rows[None])[0]


class Flattening(Residual):
    def forward(self, x):
        return x + self.block(x.flatten(0, 1)).view_as(x)


class SideBySide(nn.ModuleDict):
    def forward(self, x):
        return tuple(model(x) - x for model in self.values())


def get_block_kinds():
    return SideBySide(
        {
            "softmax": Residual(LoopingBlock()),
            "shared": Residual(SharedExpertBlock(expert=partial(GatedExpert, bias=True))),
            "biased": Residual(BiasedBlock(expert=PlainExpert)),
            "rows": Flattening(RowsOnly()),
            "switch": Residual(make_switch_block()),
        }
    )


@pytest.mark.slow
@torch.no_grad()
def test_looping_blocks_match_at_any_size_and_for_every_expert(tmp_path):
    torch.manual_seed(0)
    model, x = get_block_kinds(), torch.randn(2, 9, 64)
    before = model(x)
    export_module(model, (x,), tmp_path, **DYNAMIC)
    torch.testing.assert_close(model(x), before, rtol=0, atol=0)
    assert count_operators(tmp_path)["QMoE"] == len(model)
    assert "MatMulNBits" not in count_operators(tmp_path)

    load_rounded(model.eval().state_dict(), tmp_path)
    # A token along a router's row goes to that expert. Nine of them overfill one of Switch's.
    routers = [
        weight for name, weight in model.named_parameters() if name.endswith((".gate.weight", "fier.weight"))
    ]
    forcing = 20 * torch.cat(routers)[:, None].repeat(1, 9, 1)
    assert not model(forcing)[-1][:, 5:].any() and model(forcing)[-1][:, :5].all()
    for provider in ("cpu", "qmoe"):
        session = open_exact_session(tmp_path, provider)
        for x in (forcing, *(torch.randn(*shape, 64) for shape in SHAPES)):
            for name, actual, expected in zip(
                model, session.run(None, {"x": x.numpy()}), model(x), strict=True
            ):
                torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-4, atol=1e-5, msg=name)


class Tagger(nn.Module):
    """An embedding that is tied to the head, PyTorch's own attention, and a block from transformers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 128), nn.Linear(128, 50)
        self.head.weight = self.embedding.weight
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
        self.layers = nn.ModuleList([Residual(tiny_model("gpt_oss").model.layers[0].mlp)])
        self.layers.append(Residual(LoopingBlock(128, count=32)))

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(self.layers[1](self.layers[0](x)))


@pytest.mark.slow
@torch.no_grad()
def test_options_quantize_the_other_matrices_but_not_the_routers(tmp_path):
    torch.manual_seed(0)
    model = Tagger().eval()
    export_module(model, [torch.randint(50, (2, 5))], tmp_path, dense_bits=8, **DYNAMIC)
    counts = count_operators(tmp_path)
    assert (counts["QMoE"], counts["MatMulNBits"], counts["GatherBlockQuantized"]) == (2, 3, 1)
    router = model.layers[1].block.gate.weight.clone()
    load_rounded(model.state_dict(), tmp_path)
    assert model.layers[1].block.gate.weight.equal(router)
    for provider in ("cpu", "qmoe"):
        session = open_exact_session(tmp_path, provider)
        for ids in (torch.randint(50, shape) for shape in SHAPES):
            assert (
                errors(session.run(None, {"ids": ids.numpy()})[0], model(ids).numpy()).max()
                < PARITY_TOLERANCE
            )


@torch.no_grad()
def test_the_exact_gelu_is_exported_in_its_tanh_form(tmp_path):
    torch.manual_seed(0)
    block, x = LoopingBlock(expert=partial(GatedExpert, activation=nn.GELU())), torch.randn(1, 9, 64)
    path = export_module(block, [x], tmp_path, bits=8)
    assert (
        errors(open_session(path, "qmoe").run(None, {"hidden_states": x.numpy()})[0], block(x).numpy()).max()
        < 0.03
    )


class Masked(LoopingBlock):
    def forward(self, hidden_states, mask=None):
        return super().forward(hidden_states) * (1 if mask is None else mask)


class Masking(Residual):
    def forward(self, x):
        return self.block(x, x[..., :1] > 0)


class SkipsLargeTokens(LoopingBlock):
    def forward(self, hidden_states):
        return super().forward(hidden_states) * (hidden_states.abs().amax(-1, keepdim=True) < 9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Residual(CappedBlock()), "drops tokens past a capacity"),
        (
            lambda: Residual(LoopingBlock(expert=partial(GatedExpert, activation=nn.Tanh()))),
            "lacks the activ",
        ),
        (lambda: Masking(Masked()), "more than hidden states"),
        (lambda: Residual(SkipsLargeTokens()), "On the example inputs"),
    ],
)
def test_a_block_that_would_come_out_wrong_is_refused(make, message, tmp_path):
    torch.manual_seed(0)
    model, x = make(), 10 * torch.randn(2, 9, 64)
    block_copy = copy.deepcopy(model)
    with pytest.raises(InputError, match=f"Cannot export block. .*{message}"):
        export_module(model, [x], tmp_path / "out")
    assert model(x).equal(block_copy(x)) and not list(tmp_path.iterdir())
