"""The faults of torch's CPU kernels for products of matrices."""

SNIPPETS = {
    "addmm-without-terms-rounds-beta": """
c, a, b = torch.full((1, 1), 3.0).half(), torch.ones(1, 0).half(), torch.ones(0, 1).half()
print(torch.addmm(c, a, b, beta=0.3).item(), "expected", (c * 0.3).item())
""",
    "baddbmm-without-alpha-ignores-beta": """
x, one = torch.ones(1, 65535, 1).bfloat16(), torch.ones(1, 1, 1).bfloat16()
print(torch.baddbmm(x, x, one, beta=0.5, alpha=0).unique(), "expected 0.5; it needs bfloat16 instructions")
""",
    "folded-matmul-refuses-strided-out": """
torch.matmul(torch.ones(2, 3, 4), torch.ones(4, 5), out=torch.empty(2, 5, 3).mT)
""",
    "vector-matmul-resizes-out": """
memory = torch.zeros(6)
torch.matmul(torch.ones(2), torch.ones(2, 3), out=memory[::2])
print(memory.tolist(), "expected", [2.0, 0.0] * 3)
""",
}
