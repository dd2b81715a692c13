import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import until

from convert.workers.supervisor import Dispatcher


def test_the_last_to_wait_is_served_first_and_closing_frees_the_rest():
    dispatcher, takers = Dispatcher(), []
    with ThreadPoolExecutor(3) as threads:
        for _ in range(3):
            takers.append(threads.submit(dispatcher.take))
            until(lambda: len(dispatcher._idle) == len(takers))
        found_idle = [dispatcher.put("first"), dispatcher.put("second")]
        dispatcher.close()
    assert found_idle == [True, True]
    assert [taker.result() for taker in takers] == [None, "second", "first"]
    assert dispatcher.take() is None


def test_items_that_find_no_taker_keep_their_order():
    dispatcher = Dispatcher()
    assert [dispatcher.put(item) for item in "abc"] == [False] * 3
    assert [dispatcher.take(wait=False) for _ in range(4)] == ["a", "b", "c", None]


def test_a_busy_worker_leaves_a_batch_for_each_of_the_others():
    dispatcher = Dispatcher(workers=3)
    for item in "abc":
        dispatcher.put(item)
    assert [dispatcher.take(wait=False, for_later=True) for _ in range(2)] == ["a", None]
    assert [dispatcher.take(), dispatcher.take()] == ["b", "c"]


@pytest.mark.parametrize("seed", range(5))
def test_each_item_is_taken_exactly_once(seed):
    dispatcher, taken = Dispatcher(), []

    def take(chance):
        while not dispatcher.closed:
            if (item := dispatcher.take(wait=chance.random() < 0.8)) is not None:
                taken.append(item)

    with ThreadPoolExecutor(8) as threads:
        for number in range(8):
            threads.submit(take, random.Random(8 * seed + number))
        for item in range(3000):
            dispatcher.put(item)
        try:
            until(lambda: len(taken) >= 3000, 20)
        finally:
            dispatcher.close()
    assert sorted(taken) == list(range(3000))
