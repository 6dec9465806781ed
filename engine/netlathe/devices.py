"""Device capability checks."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Return True if `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
