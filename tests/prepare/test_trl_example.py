"""examples/trl, on a real checkpoint."""

import re

from preparing import REPOSITORY
from real_model import SMALL_MODEL, available_model, run_blocks


def test_it_trains_an_adapter_and_prints_what_the_docs_show(tmp_path):
    available_model([SMALL_MODEL])
    script = str(REPOSITORY / "examples/trl/train.py")
    (printed,) = run_blocks([("python", f"import runpy; runpy.run_path({script!r})")], tmp_path)
    page = (REPOSITORY / "docs/huggingface.md").read_text(encoding="utf-8")
    (report,) = re.findall(r"^```text\n(.*?)^```", page, re.S | re.M)
    assert printed.endswith(report)
    assert (tmp_path / "runs/trl/adapter_model.safetensors").exists()
