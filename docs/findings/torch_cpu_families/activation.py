"""Faults of torch's CPU kernels for the activations."""

SNIPPETS = {
    "gelu-out-ignores-strides": """
x, out = torch.tensor([[1.0, 2, 3], [4, 5, 6]]), torch.empty(3, 2).t()
print(F.gelu(x, out=out).tolist(), "expected", F.gelu(x).tolist())
""",
    "gelu-of-infinity": """
print(F.gelu(torch.full((3,), torch.inf)), "expected inf; it needs AVX-512")
print(F.gelu(torch.full((3,), 1e-39).bfloat16()), "expected 5.5e-40; it needs bfloat16 instructions")
""",
    "half-log-softmax-sum-overflows": """
print(F.log_softmax(torch.zeros(70001).half(), 0)[0], "expected -11.156")
""",
    "half-softmax-rounds-twice": """
x = (torch.randn(64, 7, 3) * 2).half()
for function, rows in ((F.softmax, x), (F.log_softmax, x[..., 0])):
    share = (function(rows, 1) != function(rows.float(), 1).half()).float().mean()
    print(f"{function.__name__}: {share:.0%} differ from the float32 result rounded once")
""",
}
