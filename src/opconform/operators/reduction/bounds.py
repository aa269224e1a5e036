"""The references of the reductions, scans and sorts."""

from opconform.operators.reduction import spec
from opconform.operators.reduction.moment_bounds import ConvertingReference, LogSumExp, VarianceErrors, norm_errors
from opconform.operators.reduction.order_bounds import Exactly, Extreme, OrderReference, Ranking
from opconform.operators.reduction.slices import AlongReference
from opconform.operators.reduction.sum_bounds import Mean, RunningSum, Sum, SumReference

REFERENCES = [
    SumReference(spec.SUM, Sum),
    SumReference(spec.MEAN, Mean),
    SumReference(spec.CUMSUM, RunningSum),
    AlongReference(spec.VAR, VarianceErrors),
    AlongReference(spec.VECTOR_NORM, norm_errors),
    ConvertingReference(spec.LOGSUMEXP, LogSumExp),
    *(AlongReference(operator, Exactly) for operator in (spec.ARGMAX, spec.ARGMIN, spec.ANY, spec.ALL)),
    *(OrderReference(operator, Extreme) for operator in (spec.AMAX, spec.AMIN)),
    *(OrderReference(operator, Ranking) for operator in (spec.TOPK, spec.SORT, spec.ARGSORT)),
]
