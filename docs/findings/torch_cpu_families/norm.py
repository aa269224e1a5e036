"""Faults of torch's CPU kernels for batch norm and instance norm. `docs/findings/torch_cpu.py` runs them."""

SNIPPETS = {
    "instance-norm-channels-last-gradient": """
x, g = torch.randn(1, 2, 2, 2, requires_grad=True), torch.randn(1, 2, 2, 2)
gradients = [
    torch.autograd.grad(F.instance_norm(x), x, g.contiguous(memory_format=each))[0]
    for each in (torch.contiguous_format, torch.channels_last)
]
print("the gradient's layout changes the result by", (gradients[0] - gradients[1]).abs().max().item())
""",
    "batch-norm-strided-running-variance-gradient": """
x, variance = torch.ones(1, 2, requires_grad=True), torch.tensor([1.0, 100.0, 4.0])[::2]
F.batch_norm(x, torch.zeros(2), variance, eps=0).backward(torch.ones(1, 2))
print(x.grad.tolist(), "should be [[1.0, 0.5]]")
""",
    "batch-norm-statistics-in-half": """
x = torch.tensor([[256.0], [258.0], [258.0]], dtype=torch.bfloat16)
print(F.batch_norm(x, None, None, training=True).flatten().tolist(), "should be about [-1.41, 0.71, 0.71]")
""",
    "batch-norm-second-derivative-needs-a-weight": """
x, bias = torch.randn(3, 2, requires_grad=True), torch.zeros(2, requires_grad=True)
y = F.batch_norm(x, None, None, None, bias, training=True)
first = torch.autograd.grad(y, (x, bias), torch.randn(3, 2, requires_grad=True), create_graph=True)
(first[0].square().sum() + first[1].sum()).backward()
""",
}
