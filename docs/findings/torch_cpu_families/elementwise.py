"""The faults of torch's elementwise CPU kernels, shown with plain torch. `../torch_cpu.py` runs them."""

SNIPPETS = {
    "half-add-rounds-alphas-product": """
a, b = torch.full((67,), -56000.0).half(), torch.full((67,), 36000.0).half()
y = torch.add(a, b, alpha=2)
print("first element", y[0].item(), "and last", y[-1].item(), "; both should be 16000")
""",
    "half-rsqrt-rounds-twice": """
x = torch.linspace(0.05, 4, 2000).half()[::2]
print((x.rsqrt() != x.double().rsqrt().half()).sum().item(), "of 1000 results are not the nearest half")
""",
    "bfloat16-pow-rounds-twice": """
x = torch.tensor([1.0625], dtype=torch.bfloat16)
print(x.pow(-2).item(), "should be", x.double().pow(-2).bfloat16().item())
""",
    "half-floor-division-rounds-twice": """
a, b = torch.linspace(100, 300, 1000).half(), torch.full((1000,), 0.07).half()
print((a // b != (a.double() // b.double()).half()).sum().item(), "of 1000 results are not the nearest half")
""",
    "half-erf-loses-small-values": """
x = torch.full((64,), 1e-8, dtype=torch.bfloat16)
print(x.erf()[0].item(), "should be", x.float().erf()[0].item())
""",
    "addcmul-gradient-wraps-an-integer-factor": """
w = torch.ones(1, requires_grad=True)
torch.addcmul(torch.zeros(1), torch.tensor([3], dtype=torch.uint8), w, value=-1).backward()
print(w.grad.item(), "should be -3")
""",
    "clamp-gradient-raises-on-broadcast": """
x = torch.zeros((), requires_grad=True)
low, high = -torch.ones(3), torch.ones((), requires_grad=True)
torch.clamp(x, low, high).sum().backward()
""",
    "pow-gradient-asserts-on-a-boolean-base": """
torch.pow(True, torch.ones(1, requires_grad=True)).backward()
""",
    "integer-division-overflow-crash": """
torch.div(torch.tensor([-(2**63)]), torch.tensor([-1]), rounding_mode="trunc")
""",
}
