import mmdet.models
import torch

from swin_mm import SwinBackbone


def assert_close(found, expected, tolerance=1e-4, name=""):
    """Within `tolerance` of the largest expected value."""
    limit = tolerance * float(expected.detach().abs().max()) if expected.numel() else 0
    limit += torch.finfo(torch.float32).tiny  # what leaks through the shift mask is denormal
    torch.testing.assert_close(found, expected, rtol=0, atol=limit, msg=lambda m: f"{name}: {m}")


def randomised(module, seed=0):
    """Zero biases and tables would hide errors in padding and position bias."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            spread = 0.02 if parameter.ndim > 1 and parameter.shape[1] > 48 else 0.2
            parameter += spread * torch.randn(parameter.shape, generator=generator)
    return module


def outputs_and_gradients(module, *inputs):
    """By name: the outputs, and the gradients of the float inputs and of every parameter."""
    leaves = []

    def leaf(value):
        if isinstance(value, list):
            return [leaf(item) for item in value]
        leaves.append(value.clone().requires_grad_())
        return leaves[-1]

    module.zero_grad()
    torch.manual_seed(0)
    outputs = module(leaf(inputs[0]), *inputs[1:])
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
    torch.autograd.backward(outputs, grads)
    return {
        **{f"output {index}": out.detach() for index, out in enumerate(outputs)},
        **{f"input {index}": value.grad for index, value in enumerate(leaves)},
        **{name: value.grad for name, value in module.named_parameters() if value.grad is not None},
    }


def assert_same_results(ours, oracle, *inputs, tolerance=1e-4):
    found, expected = (outputs_and_gradients(module, *inputs) for module in (ours, oracle))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(found[name], value, tolerance, name)


def backbone_pair(backend="auto", stock_type=mmdet.models.SwinTransformer, **options):
    """In training mode, so stochastic depth must also draw the same numbers."""
    torch.manual_seed(0)
    ours, stock = SwinBackbone(backend=backend, **options), stock_type(**options)
    stock.load_state_dict(randomised(ours).state_dict(), strict=True)
    ours.train()
    stock.train()
    return ours, stock


def relative_error(model, images, dtype, exact):
    """Under autocast, summed over the outputs and gradients in `exact`."""
    model.forward = torch.autocast(images.device.type, dtype)(model.forward)
    found = outputs_and_gradients(model, images)
    return sum((found[key] - value).norm() / value.norm() for key, value in exact.items())
