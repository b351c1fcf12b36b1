"""Every optimizer of torch and of schedulefree, with a value other than the default for each option."""

import schedulefree
import torch

COMMON = {"weight_decay": 0.1, "maximize": True, "foreach": True}
BETAS = {"betas": (0.7, 0.9), "eps": 1e-3}
ADAM = COMMON | BETAS | {"amsgrad": True, "fused": True}
AVERAGING = {"weight_decay": 0.1, "r": 1.0, "weight_lr_power": 1.0, "foreach": False}
OPTIONS = {
    "SGD": COMMON | {"momentum": 0.8, "dampening": 0.3, "nesterov": True, "fused": True},
    "Adam": ADAM | {"decoupled_weight_decay": True},
    "AdamW": ADAM,
    "Adadelta": COMMON | {"rho": 0.7, "eps": 1e-3},
    "Adafactor": COMMON | {"beta2_decay": -0.5, "eps": (1e-4, 1e-2), "d": 2.0},
    "Adagrad": COMMON | {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "eps": 1e-3, "fused": True},
    "Adamax": COMMON | BETAS,
    "ASGD": COMMON | {"lambd": 0.1, "alpha": 0.5, "t0": 2},
    "LBFGS": {"max_eval": 2, "history_size": 2, "line_search_fn": "strong_wolfe", "tolerance_grad": 1e-2},
    "Muon": {"weight_decay": 0.3, "momentum": 0.7, "nesterov": False, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"},
    "NAdam": COMMON | BETAS | {"momentum_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": COMMON | BETAS | {"decoupled_weight_decay": True},
    "RMSprop": COMMON | {"alpha": 0.8, "eps": 1e-3, "momentum": 0.5, "centered": True},
    "Rprop": {"etas": (0.4, 1.5), "step_sizes": (1e-3, 0.02), "maximize": True, "foreach": True},
    "SparseAdam": BETAS | {"maximize": True},
    "AdamWScheduleFree": AVERAGING | BETAS | {"warmup_steps": 3},
    "RAdamScheduleFree": AVERAGING | BETAS | {"silent_sgd_phase": False},
    "SGDScheduleFree": AVERAGING | {"momentum": 0.7, "warmup_steps": 3},
}
SCHEDULE_FREE = tuple(name for name in OPTIONS if name.endswith("ScheduleFree"))
TAKE_SPARSE = ("SGD", "Adagrad", "SparseAdam")
LEARNING_RATES = {"SGD": 0.1, "ASGD": 0.1, "SGDScheduleFree": 0.1, "Adadelta": 1.0, "LBFGS": 0.1, "RMSprop": 0.003}


def takes(optimizer, name, parameter):
    """Two optimizers take only some kinds of parameter. The rest stay as they are."""
    return {"Muon": parameter.ndim == 2, "SparseAdam": "sparse" in name}.get(optimizer, True)


def build_optimizer(program, parameters):
    lr = LEARNING_RATES.get(program.optimizer, 0.01)
    groups = [{"params": parameters}]
    if program.groups and len(parameters) > 1:
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": lr / 2}]
        groups[1] |= {"weight_decay": 0.0} if "weight_decay" in OPTIONS[program.optimizer] else {}
    kind = getattr(schedulefree if program.optimizer in SCHEDULE_FREE else torch.optim, program.optimizer)
    options = dict(program.options) | ({"max_iter": 3} if program.optimizer == "LBFGS" else {})
    return kind(groups, lr=torch.tensor(lr) if program.tensor_lr else lr, **options)
