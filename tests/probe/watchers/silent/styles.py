"""Healthy ways of training that are not one model, one loader and one optimizer."""

import copy
import gc
import io
import sys
import weakref

import torch
from scenario import batches, fit, healthy, mlp, sgd
from torch import nn
from torch.nn import functional as F


@healthy
def gan_whose_generator_waits():
    generator, critic = mlp(nn.BatchNorm1d(10), outputs=6), mlp(nn.Dropout(0.2), outputs=1)
    making, judging = sgd(generator), sgd(critic)
    for number, (x, _) in enumerate(batches(60)):
        critic.train().zero_grad()
        critic(generator(torch.randn(8, 6))).mean().backward()
        (-critic(x).mean()).backward()
        judging.step()
        if number > 20 and number % 5 == 0:
            critic.eval()
            making.zero_grad()
            (-critic(generator(torch.randn(8, 6))).mean()).backward()
            making.step()


@healthy
def actor_critic_with_a_target():
    agent = nn.ModuleDict({"actor": mlp(outputs=6), "critic": mlp(outputs=1)})
    agent["target"] = copy.deepcopy(agent["critic"])
    acting, judging = sgd(agent["actor"]), sgd(agent["critic"], agent["target"])
    for _ in range(40):
        state, reward = torch.randn(8, 6), torch.randn(8, 1)
        wanted = reward + 0.9 * agent["target"](agent["actor"](state)).detach()
        judging.zero_grad()
        F.mse_loss(agent["critic"](state), wanted).backward()
        judging.step()
        acting.zero_grad()
        (-agent["critic"](agent["actor"](state)).mean()).backward()
        acting.step()


@healthy
def sharpness_aware():
    class Sam(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.base = torch.optim.SGD(self.param_groups)

    model = mlp()
    optimizer = Sam(model.parameters())
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.base.step()
        optimizer.zero_grad()


@healthy
def lbfgs():
    model, (x, y) = mlp(), next(iter(batches()))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=8, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(closure)


@healthy
def optimizers_in_backward():
    model = mlp()
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(update)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()


@healthy
def descent_by_hand():
    model = mlp()
    only_for_zeroing = sgd(model)
    for x, y in batches(40):
        only_for_zeroing.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for p in model.parameters():
            p.data -= 0.1 * p.grad


@healthy
def gradients_assigned_by_hand():
    model = mlp()
    optimizer, weights = sgd(model), list(model.parameters())
    for x, y in batches():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), weights)
        for p, gradient in zip(weights, gradients, strict=True):
            p.grad = gradient
        optimizer.step()


@healthy
def an_input_is_optimised():
    model, image = mlp(nn.Dropout(0.5)).eval(), nn.Parameter(torch.randn(8, 6))
    fit(lambda _: model(image), torch.optim.Adam([image]))


@healthy
def odd_tensors():
    words = nn.Embedding(3, 6, sparse=True)
    waves, lazy = nn.Linear(6, 3, dtype=torch.cfloat), nn.LazyLinear(3)
    with torch.device("meta"):
        _plan = mlp()
    scripted = torch.jit.script(mlp(nn.Dropout(0.1)))
    optimizer = sgd(words, waves, lazy, scripted)
    for x, y in batches():
        optimizer.zero_grad()
        out = waves(words(y).cfloat()).abs() + lazy(x) + scripted(x)
        F.cross_entropy(out, y).backward()
        optimizer.step()


def watchers_of_backward():
    _, after, _ = torch.autograd._engine_run_backward.__globals__["_patch"].hooks
    return [watcher.name for watcher, _ in after]


@healthy
def nothing_is_left_behind():
    assert "training" in watchers_of_backward()
    model = mlp()
    model[0].unused = nn.Linear(2, 2)
    fit(model, sgd(model))
    assert sys.gettrace() is None
    assert "training" not in watchers_of_backward()
    torch.save(model, io.BytesIO())
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(10)))
    fit(model, sgd(model), data=batches(1))
    alive = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [each() for each in alive] == [None, None]
