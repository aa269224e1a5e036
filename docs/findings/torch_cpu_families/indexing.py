"""Faults of torch's CPU kernels for indexing, shown with plain torch."""

SNIPPETS = {
    "repeated-indices-summed-in-half": """
index, ones = torch.zeros(1000, dtype=torch.int64), torch.ones(1000).bfloat16()
print("index_add", ones.new_zeros(1).index_add(0, index, ones).tolist(), "expected 1000")
print("index_put", ones.new_zeros(1).index_put((index,), ones, accumulate=True).tolist(), "expected 1000")
""",
    "lookup-gradient-summed-in-half": """
index, table = torch.zeros(1000, dtype=torch.int64), torch.ones(1, 1).bfloat16().requires_grad_()
for name, rows in (
    ("embedding", F.embedding(index, table)),
    ("index", table[index]),
    ("index_select", table[:, 0].index_select(0, index)),
):
    print(name, torch.autograd.grad(rows.sum(), table)[0].tolist(), "expected 1000")
""",
}
