"""Sums bfloat16 tensors over a back end that has no such type, in two bytes an element.

Each rank receives one slice of every rank's tensor and adds those in float32. Then all gather the
rounded sums. That sends the same bytes as a ring allreduce does.

It takes about two more buckets of memory. A bucket of up to 1 MiB goes as float32, in one message.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

import torch
from torch import Tensor

from harness.collectives.base import Pending


class Bfloat16Sums:
    """Works through the tensors in order, on a thread, so that only one has temporaries.

    The second message must leave without the caller, who may be waiting for a rank that needs it.
    """

    def __init__(
        self,
        ranks: int,
        all_to_all: Callable[[Tensor, list[int]], Tensor],
        all_gather: Callable[[Tensor], Tensor],
    ) -> None:
        """Both functions take and return bytes. `all_to_all` is told how many go to each rank."""
        self._ranks, self._all_to_all, self._all_gather = ranks, all_to_all, all_gather
        self._queue: SimpleQueue[_Sum | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, torch.Stream] = {}

    def start(self, flat: Tensor) -> Pending:
        if self._thread is None:
            # A daemon, or a rank whose peer has failed could not exit.
            self._thread = threading.Thread(target=self._serve, name="bfloat16 sums", daemon=True)
            self._thread.start()
        self._queue.put(job := _Sum(flat))
        return job

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while job := self._queue.get():
            try:
                self._run(job.tensors.pop(), job.ready)
            except BaseException as error:
                job.done.set_exception(error)
            else:
                job.done.set_result(None)

    def _run(self, flat: Tensor, ready: torch.Event | None) -> None:
        if ready is None:
            self._sum(flat)
            return
        # On the caller's stream, this would queue behind the rest of the backward pass.
        if (stream := self._streams.get(flat.device)) is None:
            stream = self._streams[flat.device] = torch.Stream(flat.device)
        torch.accelerator.set_device_index(flat.device)
        torch.accelerator.set_stream(stream)
        stream.wait_event(ready)
        self._sum(flat)
        stream.synchronize()

    def _sum(self, flat: Tensor) -> None:
        lengths = [piece.nbytes for piece in flat.tensor_split(self._ranks)]
        sums = self._all_gather(self._added(self._all_to_all(flat.view(torch.uint8), lengths)))
        with torch.inference_mode():  # in which `flat` may have been made
            flat.copy_(sums.view(torch.bfloat16))

    def _added(self, received: Tensor) -> Tensor:
        first, *others = received.view(torch.bfloat16).view(self._ranks, -1)
        total = first.float()
        for other in others:
            total += other
        return total.bfloat16().view(torch.uint8)


class _Sum(Pending):
    """One tensor's turn. By the time that it is done, nothing here refers to the tensor."""

    def __init__(self, flat: Tensor) -> None:
        self.tensors = [flat.data]  # whose version, which autograd checks, is its own
        self.done: Future[None] = Future()
        self.ready = None if flat.is_cpu else torch.Event(flat.device)
        if self.ready:
            self.ready.record(torch.accelerator.current_stream(flat.device))

    def wait(self) -> None:
        self.done.result()
