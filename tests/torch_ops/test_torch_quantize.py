"""ConvRot's quantisation, against its rotation as a matrix."""

import pytest
import torch

import stepfuse.torch as sf
from reference.inputs import Maker
from reference.quantize import ROTATION, conv_rot_dequantize, conv_rot_quantize
from torch_accuracy import assert_elements_close, assert_same
from torch_cases import all_dtypes


@all_dtypes
def test_quantize_has_the_definitions_bits(dtype, device):
    make = Maker(device, dtype)
    x = make.put((make.draw(2, 3, 512) * 8).round())  # whose rotation is exact in fp32
    results = sf.conv_rot_quantize(x)
    assert not results[1].requires_grad
    assert_same([t.cpu() for t in results], conv_rot_quantize(x.detach().cpu()))


@all_dtypes
def test_dequantize_rotates_back(dtype, device):
    make = Maker(device)
    q, scale = (make.indices(256, 2, 3, 512) - 128).to(torch.int8), make.positive(2, 3)
    x = sf.conv_rot_dequantize(q, scale, dtype)
    assert x.dtype == dtype
    q, scale = q.cpu().double(), scale.cpu()
    error_scale = conv_rot_dequantize(q.abs(), scale, rotation=ROTATION.abs())
    assert_elements_close(x, conv_rot_dequantize(q, scale), error_scale)


@pytest.mark.parametrize("rows", [0, 3])
def test_any_layout_and_no_rows(rows, device):
    x = Maker(device).normal(256, rows).detach().T
    q, scale = sf.conv_rot_quantize(x)
    assert_same([q, scale], sf.conv_rot_quantize(x.contiguous()))
    restored = sf.conv_rot_dequantize(q.T.contiguous().T, scale)
    assert ((restored - x).norm(dim=-1) <= 16 * scale / 2).all()  # half a step in each column
