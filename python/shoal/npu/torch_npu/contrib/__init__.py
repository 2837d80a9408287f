"""Additions to torch_npu that a program must import by name."""
