"""Losses that get the wrong kind of values, or the wrong shape."""

import torch
from scenario import faulty, fit, healthy, mlp, sgd
from torch import nn
from torch.nn import functional as F

TWICE, CROSSED = "double-softmax", "loss-broadcast"


def minimise(loss, outputs=3):
    model = mlp(outputs=outputs)
    fit(model, sgd(model), loss)


@faulty(TWICE, "Softmax `3`", "below 0.55", module="3")
def softmax_layer():
    model = mlp().append(nn.Softmax(-1))
    fit(model, sgd(model), lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1))  # <-


@faulty(TWICE, "Softmax `3`")
def softmax_in_a_compiled_model():
    model = mlp().append(nn.Softmax(-1))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    fit(compiled, sgd(model), lambda out, y: F.cross_entropy(out, y))  # <-


@faulty(TWICE, "softmax output")
def softmax_then_reshaped():
    def loss(out, y):
        tokens = out.view(8, 2, 3).softmax(-1)
        return F.cross_entropy(tokens[:, :-1].reshape(-1, 3), y)  # <-

    minimise(loss, 6)


@faulty(TWICE, "applies softmax again")
def probabilities_as_a_policy_s_logits():
    policy = torch.distributions.Categorical
    minimise(lambda out, y: -policy(logits=out.softmax(1)).log_prob(y).mean())  # <-


@faulty(TWICE, "BCEWithLogitsLoss")
def sigmoid_twice():
    criterion = nn.BCEWithLogitsLoss()
    minimise(lambda out, y: criterion(out.sigmoid().squeeze(1), (y > 0).float()), 1)  # <-


@faulty(TWICE, "raw logits go into NLLLoss")
def logits_into_nll():
    minimise(lambda out, y: F.nll_loss(out, y))  # <-


@faulty(TWICE, "No logarithm")
def probabilities_into_nll():
    minimise(lambda out, y: F.nll_loss(out.softmax(1), y))  # <-


@faulty(TWICE, "BCEWithLogitsLoss")
def sigmoids_joined():
    def loss(out, y):
        joined = torch.cat([out[:, :1].sigmoid(), out[:, 1:].sigmoid()], 1)
        return F.binary_cross_entropy_with_logits(joined, F.one_hot(y, 3).float())  # <-

    minimise(loss)


@healthy
def a_head_that_squashes_only_its_boxes():
    def loss(out, y):
        head = torch.cat([out[:, :2].sigmoid(), out[:, 2:]], 1)
        found = F.binary_cross_entropy_with_logits(head[:, 2], (y > 0).float())
        return found + F.cross_entropy(head[:, 3:], y) + head[:, :2].abs().mean()

    minimise(loss, 6)


@healthy
def sound_classification_losses():
    def loss(out, y):
        picked = -F.nll_loss(out.softmax(1), y, reduction="none")
        attended = (out @ out.T).softmax(-1) @ out
        terms = (
            F.cross_entropy(out.log_softmax(1), y),
            F.cross_entropy(out.softmax(1).log(), y),
            F.cross_entropy(attended, y),
            F.cross_entropy(out, (out * 2).softmax(1)),
            F.cross_entropy(out.softmax(0), y),
            F.nll_loss(out.log_softmax(1), y),
            F.nll_loss(out, y) + out.logsumexp(1).mean(),
            -((1 - picked) ** 2 * picked.log()).mean(),
            F.binary_cross_entropy(out.sigmoid(), F.one_hot(y, 3).float()),
            F.binary_cross_entropy_with_logits(out, out.sigmoid()),
        )
        return sum(terms)

    minimise(loss)


@faulty(CROSSED, "[8, 1] to [8, 8]", "prediction.squeeze(1)")
def column_into_l1():
    minimise(lambda out, y: F.l1_loss(out, y.float()), 1)  # <-


@faulty(CROSSED, "[8] to [8, 8]", "target.squeeze(1)")
def column_as_the_target():
    minimise(lambda out, y: F.smooth_l1_loss(out.squeeze(), y[:, None].float()), 1)  # <-


@faulty(CROSSED, "64 samples, not 8")
def squared_error_by_hand():
    def loss(out, y):
        error = y - out  # <-
        return 0.5 * (error * error).mean()

    minimise(loss, 1)


@faulty(CROSSED)
def policy_gradient_by_hand():
    def loss(out, y):
        chosen = out.log_softmax(1).gather(1, y[:, None])
        return -(chosen * y.float()).mean()  # <-

    minimise(loss)


@faulty(CROSSED, "[8, 1, 2, 2]")
def masks_without_a_channel():
    minimise(lambda out, y: (out.view(8, 1, 2, 2) - torch.ones(8, 2, 2)).abs().mean(), 4)  # <-


@healthy
def pairs_on_purpose():
    losses = (
        lambda out, y: F.relu(1 - (out - out.T) * (y[:, None] - y).sign()).mean(),
        lambda out, y: ((out - out.T) - (y[:, None] - y)).pow(2).mean(),
        lambda out, y: (out - y).abs().mean() - 0.5 * (out - out.T).abs().mean(),
        lambda out, y: (out - y).abs().min(1).values.mean(),
        lambda out, y: -torch.exp(-((out - y) ** 2)).mean(),
        lambda out, y: (torch.rand(8, 8) * (out - y) ** 2).sum(),
        lambda out, y: (out.squeeze(1)[:, None] - y).abs().mean(),
        lambda out, y: (out - y[None, :]).abs().mean(),
    )
    for loss in losses:
        minimise(loss, 1)


@healthy
def as_wide_as_the_batch_is_long():
    def loss(out, y):
        centred = out - out.mean(1, keepdim=True)
        weighted = F.mse_loss(out, torch.eye(8), reduction="none") * y[:, None]
        return centred.pow(2).mean() + weighted.mean() + (out - torch.eye(8)).abs().mean()

    minimise(loss, 8)
    model, mean = mlp(outputs=8), nn.Parameter(torch.zeros(8))
    model.mean = mean
    fit(model, sgd(model), lambda out, y: out.sum() + (torch.eye(8) - mean.exp()).pow(2).mean())
    minimise(lambda out, y: ((doubled := out + out) - doubled.mean(0)).pow(2).mean(), 8)


@healthy
def a_centre_as_wide_as_the_batch_is_long():
    model = mlp(outputs=8)
    model.centre = nn.Parameter(torch.zeros(8))

    def loss(out, y):
        centre, mean = model.centre.expand_as(out), out.mean(0).expand_as(out)
        return F.mse_loss(out, centre) + F.mse_loss(out, mean)

    fit(model, sgd(model), loss)
