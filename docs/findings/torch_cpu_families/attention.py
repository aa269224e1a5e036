"""Faults of torch's CPU kernels for attention, shown with plain torch."""

SNIPPETS = {
    "causal-attention-scale-not-positive": """
q, k, v = torch.rand(3, 1, 1, 2, 4)
for scale in (-0.5, 0.0):
    first = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)[0, 0, 0]
    print(first, "expected", v[0, 0, 0])
""",
    "attention-nan-query-gives-zeros": """
q, k, v = torch.rand(3, 1, 1, 3, 4)
q[0, 0, 0, 0] = torch.nan
print(F.scaled_dot_product_attention(q, k, v)[0, 0, 0], "expected NaN")
""",
    "attention-gradient-summed-in-half": """
q, k = torch.zeros(1, 1, 200_000, 1).bfloat16(), torch.zeros(1, 1, 1, 1).bfloat16()
v = torch.ones_like(k, requires_grad=True)
F.scaled_dot_product_attention(q, k, v).sum().backward()
print(v.grad.item(), "expected about 200000")
""",
    "attention-takes-more-keys-than-values": """
q, k, v = torch.rand(1, 1, 2, 4), torch.rand(1, 1, 5, 4), torch.rand(1, 1, 3, 4)
print(F.scaled_dot_product_attention(q, k, v).shape, "expected an error")
""",
}
