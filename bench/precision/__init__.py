"""Measures what each precision costs in accuracy, on pretrained models and real text."""

from peers.setups import QUANTIZED_TRAINERS

UNQUANTISED = "unquantised"
# Of the blocks' GEMMs. All but the first are also the names of the trainer's flags.
PRECISIONS = (UNQUANTISED, *QUANTIZED_TRAINERS.values())
