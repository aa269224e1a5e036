"""Runs torch_npu test files unchanged, for `opconform test`."""
