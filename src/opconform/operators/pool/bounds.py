"""The references of the pooling operators."""

from opconform.operators.pool.average_bounds import AvgPoolReference
from opconform.operators.pool.max_bounds import MaxPoolReference
from opconform.operators.pool.spec import OPERATORS

REFERENCES = [(MaxPoolReference if operator.is_max else AvgPoolReference)(operator) for operator in OPERATORS]
