"""Puts stepfuse's kernels into one loaded Hugging Face model, of any family."""

from stepfuse.hf._patch import patch, unpatch
from stepfuse.hf._report import Report

__all__ = ["Report", "patch", "unpatch"]
