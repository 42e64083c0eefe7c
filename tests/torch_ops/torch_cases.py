"""The operators' cases. A new operator's plain case gets every test that takes `plain_cases`."""

import pytest

import torch_layer_cases
import torch_loss_cases
from torch_accuracy import DTYPES

PLAIN = torch_layer_cases.PLAIN + torch_loss_cases.PLAIN
ALL = PLAIN + torch_layer_cases.OPTIONS + torch_loss_cases.OPTIONS
CASES = {case.name: case for case in ALL}

plain_cases = pytest.mark.parametrize("case", PLAIN, ids=str)
all_cases = pytest.mark.parametrize("case", ALL, ids=str)
all_dtypes = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
