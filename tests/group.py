"""Ranks that stay up between tests, so that each test runs its own case without a launch."""

import queue
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch

from harness.launch.ranks import launch
from harness.torch_internals import tree_map_only
from tests.jobs import run_job


class Group:
    """Runs one function after another. One that fails costs a new launch, and no other's result."""

    def __init__(self, placement, preload=(), env=()):
        self.name = placement.backend if placement.ranks > 1 else "single"
        self.size, self.device = placement.ranks, placement.device
        self._arguments = placement, preload, dict(env)
        self._launch = self._fault = None

    def run(self, function):
        """What `function(collectives)` returns, by rank."""
        current, self._launch = self._launch or self._start(), None
        try:
            results = current.run(function)
        except BaseException:  # pytest's time limit too, after which an answer may still come.
            current.stop()
            raise
        self._launch = current
        return results

    def train(self, trial, config, folder=None):
        """`run_job`'s results by rank, with what the trial found moved to the CPU."""

        def work(collectives):
            result = run_job(collectives, trial, config, folder)
            if not isinstance(result, str):
                result.found = tree_map_only(torch.Tensor, torch.Tensor.cpu, result.found)
            return result

        return self.run(work)

    def close(self):
        if self._launch:
            self._launch.stop().result()

    def _start(self):
        """Ranks that cannot even sum are not started again for every test."""
        if self._fault:
            pytest.fail(self._fault, pytrace=False)
        try:
            started = _Launch(*self._arguments)
            started.run(lambda c: c.allreduce(torch.ones(1, device=c.device)))
        except Exception as error:
            self._fault = f"The ranks did not start: {error}"
            raise
        return started


class _Launch:
    def __init__(self, placement, preload, env):
        self._functions, self._results = queue.Queue(), queue.Queue()
        pool = ThreadPoolExecutor(1)
        self._end = pool.submit(
            launch, _serve, placement, on_event=self._next, preload=preload, env=env
        )
        self._end.add_done_callback(lambda _: self._results.put(None))
        pool.shutdown(wait=False)

    def run(self, function):
        self._functions.put(cloudpickle.dumps(function))
        return self._results.get() or self._end.result()

    def stop(self):
        self._functions.put(None)
        return self._end

    def _next(self, results):
        if results is not None:
            self._results.put(results)
        return self._functions.get()


def _serve(collectives, link):
    results = None
    while work := collectives.broadcast_object(collectives.rank == 0 and link.ask(results)):
        results = collectives.gather_object(cloudpickle.loads(work)(collectives))
