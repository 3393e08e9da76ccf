"""bf16 matrix products for CPUs without bf16 instructions, on which torch's own are up to 50 times slower than fp32."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class FastBFloat16(TorchDispatchMode):
    """Like bf16 hardware, it takes bf16 inputs, sums in fp32 and rounds the result."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return function(*(tensor.float() for tensor in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})
