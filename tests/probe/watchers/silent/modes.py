"""Training in evaluation mode, and evaluating with dropout."""

import torch
from scenario import batches, faulty, fit, healthy, mlp, sgd
from torch import nn
from torch.nn import functional as F

MODE = "eval-mode-while-training"


def regularised():
    return mlp(nn.BatchNorm1d(10), nn.Dropout(0.3))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 10), nn.Linear(10, 3)

    def forward(self, x):
        return self.head(F.dropout(self.body(x), 0.5, training=self.training))


@faulty(MODE, "from step 12 on", "dropout is off and BatchNorm is frozen")
def left_in_eval_mode():
    model, data = regularised(), batches()
    optimizer = sgd(model)
    for _ in range(2):
        fit(model, optimizer, data=data)
        model.eval()  # <-


@faulty(MODE, "dropout is off")
def left_in_eval_mode_late_and_without_a_loader():
    model, (x, y) = Functional(), next(iter(batches()))
    optimizer = sgd(model)
    for step in range(160):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step % 20 == 19:
            model.eval()  # <-
            model.train(step < 130)


@faulty(MODE, "evaluated before")
def evaluated_before_training():
    model = regularised()
    model.eval()  # <-
    with torch.no_grad():
        model(torch.randn(4, 6))
    fit(model, sgd(model))


@healthy
def eval_mode_that_changes_nothing():
    model = mlp(nn.LayerNorm(10), nn.Dropout(0.0))
    optimizer = sgd(model)
    for _ in range(2):
        fit(model, optimizer)
        model.eval()


@healthy
def eval_mode_by_choice():
    model = regularised().eval()
    fit(model, sgd(model))


@healthy
def linear_probe_after_pretraining():
    model = regularised()
    fit(model, sgd(model))
    model.eval()
    with torch.no_grad():
        model(torch.randn(4, 6))
    model[:-1].requires_grad_(False)
    fit(model, sgd(model[-1]))


@healthy
def batch_norm_frozen_later():
    model = regularised()
    optimizer = sgd(model)
    fit(model, optimizer)
    model[2].eval()
    fit(model, optimizer)
    model.eval()
    model[3].train()
    fit(model, optimizer)


@healthy
def adversarial_training():
    model = regularised()
    optimizer = sgd(model)
    for x, y in batches():
        model.eval()
        x.requires_grad_()
        F.nll_loss(model(x), y).backward()
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y).backward()
        optimizer.step()


@healthy
def saliency_without_training():
    model = regularised().eval()
    _unused = sgd(model)
    for x, y in batches(40):
        model.zero_grad()
        F.cross_entropy(model(x.requires_grad_()), y).backward()


@faulty(MODE, "evaluated in training mode")
def never_switched_to_eval():
    model, data, validation = regularised(), batches(), batches(3)
    optimizer = sgd(model)
    for _ in range(2):
        fit(model, optimizer, data=data)
        with torch.no_grad():
            for x, _ in validation:
                model(x)  # <-


@faulty(MODE, "evaluated in training mode")
def never_switched_and_no_validation_loader():
    model, data = regularised(), batches()
    optimizer = sgd(model)
    for _ in range(2):
        fit(model, optimizer, data=data)
        with torch.no_grad():
            model(torch.randn(4, 6))  # <-


@healthy
def monte_carlo_on_one_tensor():
    model, x = regularised(), torch.randn(4, 6)
    fit(model, sgd(model))
    with torch.no_grad():
        torch.stack([model(x) for _ in range(5)])


@faulty(MODE, "training=self.training")
def functional_dropout_ignores_the_mode():
    class Net(Functional):
        def forward(self, x):
            return self.head(F.dropout(self.body(x), 0.5))  # <-

    model = Net()
    fit(model, sgd(model))
    model.eval()
    with torch.no_grad():
        model(torch.randn(4, 6))


@faulty(MODE, "not registered")
def dropout_built_in_forward():
    class Net(Functional):
        def forward(self, x):
            return self.head(nn.Dropout(0.5)(self.body(x)))  # <-

    model = Net()
    fit(model, sgd(model))
    model.eval()
    with torch.no_grad():
        model(torch.randn(4, 6))


@healthy
def monte_carlo_by_batch():
    model, validation = regularised(), batches(3)
    fit(model, sgd(model))
    with torch.no_grad():
        for x, _ in validation:
            torch.stack([model(x) for _ in range(5)])


@healthy
def monte_carlo_by_pass():
    model, validation = regularised(), batches(3)
    fit(model, sgd(model))
    with torch.no_grad():
        for _ in range(5):
            for x, _ in validation:
                model(x)


@healthy
def monte_carlo_by_layer():
    model = regularised()
    fit(model, sgd(model))
    model.eval()
    model[3].train()
    with torch.no_grad():
        for x, _ in batches(3):
            model(x)


@healthy
def self_training():
    model, labelled, unlabelled = regularised(), batches(), batches()
    optimizer = sgd(model)
    fit(model, optimizer, data=labelled)
    for _ in range(2):
        for (x, y), (other, _) in zip(labelled, unlabelled, strict=True):
            with torch.no_grad():
                guessed = model(other).argmax(1)
            optimizer.zero_grad()
            F.cross_entropy(model(torch.cat([x, other])), torch.cat([y, guessed])).backward()
            optimizer.step()


def train_and_score(model):
    fit(model, sgd(model))
    model.eval()
    with torch.no_grad():
        model(torch.randn(4, 6))


@faulty(MODE, "drops 20% of its weights", "if self.training else 0.0")
def attention_dropout_ignores_the_mode():
    class Net(Functional):
        def forward(self, x):
            x = self.body(x).view(-1, 1, 5, 2)
            x = F.scaled_dot_product_attention(  # <-
                x, x, x, dropout_p=self.dropout.p, is_causal=True
            )
            return self.head(x.flatten(1))

    model = Net()
    model.dropout = nn.Dropout(0.2)
    train_and_score(model)


@healthy
def attention_dropout_that_is_off_in_evaluation():
    class Net(Functional):
        rate, unused = 0.2, 0.0

        def attend(self, x, rate):
            if x is None:
                return F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate)
            x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.unused)
            return F.scaled_dot_product_attention(x, x, x, None, rate)

        def forward(self, x):
            x = self.attend(self.body(x).view(-1, 1, 5, 2), self.rate * self.training)
            x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2 if self.training else 0.0)
            return self.head(x.flatten(1))

    train_and_score(Net())
