"""The probe's numbering of models, in this process."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD

from torchmedic.probe.core.model_numbers import ModelNumbers, model_of
from torchmedic.probe.core.modules import Modules


@pytest.fixture
def linear():
    def build():
        Modules.current().note_built(layer := nn.Linear(2, 2))
        return layer

    return build


def test_optimizers_that_share_a_parameter_train_one_model(linear):
    first, second = linear(), linear()
    whole, bias, other = SGD(first.parameters()), SGD([first.bias]), SGD(second.parameters())
    assert model_of(whole) == model_of(bias)
    assert model_of(other) == model_of(whole) + 1


def test_a_model_keeps_its_number_under_its_next_optimizer(linear):
    model = linear()
    number = model_of(SGD(model.parameters()))
    gc.collect()
    assert model_of(SGD(model.parameters())) == number


def test_trials_that_share_a_frozen_backbone_are_apart(linear):
    frozen = list(linear().requires_grad_(False).parameters())
    trials = [SGD([*frozen, *linear().parameters()]) for _ in range(3)]
    assert len(set(map(model_of, trials))) == 3


def test_numbering_holds_nothing_and_lets_parameters_be_swapped(linear):
    gc.collect()
    model, before = linear(), len(ModelNumbers.current()._entries)
    model_of(SGD(model.parameters()))
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(2, 2)))
    alive = weakref.ref(model.weight)
    del model
    gc.collect()
    assert alive() is None
    assert len(ModelNumbers.current()._entries) == before
