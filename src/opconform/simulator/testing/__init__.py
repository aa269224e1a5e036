"""What the stand-in publishes as `torch_npu.testing`."""
