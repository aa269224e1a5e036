"""The references of the pooling operators."""

from opconform.operators.pool.average_bounds import AvgPoolReference
from opconform.operators.pool.lp_bounds import LpPoolReference
from opconform.operators.pool.lp_spec import LP_POOLS
from opconform.operators.pool.max_bounds import MaxPoolReference
from opconform.operators.pool.spec import POOLS
from opconform.operators.pool.unpool_bounds import MaxUnpoolReference
from opconform.operators.pool.unpool_spec import MAX_UNPOOLS

REFERENCES = [
    *((MaxPoolReference if operator.is_max else AvgPoolReference)(operator) for operator in POOLS),
    *map(LpPoolReference, LP_POOLS),
    *map(MaxUnpoolReference, MAX_UNPOOLS),
]
