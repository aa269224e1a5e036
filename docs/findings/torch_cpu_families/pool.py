"""Faults of torch's unpooling, shown with plain torch."""

SNIPPETS = {
    "unpool-backward-refuses-transposed-indices": """
x = torch.rand(1, 1, 2, 2, requires_grad=True)
F.max_unpool2d(x, torch.tensor([[[[0, 8], [2, 10]]]]).mT, 2).sum().backward()
""",
}
