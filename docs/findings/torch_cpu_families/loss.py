"""Faults of torch's CPU kernels for the losses. `docs/findings/torch_cpu.py` runs them."""

SNIPPETS = {
    "nll-loss-channels-last-backward-raises": """
x = torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
F.nll_loss(x, torch.zeros(2, 2, 2, dtype=torch.long)).backward()
""",
    "nll-loss-mean-overflows-float16": """
x, target = torch.full((10000, 2), -7.0, dtype=torch.float16), torch.zeros(10000, dtype=torch.long)
print(F.nll_loss(x, target).item(), "should be 7.0")
""",
    "cross-entropy-softmax-sum-in-half": """
x, target = torch.tensor([[0.0, 9.0]], dtype=torch.float16), torch.tensor([1])
print(F.cross_entropy(x, target).item(), "should be", F.cross_entropy(x.double(), target).half().item())
""",
    "mse-loss-gradient-underflows-float16": """
x = torch.full((100000,), 0.001, dtype=torch.float16, requires_grad=True)
F.mse_loss(x, torch.zeros_like(x)).backward(torch.tensor(32768.0, dtype=torch.float16))
print(x.grad[0].item(), "should be", 2 * x[0].item() * 32768 / 100000)
""",
}
