"""Its error is its trial's number, so that each trial of a search is worse than those before."""

import determined as det

info = det.get_cluster_info()
error = float(info.trial.trial_id)
with det.core.init() as core:
    if error == info.user_data.get("invalid"):
        raise det.InvalidHP("it is unlucky")
    if info.user_data.get("operations"):
        for operation in core.searcher.operations():
            core.train.report_training_metrics(10 * operation.length, {"length": operation.length})
            operation.report_completed(error)
    else:
        for pages in range(1, 100):  # Only the searcher ends this.
            best = core.train.get_experiment_best_validation() or 0
            metrics = {"error": error, "pages": pages, "best": best}
            core.train.report_validation_metrics(10 * pages, metrics)
            if core.preempt.should_preempt():
                break
