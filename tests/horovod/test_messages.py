"""What cannot be exact is told, with a remedy that a script can follow."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F

from harness.errors import HarnessError
from tests.horovod.scripts import batches, distributed, network, sgd, train
from tests.jobs import ROOT


def wrapped(hvd, **options):
    model = network(hvd)
    return model, distributed(hvd, sgd(model), model, **options)


def adasum(hvd):
    wrapped(hvd, op=hvd.Adasum)


def process_set(hvd):
    hvd.ProcessSet([0, 1])


def dynamic_process_sets(hvd):
    hvd.init(process_sets="dynamic")


def elastic(hvd):
    hvd.elastic.run(train)


def own_compressor(hvd):
    wrapped(hvd, compression=type("TopK", (), {}))


def no_passes(hvd):
    wrapped(hvd, backward_passes_per_step=0)


def parameters_without_names(hvd):
    model = network(hvd)
    hvd.DistributedOptimizer(sgd(model), model.parameters())


def no_such_root(hvd):
    hvd.broadcast_optimizer_state(wrapped(hvd)[1], root_rank=3)


def local_sgd(hvd):
    model, optimizer = wrapped(hvd, backward_passes_per_step=4)
    with optimizer.skip_synchronize():
        train(hvd, model, optimizer)


def step_in_a_hook(hvd):
    model, optimizer = wrapped(hvd)
    model[0].bias.register_hook(lambda _: optimizer.step())
    train(hvd, model, optimizer)


def a_further_pass_on_one_rank(hvd):
    model, optimizer = wrapped(hvd)
    for x, _ in batches(hvd, 1 + (hvd.rank() == 1)):
        model(x).sum().backward()
    optimizer.step()


def zeroed_on_one_rank(hvd):
    model, optimizer = wrapped(hvd)
    model(next(batches(hvd))[0]).sum().backward()
    if hvd.rank() == 1:
        optimizer.zero_grad()
    optimizer.step()


def a_collective_on_one_rank(hvd):
    model, optimizer = wrapped(hvd)
    model(next(batches(hvd))[0]).sum().backward()
    if hvd.rank() == 0:
        hvd.allreduce(torch.ones(1))
    optimizer.step()


def a_group_added_on_one_rank(hvd):
    model, optimizer = wrapped(hvd)
    train(hvd, model, optimizer, count=1)
    if hvd.rank() == 0:
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    train(hvd, model, optimizer)


def a_rate_set_on_one_rank(hvd):
    model, optimizer = wrapped(hvd)
    if hvd.rank() == 0:
        optimizer.param_groups[0]["lr"] = 0.5
    train(hvd, model, optimizer)


def weights_changed_on_one_rank(hvd):
    model, optimizer = wrapped(hvd)
    train(hvd, model, optimizer, count=1)
    model[2].bias.data += hvd.rank()
    train(hvd, model, optimizer)


def different_models(hvd):
    model = network(None, widths=(4, 8 + hvd.rank(), 3))
    train(hvd, model, distributed(hvd, sgd(model), model))


def no_closure(hvd):
    model = network(hvd)
    train(hvd, model, distributed(hvd, torch.optim.LBFGS(model.parameters()), model))


ERRORS = {
    adasum: r"scripts\.py:\d+: harness\.horovod does not support `op=Adasum`",
    process_set: "does not support process sets",
    dynamic_process_sets: "does not support process sets",
    elastic: "does not support elastic training",
    own_compressor: "does not support the compression TopK",
    no_passes: "`backward_passes_per_step` is 0",
    parameters_without_names: r"Pass `model\.named_parameters\(\)`",
    no_such_root: "`root_rank` is 3, but the ranks are 0 to 2",
    local_sgd: r"local SGD\. Call `optimizer\.synchronize\(\)`",
    step_in_a_hook: "a step in a hook",
    a_further_pass_on_one_rank: "Some make a further backward pass.*`backward_passes_per_step`",
    zeroed_on_one_rank: r"Some have zeroed `\.grad` since it was reduced",
    a_collective_on_one_rank: "Some have called a collective, while others have come to `step",
    a_group_added_on_one_rank: "Only some have .* changed the parameters",
    a_rate_set_on_one_rank: r"0\.5 on rank 0 and 0\.1 on rank 1.*share: `hvd\.allreduce\(loss\)`",
    weights_changed_on_one_rank: r"2\.bias differs between rank 0 and rank 1.*`hvd\.broadcast`",
    different_models: r"0\.weight \(\[8, 4\].*0\.weight \(\[9, 4\]",
    no_closure: r"needs a closure\. Pass one: `optimizer\.step\(closure\)`\.$",
}


def no_broadcast(hvd):
    model = network(None, seed=hvd.rank())
    train(hvd, model, distributed(hvd, sgd(model), model))


def clipping_without_synchronize(hvd):
    model, optimizer = wrapped(hvd, backward_passes_per_step=4)
    for x, y in batches(hvd):
        F.mse_loss(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def clipping_a_sum_without_synchronize(hvd):
    model, optimizer = wrapped(hvd, op=hvd.Sum)
    model(next(batches(hvd))[0]).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()


def an_optimizer_left_out(hvd):
    model = network(hvd)
    optimizers = distributed(hvd, sgd(model[0]), model), sgd(model[2])
    for x, y in batches(hvd):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def signs_of_own_gradients(hvd):
    model, optimizer = wrapped(hvd)
    for x, y in batches(hvd):
        [grad] = torch.autograd.grad(F.mse_loss(model(x), y), model[0].bias)
        model[0].bias.grad = grad.sign()
        optimizer.step()


def clipping_in_a_hook(hvd):
    model, optimizer = wrapped(hvd)
    model[0].bias.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    train(hvd, model, optimizer)


NOTICES = {
    no_broadcast: r"0\.weight differs between rank 0 and rank 1.*`hvd\.broadcast_parameters`",
    clipping_without_synchronize: r"test_messages\.py:\d+ uses `\.grad`.*`optimizer\.synchronize",
    clipping_a_sum_without_synchronize: r"test_messages\.py:\d+ uses `\.grad`.*`op=Sum`",
    an_optimizer_left_out: r"never wrapped.*Step what `hvd\.DistributedOptimizer\(optimizer\)`",
    signs_of_own_gradients: r"non-linear work.*Call `backward\(\)` and read `\.grad`",
    clipping_in_a_hook: r"the hook on 0\.bias.*after `optimizer\.synchronize\(\)`\.$",
}


def assert_speaks_to_a_script(message, pattern):
    assert re.search(pattern, message)
    assert not re.search(r"context\.|optimizations\.|train_batch|Trial", message)


@pytest.mark.parametrize("script", ERRORS, ids=lambda script: script.__name__)
def test_an_error_names_the_cause(ranks, script):
    def attempt(hvd):
        try:
            script(hvd)
        except HarnessError as error:
            return str(error)

    assert_speaks_to_a_script(ranks.run(attempt)[0][0] or "", ERRORS[script])


@pytest.mark.parametrize("script", NOTICES, ids=lambda script: script.__name__)
def test_a_notice_is_shown_once(ranks, script):
    first, *others = ranks.run(script)[1]
    [notice] = first.splitlines()
    assert_speaks_to_a_script(notice, NOTICES[script])
    assert others == ["", ""]


def test_each_remedy_that_is_reworded_is_still_the_engines():
    from harness.horovod.advice import _IN_A_SCRIPT

    files = [*ROOT.glob("harness/optim/**/*.py"), ROOT / "harness/collectives/agreement.py"]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert [pattern for pattern in _IN_A_SCRIPT if not re.search(pattern, texts)] == []
