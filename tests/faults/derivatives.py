import torch


def second_derivatives(kernel, args):
    """The gradients of a weighted sum of the first gradients: by the incoming gradient, then by each tensor."""

    def waves(like):
        return torch.arange(like.numel()).sin().reshape(like.shape).to(like.dtype)

    leaves = {key: value.detach().requires_grad_() for key, value in args.items() if torch.is_tensor(value)}
    result = kernel(**{**args, **leaves})
    output = result[0] if isinstance(result, tuple) else result
    incoming = waves(output).requires_grad_()
    first = torch.autograd.grad(output, list(leaves.values()), incoming, create_graph=True)
    total = sum((each * waves(each)).sum() for each in first)
    return torch.autograd.grad(total, [incoming, *leaves.values()], materialize_grads=True)
