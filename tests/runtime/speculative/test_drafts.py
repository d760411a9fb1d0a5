from qmoe.runtime.speculative.cost_model import CostModel, GpuCostModel
from qmoe.runtime.speculative.ngram import DraftToken, NgramProposer

LIKELY, UNLIKELY = [DraftToken(1, 0.95)] * 20, [DraftToken(1, 0.3)] * 20


def test_the_proposer_follows_the_longest_match_and_learns_its_probabilities():
    proposer = NgramProposer([1, 2, 3, 4, 5, 9, 3, 7, 8, 1, 2])
    proposer.append_token(3)
    assert [draft.token for draft in proposer.propose_tokens(3)] == [4, 5, 9]
    repeating = NgramProposer([5, 6])
    repeating.append_token(5)
    assert [draft.token for draft in repeating.propose_tokens(5)] == [6, 5, 6, 5, 6]
    prior = next(repeating.propose_tokens(1)).acceptance_probability
    for token in range(10, 40):
        repeating.append_token(token), repeating.append_token(5)
    assert next(repeating.propose_tokens(1)).acceptance_probability < prior / 4


def test_draft_length_follows_the_probability_and_the_measured_cost():
    costs, gpu_costs = CostModel(), GpuCostModel()
    assert len(costs.select_draft(LIKELY, 1, False)) > 8
    assert (
        0 < len(costs.select_batch_draft(LIKELY, 8, False)) < len(costs.select_batch_draft(LIKELY, 2, False))
    )
    assert costs.select_draft(UNLIKELY, 1, False) == costs.select_batch_draft(UNLIKELY, 2, False) == []
    for token_count in [1, 2, 4, 8, 16, 21] * 9:  # a machine on which a longer pass is no more efficient
        costs.record_pass(token_count, token_count), gpu_costs.record_pass(token_count, token_count)
    assert costs.select_draft(LIKELY, 1, False) == costs.select_batch_draft(LIKELY, 2, False) == []
    assert gpu_costs.select_draft(LIKELY, 1, False) == GpuCostModel().select_draft(LIKELY, 1, False) != []
