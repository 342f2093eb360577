"""Training code as a Horovod script has it. Nothing here imports the harness.

Each function takes the module `hvd` and returns its final weights. Given None, it is a plain
serial loop over whole batches.
"""

import random
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH = 12


def place(hvd):
    return (hvd.rank(), hvd.size()) if hvd else (0, 1)


def batches(hvd, count=6):
    """This rank's share of each."""
    generator, (rank, size) = torch.Generator().manual_seed(1), place(hvd)
    for _ in range(count):
        x, y = torch.randn(BATCH, 7, generator=generator, dtype=torch.float64).split([4, 3], 1)
        yield x.chunk(size)[rank], y.chunk(size)[rank]


def network(hvd, seed=0, root=0, widths=(4, 8, 3)):
    """Only the root starts with the serial loop's weights."""
    torch.manual_seed(seed + (100 if hvd and hvd.rank() != root else 0))
    model = nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:])).double()
    if hvd:
        hvd.broadcast_parameters(model.state_dict(), root_rank=root)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def distributed(hvd, optimizer, model, **options):
    if not hvd:
        return optimizer
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def skipping(hvd, optimizer):
    return optimizer.skip_synchronize() if hvd else nullcontext()


def weights(*models):
    return torch.cat([p.detach().flatten() for model in models for p in model.parameters()])


def train(hvd, model, optimizer, factor=1, count=6):
    for x, y in batches(hvd, count):
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * factor).backward()
        optimizer.step()
    return weights(model)


# Horovod's own optimizer gets these right.


def plain(hvd):
    model = network(hvd)
    return train(hvd, model, distributed(hvd, sgd(model), model))


def tuned_messages(hvd):
    model = network(hvd)
    options = {"gradient_predivide_factor": 2.0, "groups": 2}
    return train(hvd, model, distributed(hvd, sgd(model), model, **options))


def summed(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model, op=hvd and hvd.Sum)
    return train(hvd, model, optimizer, factor=1 / place(hvd)[1])


def scheduled(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, torch.optim.AdamW(model.parameters()), model)
    assert isinstance(optimizer, torch.optim.AdamW)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
    for _ in range(6):
        train(hvd, model, optimizer, count=1)
        scheduler.step()
    return weights(model)


def clipped(hvd, passes=1, op="Average"):
    model = network(hvd)
    options = {"backward_passes_per_step": passes, "op": hvd and getattr(hvd, op)}
    optimizer = distributed(hvd, sgd(model), model, **options)
    for index, (x, y) in enumerate(batches(hvd, 8), 1):
        (F.mse_loss(model(x), y) / (place(hvd)[1] if op == "Sum" else 1)).backward()
        if index % passes == 0 or index == 8:
            if hvd:
                optimizer.synchronize()
            norm = sum(p.grad.square().sum() for p in model.parameters()).sqrt()
            for p in model.parameters():
                p.grad.data.mul_(0.1 / norm)
            with skipping(hvd, optimizer):
                optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def clipped_after_passes(hvd):
    return clipped(hvd, passes=3, op="Sum")


def accumulated(hvd, lengths=(3, 3, 2)):
    """The last step comes early, as at the end of an epoch."""
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model, backward_passes_per_step=3)
    data = batches(hvd, sum(lengths))
    for length in lengths:
        optimizer.zero_grad()
        for _, (x, y) in zip(range(length), data, strict=False):
            F.mse_loss(model(x), y).backward()
        optimizer.step()
    return weights(model)


def passes_set_anew(hvd, assigns=False):
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for passes in 1, 4, 2, 3:
        if hvd and assigns:
            optimizer.backward_passes_per_step = passes
        elif hvd:
            optimizer.set_backward_passes_per_step(passes)
        optimizer.zero_grad()
        for x, y in batches(hvd, passes):
            F.mse_loss(model(x), y).backward()
        optimizer.step()
    return weights(model)


