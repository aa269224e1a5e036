"""Indexing on the simulated device."""

from opconform.operators.simulated import Simulated

#: The CPU adds the values of repeated indices one by one in half precision.
SIMULATED = Simulated(
    widened=(
        *("index_put", "index_put_", "_index_put_impl_", "index_add", "index_add_"),
        *("scatter", "scatter_", "scatter_add", "scatter_add_", "embedding_dense_backward"),
    )
)
