"""Starts and ends Horovod itself."""

import determined as det
import horovod.torch as hvd
import torch

hvd.init()
with det.core.init(distributed=det.core.DistributedContext.from_horovod(hvd)) as core:
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum)
    core.train.report_validation_metrics(1, {"error": total})
hvd.shutdown()
