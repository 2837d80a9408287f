"""What torch_npu's own tests import: `testcase`, `common_utils` and `common_distributed`."""
