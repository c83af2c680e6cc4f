"""Mixed and low precision."""

import torch
from scenario import batches, faulty, fit, healthy, mlp, sgd
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_


def half_loss(model, x, y):
    with torch.autocast("cpu", dtype=torch.float16):
        return F.cross_entropy(model(x), y)


@faulty("amp-misuse", "clip_grad_norm_", "1,024", "unscale_")
def clipped_while_scaled():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = sgd(model)
    for number, (x, y) in enumerate(batches(48)):
        scaler.scale(half_loss(model, x, y)).backward()
        if number % 8 == 7:
            clip_grad_norm_(model.parameters(), 1.0)  # <-
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@healthy
def clipped_after_unscaling_and_many_skipped_steps():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = sgd(model)
    for x, y in batches(24):
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


@healthy
def limit_scaled_too():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=128.0)
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(half_loss(model, x, y)).backward()
        clip_grad_norm_(model.parameters(), scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()


@faulty("amp-misuse", "no GradScaler")
def float16_without_a_scaler():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        half_loss(model, x, y).backward()  # <-
        optimizer.step()


@healthy
def scaled_by_hand():
    model = mlp()
    optimizer = sgd(model, lr=1e-4)
    for x, y in batches():
        optimizer.zero_grad()
        (half_loss(model, x, y) * 512).backward()
        optimizer.step()


@healthy
def bfloat16_with_a_disabled_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


@faulty("params-not-updated", "bfloat16 weights round away", "1e-05")
def updates_rounded_away():
    model = mlp(nn.Linear(10, 10)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        optimizer.step()  # <-


@healthy
def bfloat16_weights_that_warm_up():
    model = mlp(nn.Linear(10, 10)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    for rate in (1e-6, 2e-6, 3e-6, 4e-6, 5e-6, 6e-6, *[1e-2] * 8, *[1e-6] * 8):
        optimizer.param_groups[0]["lr"] = rate
        fit(lambda x: model(x.bfloat16()), optimizer, data=batches(1))
