"""The pieces of the optimizer step. AdamW's reference is `torch.optim.AdamW`."""

from reference.case import Case
from reference.inputs import ROWS, normal


def sum_squares(input):
    return input.square().sum()


PLAIN = [Case(sum_squares, input=normal(ROWS, 9))]
