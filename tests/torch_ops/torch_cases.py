"""Marks that run a test on the operators' cases, or in each dtype."""

import pytest
import torch

from reference import CASES, PLAIN

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

plain_cases = pytest.mark.parametrize("case", PLAIN, ids=str)
all_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
all_dtypes = pytest.mark.parametrize("dtype", _DTYPES.values(), ids=_DTYPES)