def uneven_passes(hvd, passes=3):
    """In each step the ranks have other numbers of batches, and some have none."""
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model, backward_passes_per_step=passes)
    for step in range(8):
        optimizer.zero_grad()
        # Six sources of data, which two ranks or three share out.
        for number, (x, y) in enumerate(batches(None, passes)):
            rank, size = place(hvd)
            own = range(6)[rank * 6 // size : (rank + 1) * 6 // size]
            if sources := [each for each in own if number < (each // 3 + step) % (passes + 1)]:
                loss = sum(F.mse_loss(model(x[each]), y[each]) for each in sources)
                (loss * size / 6).backward()
        optimizer.step()
    return weights(model)


def a_rank_without_backward(hvd):
    return uneven_passes(hvd, passes=1)


def a_collective_after_a_skipped_pass(hvd):
    """Each rank skips in turn, from the first step on, and all report what they have made."""
    model, (rank, size) = network(hvd), place(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for index, (x, y) in enumerate(batches(None)):
        optimizer.zero_grad()
        losses = (model(x) - y).square().view(3, -1).mean(1)
        if own := [each for each in range(rank, 3, size) if each != index % 4]:
            (losses[own].sum() * size / 3).backward()
        if hvd:
            with torch.no_grad():
                total = hvd.allreduce(torch.tensor(len(own)), name="made", op=hvd.Sum)
            assert total == 2 + (index == 3)
        optimizer.step()
    return weights(model)


def validation_of_uneven_length(hvd):
    """The ranks take turns, since Horovod names later operations by how many each has made."""
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for epoch in range(3):
        train(hvd, model, optimizer, count=2)
        if hvd:
            for index in range((hvd.rank() + epoch) % 3):
                assert hvd.allreduce(torch.ones(1), name="seen", op=hvd.Sum) == 2 - index
            hvd.join()
    return weights(model)


def groups_held_by_a_schedule(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    [group] = optimizer.param_groups
    train(hvd, model, optimizer, count=1)
    if hvd:
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    group["lr"] = 0.02
    return train(hvd, model, optimizer)


def several_buckets(hvd):
    """They leave during backward, also while rank 0 skips a pass."""
    torch.manual_seed(0)
    layers = nn.Linear(4, 750), nn.Linear(750, 750), nn.Linear(750, 750), nn.Linear(750, 3)
    model = nn.Sequential(*layers).double()
    optimizer = distributed(hvd, torch.optim.SGD(model.parameters(), 0.01), model)
    for index, (x, y) in enumerate(batches(hvd, 4)):
        optimizer.zero_grad()
        losses = (model(x) - y).square()
        if index != 2 or place(hvd)[0]:
            losses.mean().backward()
        elif not hvd:
            (losses[BATCH // 3 :].sum() / losses.numel()).backward()
        optimizer.step()
    return weights(model)


def assigned_gradients(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for x, y in batches(hvd):
        grads = torch.autograd.grad(F.mse_loss(model(x), y), model.parameters())
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad
        optimizer.step()
    return weights(model)


def two_optimizers_at_once(hvd):
    model = network(hvd)
    parts = sgd(model[0]), torch.optim.Adam(model[2].parameters(), 0.01)
    optimizers = [distributed(hvd, each, model) for each in parts]
    for x, y in batches(hvd):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    return weights(model)


def loss_scaling(hvd, synchronizes=True):
    """One sample overflows in the third step, which all ranks must then skip."""
    model, scaler = network(hvd), torch.amp.GradScaler("cpu")
    optimizer = distributed(hvd, sgd(model), model, backward_passes_per_step=2)
    for index, (x, y) in enumerate(batches(hvd)):
        optimizer.zero_grad()
        factor = torch.inf if index == 2 and place(hvd)[0] == 0 else 1
        scaler.scale(F.mse_loss(model(x), y) * factor).backward()
        if hvd and synchronizes:
            optimizer.synchronize()
            scaler.unscale_(optimizer)
        with skipping(synchronizes and hvd, optimizer):
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return weights(model)


def sparse_embedding(hvd):
    torch.manual_seed(0)
    model = nn.Embedding(20, 3, sparse=True).double()
    optimizer = distributed(hvd, torch.optim.SparseAdam(model.parameters(), 0.1), model)
    for x, y in batches(hvd):
        optimizer.zero_grad()
        F.mse_loss(model((x[:, 0].abs() * 8).long().clamp(max=19)), y).backward()
        optimizer.step()
    return weights(model)


def gathered_loss(hvd):
    """Horovod's `allgather` has a collective in its backward pass too."""
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for x, _ in batches(hvd):
        optimizer.zero_grad()
        features = hvd.allgather(model(x)) if hvd else model(x)
        ((features @ features.T).logsumexp(1).mean() * place(hvd)[1]).backward()
        optimizer.step()
    return weights(model)


def checkpointed(hvd):
    """The graph shows none of the parameters."""
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for x, y in batches(hvd):
        optimizer.zero_grad()
        F.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=True), y).backward()
        optimizer.step()
    return weights(model)


def a_model_of_one_ranks_own(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model), model)
    for _ in range(3):
        train(hvd, model, optimizer, count=2)
        if place(hvd)[0] == 0:
            probe = network(None, seed=5)
            train(None, probe, sgd(probe), count=2)
    return weights(model)


def resumed_on_the_last_rank(hvd):
    root, earlier = place(hvd)[1] - 1, network(None)
    train(None, earlier, earlier_optimizer := torch.optim.Adam(earlier.parameters(), 0.05))
    model = network(None, seed=place(hvd)[0] + 1)
    optimizer = distributed(hvd, torch.optim.Adam(model.parameters(), 0.9), model)
    if place(hvd)[0] == root:
        model.load_state_dict(earlier.state_dict())
        optimizer.load_state_dict(earlier_optimizer.state_dict())
    if hvd:
        hvd.broadcast_parameters(model.state_dict(), root_rank=root)
        hvd.broadcast_optimizer_state(optimizer, root_rank=root)
    return train(hvd, model, optimizer)


RIGHT_IN_HOROVOD = [
    plain,
    tuned_messages,
    summed,
    scheduled,
    clipped,
    clipped_after_passes,
    accumulated,
    passes_set_anew,
    uneven_passes,
    a_rank_without_backward,
    a_collective_after_a_skipped_pass,
    validation_of_uneven_length,
    groups_held_by_a_schedule,
    several_buckets,
    assigned_gradients,
    two_optimizers_at_once,
    loss_scaling,
    sparse_embedding,
    gathered_loss,
    checkpointed,
    a_model_of_one_ranks_own,
    resumed_on_the_last_rank,
]


# With Horovod's own optimizer these fail, or end with other weights.


def fastai_optimizer(hvd):
    from fastai import optimizer as fastai

    model = network(hvd)
    steps = [fastai.weight_decay, fastai.average_grad, fastai.momentum_step]
    groups = [list(model[0].parameters()), list(model[2].parameters())]
    optimizer = fastai.Optimizer(groups, steps, lr=0.05, wd=0.1, mom=0.9)
    optimizer = distributed(hvd, optimizer, model)
    if hvd:
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer.freeze_to(1)
    train(hvd, model, optimizer)
    optimizer.unfreeze()
    optimizer.set_hyper("lr", slice(0.01, 0.1))
    return train(hvd, model, optimizer)


def two_optimizers_in_turn(hvd, passes=1):
    """A GAN, whose generator's loss also reaches the critic."""
    generator, critic = network(hvd), network(hvd, seed=1, widths=(3, 8, 1))
    for_generator = distributed(hvd, sgd(generator), generator, backward_passes_per_step=passes)
    for_critic = distributed(hvd, sgd(critic), critic)
    for index, (noise, real) in enumerate(batches(hvd), 1):
        for_critic.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(generator(noise).detach())).mean().backward()
        for_critic.step()
        F.softplus(-critic(generator(noise))).mean().backward()
        if index % passes == 0:
            for_generator.step()
            for_generator.zero_grad()
    return weights(generator, critic)


def two_optimizers_at_their_own_paces(hvd):
    return two_optimizers_in_turn(hvd, passes=3)


def frozen_layers(hvd):
    model = network(hvd)
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
    if hvd:
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = distributed(hvd, optimizer, model)
    train(hvd, model, optimizer)
    model[0].requires_grad_(True)
    return train(hvd, model, optimizer)


def a_group_added_later(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, sgd(model[2]), model, backward_passes_per_step=2)
    train(hvd, model, optimizer)  # The first layer's gradient piles up meanwhile.
    optimizer.add_param_group({"params": model[0].parameters()})
    F.mse_loss(model((batch := next(batches(hvd)))[0]), batch[1]).backward()
    optimizer.step()
    return train(hvd, model, optimizer)


def an_unused_layer(hvd):
    model = nn.ModuleList([network(hvd), network(hvd, seed=1)])
    train(hvd, model[0], distributed(hvd, sgd(model), model))
    return weights(model)


class PCGrad:
    """Holds an optimizer, and has neither `param_groups` nor a `state_dict`."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=True)

    def pc_backward(self, losses):
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        tasks = []
        for loss in losses:
            self.zero_grad()
            loss.backward(retain_graph=True)
            tasks.append(torch.cat([p.grad.flatten() for p in parameters]))
        total = 0
        for own in tasks:
            for other in random.sample(tasks, len(tasks)):
                own = own - own.dot(other).clamp(max=0) * other / other.dot(other)
            total = total + own
        for p, grad in zip(parameters, total.split([p.numel() for p in parameters]), strict=True):
            p.grad = grad.view_as(p)


def pcgrad(hvd, inside=False, passes=1, seed=0):
    random.seed(seed)
    model, options = network(hvd), {"backward_passes_per_step": passes}
    if inside:
        optimizer = distributed(hvd, PCGrad(sgd(model)), model, **options)
    else:
        optimizer = PCGrad(distributed(hvd, sgd(model), model, **options))
    if hvd:
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    for x, y in batches(hvd):
        output = model(x)
        optimizer.pc_backward([F.mse_loss(output, target) for target in (y, -y, y.flip(1) + 1)])
        optimizer.step()
    return weights(model)


def pcgrad_inside(hvd):
    return pcgrad(hvd, inside=True)


def pcgrad_with_a_pass_for_each_task(hvd):
    return pcgrad(hvd, passes=3)


def passes_assigned(hvd):
    return passes_set_anew(hvd, assigns=True)


def more_passes_than_announced(hvd):
    return accumulated(hvd, lengths=(5, 3, 4))


def loss_scaling_without_synchronize(hvd):
    return loss_scaling(hvd, synchronizes=False)


def lbfgs(hvd, op="Average"):
    model = network(hvd)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    optimizer = distributed(hvd, optimizer, model, op=hvd and getattr(hvd, op))
    for x, y in batches(hvd, 3):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y) / (place(hvd)[1] if op == "Sum" else 1)
            loss.backward()
            return loss

        optimizer.step(closure)
        if hvd:
            hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    return weights(model)


def lbfgs_summed(hvd):
    return lbfgs(hvd, "Sum")


class SAM(torch.optim.Optimizer):
    """Its two halves take the place of `step()`."""

    def __init__(self, parameters, base):
        super().__init__(parameters, {})
        self.base = base(self.param_groups, lr=0.1)

    @torch.no_grad()
    def first_step(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        self.moves = {p: 0.05 * p.grad / norm for p in parameters}
        for p, move in self.moves.items():
            p += move

    @torch.no_grad()
    def second_step(self):
        for p, move in self.moves.items():
            p -= move
        self.base.step()


def sam_in_two_steps(hvd):
    model = network(hvd)
    optimizer = distributed(hvd, SAM(model.parameters(), torch.optim.SGD), model)
    for x, y in batches(hvd):
        for half in optimizer.first_step, optimizer.second_step:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            half()
    return weights(model)


def program(hvd, steps, sums):
    """Each step has the passes that are announced, each rank's own, and whether it clips."""
    model, rank = network(hvd), place(hvd)[0]
    optimizer = distributed(hvd, sgd(model), model, op=hvd and (hvd.Sum if sums else hvd.Average))
    for announced, made, clips in steps:
        if hvd:
            optimizer.set_backward_passes_per_step(announced)
        model.zero_grad()
        for owner in [rank] if hvd else range(3):
            for x, y in batches(None, min(made[owner], announced)):
                loss = F.mse_loss(model(x[owner::3]), y[owner::3])
                (loss if hvd or sums else loss / 3).backward()
        if clips and hvd:
            optimizer.synchronize()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return weights(model)


WRONG_IN_HOROVOD = [
    fastai_optimizer,
    two_optimizers_in_turn,
    two_optimizers_at_their_own_paces,
    frozen_layers,
    a_group_added_later,
    an_unused_layer,
    pcgrad,
    pcgrad_inside,
    pcgrad_with_a_pass_for_each_task,
    passes_assigned,
    more_passes_than_announced,
    loss_scaling_without_synchronize,
    lbfgs,
    lbfgs_summed,
    sam_in_two_steps,
]
