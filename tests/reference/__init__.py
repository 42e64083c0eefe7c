"""Each operator in plain PyTorch, with the cases on which it is tested and benchmarked.

A reference has the name and the arguments of its function in `stepfuse.torch`. The tests run it
in float64. `python -m peers` times it in bf16, eager and compiled, so an option that is left at
its default must cost no kernel.

Each family lists:

- PLAIN: one case for each operator, which gets every generic test;
- VARIANTS: cases with other options, which are checked for accuracy;
- BENCHMARKS: cases at the sizes of real models.
"""

from reference import attention, lora, loss, mlp, norm, optimizer, quantize, rope, tensor

_FAMILIES = [norm, mlp, rope, attention, loss, tensor, optimizer, quantize, lora]

PLAIN = [case for family in _FAMILIES for case in getattr(family, "PLAIN", [])]
VARIANTS = [case for family in _FAMILIES for case in getattr(family, "VARIANTS", [])]
CASES = {case.name: case for case in PLAIN + VARIANTS}
BENCHMARKS = {each.name: each for family in _FAMILIES for each in getattr(family, "BENCHMARKS", [])}
