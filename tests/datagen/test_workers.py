import math
import os
import signal

import pytest

from data_cards import PrefkitError
from data_cards.names import check_label_name
from datagen.jobs import Job
from datagen.workers import WorkerPool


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
