"""Whether a module must give the same output twice, judged from the module itself."""

import torch

_RATES = ("dropout", "attention_dropout", "activation_dropout")


def has_dropout(module: torch.nn.Module) -> bool:
    for part in module.modules():
        rates = [part.p] if isinstance(part, torch.nn.modules.dropout._DropoutNd) else map(vars(part).get, _RATES)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


def has_adapters(module: torch.nn.Module) -> bool:
    """The reference pass switches them off, so even a frozen one makes two passes differ."""
    return any(hasattr(part, "base_layer") or hasattr(part, "original_module") for part in module.modules())


def is_trained(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
