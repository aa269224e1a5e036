import heapq
import itertools

import pytest

from opconform.cluster.dealer import LOSSES, Dealer, DealtBatch
from opconform.engine.cutoff import Cutoff
from opconform.engine.messages import Task
from opconform.language import parse_case

TASK = Task.of(parse_case("relu(f32[3])"))


def numbered(count):
    return [TASK._replace(origin=str(number)) for number in range(count)]


def batches(dealer, workers):
    while dealer.next_task():
        yield dealer.deal(workers)


@pytest.mark.parametrize("workers", [1, 4, 64])
@pytest.mark.parametrize("each", [3, 80, 2000])
def test_workers_end_together_after_few_batches(workers, each):
    tasks, ends = numbered(workers * each), [0] * workers
    dealt = list(batches(Dealer(tasks, Cutoff()), workers))
    for batch in dealt:
        heapq.heapreplace(ends, ends[0] + len(batch.tasks))
    assert [task for batch in dealt for task in batch.tasks] == tasks
    assert max(ends) - min(ends) <= 1
    assert len(dealt) <= 25 * workers


def test_an_endless_source_is_dealt_and_a_large_case_goes_alone():
    source = itertools.cycle([*numbered(30), TASK._replace(large=True)])
    dealt = list(itertools.islice(batches(Dealer(source, Cutoff()), 2), 20))
    assert {len(batch.tasks) for batch in dealt if any(task.large for task in batch.tasks)} == {1}
    assert max(len(batch.tasks) for batch in dealt) == 30


def test_an_operator_that_is_held_back_gets_no_turn():
    cutoff = Cutoff()
    dealer = Dealer([TASK._replace(op=op) for op in ["a", "b"] * 50], cutoff)
    dealer.take_back(next(batches(dealer, 1)))
    cutoff.held_back.add("a")
    assert [task.op for batch in batches(dealer, 1) for task in batch.tasks] == ["b"] * 50


def test_only_the_case_that_brings_workers_down_is_blamed():
    dealer, finished, blamed = Dealer([], Cutoff()), [], []
    dealer.take_back(DealtBatch(numbered(3)))
    for batch in batches(dealer, 1):
        if any(task.origin == "1" for task in batch.tasks):
            blamed += dealer.lost(batch)
        else:
            finished += [task.origin for task in batch.tasks]
    assert finished == ["0", "2"]
    assert [(each.origin, each.reason) for each in blamed] == [("1", f"{LOSSES} Dask workers were lost while it ran")]
