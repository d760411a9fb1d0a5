import runpy

import pytest
import torch
from qmoe.custom_ops import InputError
from qmoe.custom_ops.torch import internals
from transformers import core_model_loading


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_name_that_a_new_version_lacks_is_reported_with_that_version(monkeypatch):
    monkeypatch.delattr(core_model_loading, "rename_source_key")
    with pytest.raises(InputError, match=r"transformers 5\.\d+.* lacks .*rename_source_key"):
        runpy.run_module(internals.__name__)


def test_an_attribute_that_a_new_version_lacks_is_named():
    with pytest.raises(InputError, match="Linear has no _apply_gate"):
        internals.apply_gate(torch.nn.Linear(1, 1), torch.zeros(2))
