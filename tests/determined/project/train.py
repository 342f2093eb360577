"""Trains `Classifier` as const.yaml does, through the Trainer."""

import argparse
import logging

import determined as det
import model_def
from determined import pytorch

if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format=det.LOG_FORMAT)
    parser = argparse.ArgumentParser()
    parser.add_argument("--batches", type=int, required=True)
    info = det.get_cluster_info()
    with pytorch.init(hparams=info.trial.hparams) as context:
        pytorch.Trainer(model_def.Classifier(context), context).fit(
            max_length=pytorch.Batch(parser.parse_args().batches),
            validation_period=pytorch.Epoch(1),
            checkpoint_period=pytorch.Batch([9]),
            reporting_period=pytorch.Batch(4),
            checkpoint_policy="none",
            latest_checkpoint=info.latest_checkpoint,
        )
