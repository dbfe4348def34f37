"""Random models: a stem for vectors, sequences or images, some blocks, and a head."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tools.torch_models.catalog import WORDS, Function, Made, numbers, tokens


def _of(function: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    return Function(lambda _, x: function(x))


def _activation(draw: random.Random) -> nn.Module:
    layers = (
        *(
            nn.ReLU(),
            nn.ReLU(True),
            nn.ReLU6(),
            nn.GELU(),
            nn.GELU("tanh"),
            nn.SiLU(True),
            nn.Tanh(),
            nn.Sigmoid(),
        ),
        *(
            nn.LeakyReLU(0.2),
            nn.ELU(0.7),
            nn.SELU(),
            nn.CELU(2),
            nn.Softplus(2, 3),
            nn.Mish(),
            nn.Hardswish(),
        ),
        *(
            nn.Hardsigmoid(),
            nn.Hardtanh(-0.5, 0.7),
            nn.PReLU(),
            nn.Softsign(),
            nn.LogSigmoid(),
            nn.Softmax(-1),
        ),
        *(nn.LogSoftmax(1), nn.Tanhshrink(), nn.Dropout(0.5).eval(), nn.Identity()),
    )
    functions: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (
        lambda x: x.clamp(-0.3, 0.9),
        lambda x: (x.pow(2) + 1).log() - x.abs().add(1).sqrt(),
        lambda x: torch.where(x > 0.1, x, 1 - x / 2),
        lambda x: x.masked_fill(x < -0.5, 0.25).cumsum(-1),
        lambda x: torch.maximum(x.sin(), x.flip(-1).cos()),
        lambda x: functional.normalize(x, dim=-1) * x.detach().exp().reciprocal().clamp(max=2),
        lambda x: (x - x.mean(1, keepdim=True)) / (x.std(-1, keepdim=True) + 1),
        lambda x: x - x.max(1, keepdim=True).values + x.logsumexp(-1, keepdim=True),
        lambda x: torch.cat(x.chunk(2, -1)[::-1], -1) + x.roll(1, 1),
        lambda x: torch.stack([x, x.erf()], 1).amax(1),
        lambda x: x.clone().mul_(2).sub_(x.norm(dim=1, keepdim=True), alpha=0.1),
    )
    return draw.choice([*layers, *map(_of, functions)])


def _vector_block(draw: random.Random, shape: torch.Size) -> nn.Module:
    width, out = shape[-1], draw.choice([4, 6])
    choices = (
        lambda: nn.Linear(width, out, draw.random() < 0.7),
        lambda: nn.LayerNorm(width, elementwise_affine=draw.random() < 0.7),
        lambda: nn.RMSNorm(width),
        lambda: nn.Sequential(nn.Linear(width, 2 * out), nn.GLU()),
        lambda: Function(lambda own, x: x + own.layer(x), layer=nn.Linear(width, width)),
        lambda: Function(
            lambda own, x: torch.einsum("...i,oi->...o", x, own.w),
            w=nn.Parameter(torch.randn(out, width) / 2),
        ),
    )
    return draw.choice(choices)()


def _sequence_block(draw: random.Random, shape: torch.Size) -> nn.Module:
    width, kind = shape[-1], draw.choice([nn.LSTM, nn.GRU, nn.RNN])
    settings: dict[str, Any] = {
        "bias": draw.random() < 0.8,
        "batch_first": True,
        "bidirectional": draw.random() < 0.4,
    }
    heads = 2 - width % 2
    choices = (
        lambda: Function(
            lambda own, x: own.layer(x)[0], layer=kind(width, 4, draw.choice([1, 2]), **settings)
        ),
        lambda: nn.TransformerEncoderLayer(
            width, heads, 8, 0, batch_first=True, norm_first=draw.random() < 0.5
        ),
        lambda: Function(
            lambda own, x: own.layer(x, x, x)[0], layer=nn.MultiheadAttention(width, heads, batch_first=True)
        ),
        lambda: _of(lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True)),
        lambda: Function(
            lambda own, x: own.layer(x.permute(0, 2, 1)).mT, layer=_convolution(draw, nn.Conv1d, width)
        ),
        lambda: _vector_block(draw, shape),
    )
    return draw.choice(choices)()


def _convolution(draw: random.Random, kind: Any, channels: int) -> nn.Module:
    groups, (stride, dilation) = (
        draw.choice([1, 1, channels, 2 - channels % 2]),
        draw.choice([(1, 1), (2, 1), (1, 2)]),
    )
    padding = draw.choice([dilation, 2, *(["same"] if stride == 1 else [])])
    return kind(
        channels,
        groups * draw.choice([1, 2, 4][groups == 1 :]),
        draw.choice([1, 2, 3]),
        stride,
        padding,
        dilation,
        groups,
    )


def _image_block(draw: random.Random, shape: torch.Size) -> nn.Module:
    channels = shape[1]
    norm = nn.BatchNorm2d(channels)
    norm(torch.randn(4, *shape[1:]) + 1)
    choices = (
        *[lambda: _convolution(draw, nn.Conv2d, channels)] * 4,
        lambda: nn.GroupNorm(draw.choice([1, channels]), channels),
        lambda: nn.InstanceNorm2d(channels, affine=True),
        lambda: norm.eval(),
        lambda: nn.MaxPool2d(*draw.choice([(2,), (3, 2, 1), (2, 1)]), ceil_mode=draw.random() < 0.3),
        lambda: nn.AvgPool2d(*draw.choice([(2,), (3, 2, 1)]), count_include_pad=draw.random() < 0.5),
        lambda: nn.AdaptiveAvgPool2d(draw.choice([3, (2, 4)])),
        lambda: nn.Upsample(scale_factor=2, mode=draw.choice(["nearest", "bilinear"])),
        lambda: nn.ZeroPad2d((1, 0, 2, 1)),
        lambda: nn.ReflectionPad2d(1),
        lambda: nn.ConvTranspose2d(channels, 2, draw.choice([2, 3]), 2, draw.choice([0, 1])),
    )
    return draw.choice(choices)()


def generated(seed: int) -> Made:
    """The first that PyTorch itself can train."""
    draw = random.Random(seed)
    while True:
        with contextlib.suppress(RuntimeError, ValueError):
            model, batch = _drawn(draw)
            model(batch(2)["x"]).sum().backward()
            model.zero_grad()
            return model, batch


def _drawn(draw: random.Random) -> Made:
    block, batch, layers = draw.choice(
        [
            (_vector_block, numbers(5), [nn.Linear(5, 6)]),
            (_sequence_block, numbers(5, 4), [nn.Linear(4, 4)]),
            (
                _sequence_block,
                lambda rows: {"x": tokens(rows)["input_ids"]},
                [nn.Embedding(WORDS, 4, draw.choice([None, 0]))],
            ),
            (_image_block, numbers(2, 7, 8), [nn.Conv2d(2, 4, 1)]),
        ]
    )

    def shape() -> torch.Size:
        return nn.Sequential(*layers)(batch(2)["x"]).shape

    for _ in range(draw.randint(1, 3)):
        layers.append(block(draw, shape()))
        if min(shape()[1:]) < 2:
            layers.pop()
        layers.append(_activation(draw))
    layers[draw.randrange(len(layers))].requires_grad_(draw.random() < 0.7)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(shape()[1:].numel(), 3)), batch
