"""The references of the activations."""

from opconform.operators.activation import spec
from opconform.operators.activation.pointwise_bounds import Gelu, Hardswish, LeakyRelu, Relu, Silu, Softplus
from opconform.operators.activation.softmax_bounds import LogSoftmaxReference, SoftmaxReference

REFERENCES = [
    Relu(spec.RELU),
    LeakyRelu(spec.LEAKY_RELU),
    Gelu(spec.GELU),
    Silu(spec.SILU),
    Softplus(spec.SOFTPLUS),
    Hardswish(spec.HARDSWISH),
    SoftmaxReference(spec.SOFTMAX),
    LogSoftmaxReference(spec.LOG_SOFTMAX),
]
