"""Times stepfuse beside its peers, in one run on one card: kernels, the linear loss, and the step
in full training and with LoRA.

Every contender has a process of its own. All of them compile at once, and then take the device
one at a time. `python -m peers.report` turns the JSON into tables and a chart.
"""
