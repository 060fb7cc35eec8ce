"""PyTorch modules for the catalog entries that torch.nn does not provide, for use in your own models."""

from .exporters.modules import (
    FFN,
    GELUFFN,
    GLU,
    GatedFFN,
    GeGLU,
    GELUAndMul,
    Maxout,
    MoESwiGLU,
    ReGLU,
    ReLUFFN,
    Sign,
    SiLUAndMul,
    SwiGLU,
    Swish,
)

__all__ = [
    "FFN",
    "GELUFFN",
    "GLU",
    "GELUAndMul",
    "GatedFFN",
    "GeGLU",
    "Maxout",
    "MoESwiGLU",
    "ReGLU",
    "ReLUFFN",
    "SiLUAndMul",
    "Sign",
    "SwiGLU",
    "Swish",
]
