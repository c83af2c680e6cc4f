"""The probe's numbering of models, in this process."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD

from torchmedic.probe.core import model_numbers, modules, optimizers


@pytest.fixture
def linear():
    def build():
        modules.built.put(layer := nn.Linear(2, 2), None)
        return layer

    return build


def test_optimizers_that_share_a_parameter_train_one_model(linear):
    first, second = linear(), linear()
    whole, bias, other = SGD(first.parameters()), SGD([first.bias]), SGD(second.parameters())
    assert model_numbers.of_optimizer(whole) == model_numbers.of_optimizer(bias)
    optimizers.known(other)
    assert model_numbers.of_parameter(second.weight) == model_numbers.of_optimizer(whole) + 1
    assert model_numbers.of_parameter(linear().weight) is None


def test_a_model_keeps_its_number_under_its_next_optimizer(linear):
    model = linear()
    number = model_numbers.of_optimizer(SGD(model.parameters()))
    gc.collect()
    assert model_numbers.of_optimizer(SGD(model.parameters())) == number


def test_trials_that_share_a_frozen_backbone_are_apart(linear):
    frozen = list(linear().requires_grad_(False).parameters())
    trials = [SGD([*frozen, *linear().parameters()]) for _ in range(3)]
    assert len(set(map(model_numbers.of_optimizer, trials))) == 3


def test_numbering_holds_nothing_and_lets_parameters_be_swapped(linear):
    gc.collect()
    model, before = linear(), len(model_numbers._entries)
    model_numbers.of_optimizer(SGD(model.parameters()))
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(2, 2)))
    alive = weakref.ref(model.weight)
    del model
    gc.collect()
    assert alive() is None
    assert len(model_numbers._entries) == before
