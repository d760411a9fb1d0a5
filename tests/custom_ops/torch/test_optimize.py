import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from looping_blocks import (
    BiasedBlock,
    CappedBlock,
    GatedExpert,
    LoopingBlock,
    PlainExpert,
    SharedExpertBlock,
    TopKGateBlock,
    make_switch_block,
)
from qmoe.custom_ops import InputError
from qmoe.custom_ops.torch import optimize
from tiny_models import normalize_attention_scores, tiny_model
from torch import nn

BLOCKS = {
    "softmax": LoopingBlock,
    "shared expert": SharedExpertBlock,
    "biased sigmoid": BiasedBlock,
    "choosing router": TopKGateBlock,
    "ungated": partial(LoopingBlock, expert=PlainExpert),
    "geglu with biases": partial(
        LoopingBlock, expert=partial(GatedExpert, bias=True, activation=nn.GELU("tanh"))
    ),
    "square experts": partial(LoopingBlock, width=64),
    "one expert a token": partial(LoopingBlock, top_k=1),
}
# Plain, transposed with biases and a clamp, ungated, and GeGLU.
FAMILIES = ["qwen3_moe", "gpt_oss", "nemotron_h", "gemma4_text"]
PROMPT = torch.arange(3, 23)[None]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(1)


def relative_error(actual, expected):
    actual, expected = (output[0] if isinstance(output, tuple) else output for output in (actual, expected))
    return float(((actual - expected).norm() / expected.norm()).detach())


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_loop_keeps_its_result_and_no_longer_calls_its_experts(kind):
    block, tokens = BLOCKS[kind](), torch.randn(3, 11, 64)
    expected = block(tokens)
    old_expert = weakref.ref(block.experts[0])

    assert optimize(block) is block

    gc.collect()
    assert old_expert() is None
    torch.testing.assert_close(block(tokens), expected)


def test_a_bfloat16_loop_keeps_its_result():
    block, tokens = LoopingBlock().bfloat16(), torch.randn(2, 40, 64).bfloat16()
    expected = block(tokens)
    assert relative_error(optimize(block)(tokens), expected) < 0.01


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize(("bits", "low", "high"), [(8, 0.001, 0.03), (4, 0.02, 0.16)])
def test_a_quantized_loop_is_as_close_as_its_bits_allow(kind, bits, low, high):
    block, tokens = BLOCKS[kind](), torch.randn(3, 11, 64)
    expected = block(tokens)
    assert low < relative_error(optimize(block, bits)(tokens), expected) < high


def test_float_experts_still_train_and_save_under_their_old_names():
    original, tokens = SharedExpertBlock(), torch.randn(2, 9, 64)
    block = optimize(copy.deepcopy(original))
    for model in (original, block):
        model(tokens)[0].square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    torch.testing.assert_close(dict(block.state_dict()), dict(original.state_dict()))
    other = SharedExpertBlock()
    block.load_state_dict(other.state_dict())
    torch.testing.assert_close(block(tokens), other(tokens))


