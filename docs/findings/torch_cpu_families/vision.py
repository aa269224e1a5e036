"""The faults of torch's CPU kernels for `fold` and `unfold`."""

SNIPPETS = {
    "fold-sums-in-half": """
columns = torch.ones(1, 400, 400, dtype=torch.bfloat16)
print(F.fold(columns, 39, 20).max().item(), "expected", F.fold(columns.float(), 39, 20).max().item())
""",
}
