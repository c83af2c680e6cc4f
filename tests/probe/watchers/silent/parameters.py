"""Parameters that no optimizer holds, and layers with none."""

import copy

import torch
from scenario import batches, faulty, fit, healthy, mlp, sgd
from torch import nn
from torch.nn import functional as F

LEFT_OUT = "params-not-in-optimizer"


@faulty(LEFT_OUT, "built after the SGD optimizer", module="2")
def replaced_head():
    model = mlp(outputs=100)
    optimizer = sgd(model)
    model[2] = nn.Linear(10, 3)  # <-
    fit(model, optimizer)


@faulty(LEFT_OUT, "built after", module="2")
def replaced_head_on_a_frozen_backbone():
    model = mlp(outputs=100).requires_grad_(False)
    optimizer = sgd(model)
    model[2] = nn.Linear(10, 3)  # <-
    fit(model, optimizer)


@faulty(LEFT_OUT, "were replaced", module="0")
def replaced_weight():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # <-
    model[0].weight = nn.Parameter(torch.randn(10, 6))
    fit(model, optimizer)


@faulty(LEFT_OUT, "plain list", "nn.ModuleList", module="blocks")
def layers_in_a_list():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = [nn.Linear(6, 6) for _ in range(2)]  # <-
            self.head = nn.Linear(6, 3)

        def forward(self, x):
            for block in self.blocks:
                x = block(x).tanh()
            return self.head(x)

    model = Net()
    fit(model, sgd(model))


@faulty(LEFT_OUT, "plain dict", "nn.ParameterDict", module="gains")
def parameters_in_a_dict():
    model = mlp()
    model.gains = {"all": nn.Parameter(torch.ones(3))}
    optimizer = torch.optim.Adam(model.parameters())  # <-
    fit(lambda x: model(x) * model.gains["all"], optimizer)


@faulty(LEFT_OUT, "inside `forward`")
def layer_built_in_forward():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(6, 10)

        def forward(self, x):
            return nn.Linear(10, 3)(self.body(x))  # <-

    model = Net()
    fit(model, sgd(model))


@faulty(LEFT_OUT, "another model")
def new_model_for_each_fold():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # <-
    for _fold in range(2):
        fit(model, optimizer)
        model = mlp()


@faulty(LEFT_OUT, "unfrozen", "add_param_group", module="0")
def unfrozen_and_forgotten():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)  # <-
    fit(model, optimizer)
    model.requires_grad_(True)
    fit(model, optimizer)


@faulty(LEFT_OUT, "left out", confidence="likely")
def forgotten_head():
    encoder, head = mlp(outputs=10), nn.Linear(10, 3)
    optimizer = torch.optim.Adam(encoder.parameters())  # <-
    fit(lambda x: head(encoder(x)), optimizer)


@faulty(LEFT_OUT, "copy of a parameter", module="gain")
def parameter_moved_after_wrapping():
    model = mlp()
    model.gain = nn.Parameter(torch.ones(3).double()).to(torch.float32)
    optimizer = torch.optim.Adam(model.parameters())  # <-
    fit(lambda x: model(x) * model.gain, optimizer)


@healthy
def probe_on_a_backbone_that_was_not_frozen():
    model = mlp(outputs=100)
    model[2] = nn.Linear(10, 3)
    fit(model, sgd(model[2]))


@healthy
def gradual_unfreezing():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model[2])
    fit(model, optimizer)
    model.requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters()})
    fit(model, optimizer)


@healthy
def adapters_on_a_base_that_was_not_frozen():
    class Adapted(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.base = nn.Linear(inputs, outputs)
            self.down = nn.Parameter(torch.randn(inputs, 4))
            self.up = nn.Parameter(torch.zeros(4, outputs))

        def forward(self, x):
            return self.base(x) + x @ self.down @ self.up

    model = nn.Sequential(Adapted(6, 10), Adapted(10, 3))
    adapters = [p for name, p in model.named_parameters() if "base" not in name]
    fit(model, torch.optim.Adam(adapters))


@healthy
def teachers_that_get_gradients():
    student = mlp()
    optimizer = sgd(student)
    teacher, average = mlp(), copy.deepcopy(student)
    student.hidden = [teacher]
    for x, _ in batches():
        optimizer.zero_grad()
        (F.mse_loss(student(x), teacher(x)) + F.mse_loss(student(x), average(x))).backward()
        optimizer.step()


@healthy
def perceptual_loss():
    model, judge = mlp(outputs=6), mlp()
    judge.load_state_dict(mlp().state_dict())
    fit(lambda x: judge(model(x)), sgd(model))


@healthy
def fixed_filter_built_in_forward():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(6, 3)

        def forward(self, x):
            smooth = nn.Linear(3, 3, bias=False)
            smooth.weight.data = torch.eye(3)
            return smooth(self.body(x))

    model = Net()
    fit(model, sgd(model))


@healthy
def master_weights():
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=1e-6)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)


@faulty("empty-layer", "Linear(10, 0)", module="2")
def layer_without_outputs():
    narrow = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, int(10 * 0.05)))  # <-
    head = nn.Linear(0, 3)
    fit(lambda x: head(narrow(x)), sgd(narrow, head))


@healthy
def empty_on_purpose():
    model, no_features = mlp(), nn.Linear(0, 3)
    model[0].unused_head = nn.Linear(10, 0)
    model.device_marker = nn.Parameter(torch.empty(0))
    fit(lambda x: model(x) + no_features(x[:, :0]), sgd(model, no_features))


@faulty("params-not-in-optimizer", "the SGD optimizer holds the parameters of another model")
def optimizers_of_earlier_cells_are_still_alive():
    old = mlp()
    _oldest = torch.optim.Adam(old.parameters())
    optimizer = torch.optim.SGD(old.parameters(), lr=0.1)  # <-
    _newest = torch.optim.Adam(old.parameters())
    fit(mlp(), optimizer)
