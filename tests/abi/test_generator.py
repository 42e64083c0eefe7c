"""What the generator makes of a new operator's header, and of comments that it cannot read."""

import inspect
import shutil

import pytest

pytest.importorskip("pycparser", reason="needs pycparser: run `scripts/setup.sh abi`")

from abi import HEADER, array_functions, torch_ops
from abi.fields import MarkingError
from abi.operators import read_families
from abi.parser import parse

NEW_OPERATOR = """
typedef struct stepfuse_shrink_forward_args {
  uint64_t struct_size;
  stepfuse_tensor x;      /* [..., width] float */
  stepfuse_tensor weight; /* optional [width] parameter */
  stepfuse_tensor y;      /* out, like x; may be x */
  stepfuse_tensor peak;   /* optional out [...] F32: for the backward pass */
  double cut;             /* default 0.5 */
} stepfuse_shrink_forward_args;

typedef struct stepfuse_shrink_backward_args {
  uint64_t struct_size;
  stepfuse_tensor dy;      /* [..., width] float */
  stepfuse_tensor x;       /* like dy; needed only for dweight */
  stepfuse_tensor peak;    /* [...] F32 */
  stepfuse_tensor dx;      /* optional out, like dy */
  stepfuse_tensor dweight; /* optional out [width] parameter */
  double cut;
} stepfuse_shrink_backward_args;
"""


def read_edited(folder, old, new):
    """The API and its families, after a change to softmax.h."""
    shutil.copytree(HEADER.parent, folder, dirs_exist_ok=True)
    header = folder / "stepfuse/softmax.h"
    header.write_text(header.read_text().replace(old, new))
    api = parse(folder / HEADER.name)
    return api, read_families(api, header.parent)


def test_a_new_operator_needs_only_its_header(tmp_path):
    include = '#include "core.h"\n'
    api, families = read_edited(tmp_path, include, include + NEW_OPERATOR)
    names = {}
    exec(array_functions.render(array_functions.read_functions(api, families)), names)

    def signature(name):
        given = inspect.signature(names[name])
        plain = [p.replace(annotation=p.empty) for p in given.parameters.values()]
        return str(inspect.Signature(plain))

    assert signature("shrink_forward") == "(x, weight=None, *, cut=0.5, out=None, peak=True)"
    assert signature("shrink_backward") == (
        "(dy, x, weight=None, *, peak, cut=0.5, dx=True, dweight=True)"
    )
    raw = " ".join(torch_ops.render(families).split())
    assert "def shrink_forward(x: Tensor, weight: Tensor | None, cut: float | None)" in raw
    assert "@backward_of(shrink_forward, gradients='x weight', only_for={'x': 'weight'}," in raw
    assert "dweight = empty_shaped(dy, weight_shape, weight_dtype, wanted[1])" in raw


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/* out, like x; may be x */", "/* like x */", "softmax_forward: no tensor's comment"),
        ("/* out, like x; may", "/* out, as x; may", 'y begins "out, as x", expected'),
        ("like x; may be x", "like x; can be x", 'y has the unknown clause "can be x"'),
        ("may be dy or y", "may be dy or z", "dx's comment names z, which is not a field"),
        ("may be dy or y", "may be scale", "dx may be scale, which is not an input"),
        ("default 1", "1 by default", 'scale has "1 by default", expected "default VALUE'),
        ("out, like x;", "out [..., depth] T;", "no input gives y its depth"),
        ("softmax_forward_args {\n", "softmax_forward_args { \n", "softmax_forward_args as usual"),
    ],
)
def test_names_a_comment_that_it_cannot_read(tmp_path, old, new, message):
    with pytest.raises(MarkingError, match=message):
        array_functions.render(array_functions.read_functions(*read_edited(tmp_path, old, new)))