def test_a_copy_of_an_optimized_block_uses_its_own_weights():
    block, tokens = optimize(LoopingBlock()), torch.randn(1, 5, 64)
    block_copy = copy.deepcopy(block)
    block_copy.experts.down_proj.data *= 2
    torch.testing.assert_close(block_copy(tokens), 2 * block(tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models_generate_the_same_tokens(family):
    model = tiny_model(family)
    expected = model.generate(PROMPT, max_new_tokens=6, do_sample=False)
    assert optimize(model).generate(PROMPT, max_new_tokens=6, do_sample=False).equal(expected)


def force_first_routes(experts):
    """Later passes take the first one's experts and routing weights, so that rounding flips no near tie."""
    routes = []

    def force(_, arguments):
        routes.append([value.detach() for value in arguments[1:]])
        return (arguments[0], *routes[0])

    return experts.register_forward_pre_hook(force)


@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_transformers_models_free_their_experts_and_generate(family):
    model = normalize_attention_scores(tiny_model(family))
    hooks = [
        force_first_routes(module) for name, module in model.named_modules() if name.endswith(".experts")
    ]
    expected = model(PROMPT).logits.detach()
    stacks = [weakref.ref(weight) for name, weight in model.named_parameters() if name.endswith("down_proj")]

    optimize(model, bits=8)

    gc.collect()
    assert stacks and all(stack() is None for stack in stacks)
    errors = (model(PROMPT).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.max() < 0.03
    for hook in hooks:
        hook.remove()
    assert model.generate(PROMPT, max_new_tokens=4, min_new_tokens=4).shape == (1, 24)


def test_gradients_and_saving_are_clear_errors_once_quantized():
    block = optimize(LoopingBlock(), bits=4)
    output = block(torch.randn(1, 4, 64))
    with pytest.raises(InputError, match="Gradients cannot pass"):
        output.sum().backward()
    with pytest.raises(InputError, match="no float weights to save"):
        block.state_dict()


def test_a_model_with_no_experts_is_refused():
    with pytest.raises(InputError, match="no MoE block"):
        optimize(nn.Sequential(nn.Linear(8, 8), nn.ModuleList(GatedExpert(8, 8) for _ in range(3))))


class SquaredWeightsBlock(LoopingBlock):
    def select_experts(self, tokens):
        routing_weights, expert_indices = super().select_experts(tokens)
        return routing_weights**2, expert_indices


class ResidualExpert(GatedExpert):
    def forward(self, tokens):
        return tokens + super().forward(tokens)


def make_block_with_one_different_expert():
    block = LoopingBlock()
    block.experts[5].activation = nn.Tanh()
    return block


@pytest.mark.parametrize(
    "make",
    [SquaredWeightsBlock, partial(LoopingBlock, expert=ResidualExpert), make_block_with_one_different_expert],
)
def test_a_block_that_computes_something_else_is_refused_and_unchanged(make):
    model, tokens = nn.Sequential(make()), torch.randn(1, 7, 64)
    expected = model(tokens)
    with pytest.raises(InputError, match="Cannot optimize 0"):
        optimize(model)
    assert model(tokens).equal(expected)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_failure_in_the_last_block_leaves_the_model_unchanged(bits):
    blocks = [tiny_model("qwen3_moe").model.layers[0].mlp, LoopingBlock(128), SquaredWeightsBlock(128)]
    model, tokens = nn.Sequential(*blocks), torch.randn(1, 7, 128)
    expected, parameter_ids = model(tokens), list(map(id, model.parameters()))
    with pytest.raises(InputError, match="Cannot optimize 2"):
        optimize(model, bits)
    assert list(map(id, model.parameters())) == parameter_ids
    assert not any("forward" in vars(module) for module in model.modules())
    assert model(tokens).equal(expected)


def test_an_activation_that_the_kernel_lacks_is_refused():
    with pytest.raises(InputError, match="lacks its activation"):
        optimize(LoopingBlock(expert=partial(GatedExpert, activation=nn.Tanh())), bits=8)


def test_the_probe_catches_a_wrong_layout():
    model = tiny_model("qwen3_moe")
    model.model.layers[0].mlp.experts.is_concatenated = False
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.experts.*is off by"):
        optimize(model, bits=4)


@pytest.mark.parametrize("build", [LoopingBlock, lambda: tiny_model("qwen3_moe").model.layers[0].mlp])
def test_pickling_keeps_float_experts_and_refuses_quantized_ones(build):
    block, tokens = optimize(build()), torch.randn(1, 5, 64 if build is LoopingBlock else 128)
    assert relative_error(pickle.loads(pickle.dumps(block))(tokens), block(tokens)) == 0
    with pytest.raises(InputError, match="qmoe export"):
        pickle.dumps(optimize(build(), 8))


def test_a_routers_capacity_is_kept_and_a_loops_is_refused():
    original, tokens = make_switch_block(capacity=3), torch.randn(2, 30, 64)
    block = optimize(copy.deepcopy(original))
    assert not original(tokens)[:, -1].any()
    torch.testing.assert_close(block(tokens), original(tokens))
    torch.testing.assert_close(dict(block.state_dict()), dict(original.state_dict()))
    with pytest.raises(InputError, match="past a capacity"):
        optimize(CappedBlock())
