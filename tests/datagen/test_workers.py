import math
import os
import signal
import time
from functools import partial

import numpy as np
import pytest

from data_cards import PrefkitError
from data_cards.format.folders import check_label_name
from datagen.evaluation import Trial, evaluation_pool, play_trials
from datagen.workers import Job, ThisWorker, WorkerPool


def test_results_come_back_in_order_and_workers_end_with_the_pool():
    with WorkerPool(2) as pool:
        assert pool.map([Job(str(n), math.factorial, (n,)) for n in range(6)]) == [1, 1, 2, 6, 24, 120]
        pids = pool.map([Job("pid", os.getpid, ()), Job("pid", os.getpid, ())])
    assert len(set(pids)) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_crashed_worker_is_reported_by_name():
    with WorkerPool(1) as pool, pytest.raises(PrefkitError, match=r"Worker 1 .* SIGKILL on train-00007"):
        pool.map([Job("train-00007", signal.raise_signal, (signal.SIGKILL,))])


def test_a_users_mistake_in_a_worker_keeps_its_message():
    with WorkerPool(1) as pool, pytest.raises(PrefkitError, match=r"^'\.\.' cannot name"):
        pool.map([Job("job", check_label_name, ("..",))])


@pytest.mark.slow
def test_a_worker_evaluates_in_its_own_process_and_counts_what_children_count():
    to_the_goal = partial(np.dot, 5 * (np.eye(4, 39, k=36) - np.eye(4, 39)))
    trials = [Trial("metaworld", task, to_the_goal, range(3), {}) for task in ("reach", "pick-place")]
    with evaluation_pool("metaworld") as pool:
        own = pool.map([Job("the pool", evaluation_pool, ("metaworld",))])[0]
        assert isinstance(own, ThisWorker)
        counts = pool.map([Job("the count", play_trials, (trials, own))])[0]
        assert counts == play_trials(trials, pool) == [[(True, None)] * 3, [(False, None)] * 3]


@pytest.mark.slow
def test_a_pool_that_failed_gives_the_next_call_its_own_results():
    with WorkerPool(2) as pool:
        with pytest.raises(RuntimeError, match=r"(?s)the root.*ValueError"):
            pool.map([Job("the root", math.sqrt, (-1,)), Job("a wait", time.sleep, (2,))])
        assert pool.map([Job(str(n), math.factorial, (n,)) for n in (3, 4)]) == [6, 24]
