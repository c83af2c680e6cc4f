import gc
import weakref

import torch
from torch import nn

from torchmedic.probe.introspect.module_tree import ModuleTree


def two_layers():
    return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 1, bias=False)))


def test_wrappers_add_nothing_to_a_path():
    model = two_layers()
    head = model[1][0]
    model[1] = nn.DataParallel(model[1])
    wrapper = nn.DataParallel(model)
    tree = ModuleTree([wrapper, head])
    assert [each.module for each in tree.models] == [model]
    assert [tree.path(each) for each in (wrapper, model[1], head)] == ["", "1", "1.0"]
    assert tree.layer(head).arguments == "in_features=3, out_features=1, bias=False"


def test_a_shared_layer_belongs_to_the_model_that_trains_and_else_to_the_largest():
    large = two_layers()
    small = nn.ModuleDict({"shared": large[0], "own": nn.Linear(3, 1)})
    assert ModuleTree([small, large]).path(large[0]) == "0"
    assert ModuleTree([small, large], set(map(id, small.parameters()))).path(large[0]) == "shared"


def test_parameters_are_named_by_the_largest_part_that_has_no_others():
    model = two_layers()
    tree = ModuleTree([model])
    assert [layer.path for layer in tree.layers_of([model[1][0].weight])] == ["1"]
    replaced, model[0].weight = model[0].weight, nn.Parameter(torch.ones(3, 2))
    assert tree.owner(replaced) is None


def test_a_scripted_model_has_its_layers_and_parameters():
    model = torch.jit.script(two_layers())
    assert ModuleTree([model]).modules() == list(model.modules())


def test_the_tree_keeps_no_module_alive():
    model = two_layers()
    tree, reference = ModuleTree([model]), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert tree.modules() == []
