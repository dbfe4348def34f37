"""Ops in their usual forms and at their edges. A case takes (batch, 4, 6) halves, so there are many ties."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch.nn import functional as F

Case = Callable[[torch.Tensor], Any]
LOWEST = torch.finfo(torch.float32).min


def _weights(h: torch.Tensor, *shape: int) -> torch.Tensor:
    """Of any shape, and with a gradient."""
    return h.mean(0).flatten().repeat(9)[: torch.Size(shape).numel()].reshape(shape) / 2


def _after(change: Case) -> Case:
    def case(h: torch.Tensor) -> torch.Tensor:
        change(h := h.clone())
        return h

    return case


def _finite(h: torch.Tensor) -> torch.Tensor:
    return torch.where(h.isinf(), 7, h)


def _attend(h: torch.Tensor, mask: Any = None, **settings: Any) -> torch.Tensor:
    h = h[:, None] / 2
    return F.scaled_dot_product_attention(h, h.cos(), h, mask, **settings)


def _later(value: float) -> torch.Tensor:
    return torch.full((4, 4), value).triu(1)


VALUES: list[Case] = [
    lambda h: h.abs() + h.neg().square() / 9 + h.sign() + h.sin() + h.cos() + h.erf() + h.tanh(),
    lambda h: (a := h.abs() + 1).log() + a.sqrt() + a.rsqrt() + a.reciprocal() + a.log1p(),
    lambda h: (h / 4).exp() + (h / 4).expm1() + h.sigmoid(),
    lambda h: h.floor() + h.ceil() + h.round() + h.long().round() + h,
    lambda h: F.relu(h) + F.relu6(2 * h) + F.leaky_relu(h, 0.2) + F.hardtanh(h, -2, 1),
    lambda h: F.hardswish(h),
    lambda h: F.hardsigmoid(h),
    lambda h: F.elu(h, 0.5) + F.selu(h) + F.celu(h, 2) + F.mish(h) + F.silu(h),
    lambda h: F.softplus(h, 2, 3) + F.logsigmoid(40 * h) / 40 + F.softplus(40 * h) / 40,
    lambda h: F.gelu(h) + F.gelu(h, approximate="tanh") + F.prelu(h, _weights(h, 4)),
    lambda h: F.glu(h, -2),
    lambda h: h.clamp(-1, 1) + h.clamp_min(0) + h.clamp_max(0.5) + h.clip(max=1),
    lambda h: h.clamp(h.flip(1), h.flip(2)),
    lambda h: h.clamp(min=h.flip(1)) + h.clamp_max(h.flip(2)),
    lambda h: h.clamp(1, -1) + h.long().clamp(0.5, 2),
    lambda h: torch.maximum(h, h.flip(1)) + 2 * torch.min(h, h.flip(2)),
    lambda h: h**0 + h**1 + h**2 / 4 + h**3 / 9 + (h / 3) ** 5,
    lambda h: (h.abs() + 1) ** -0.5 + 2 ** (h / 2) + (h.abs() + 1) ** (h / 4),
    lambda h: (h.abs() / 3) ** (h.flip(1).abs() + 1),
    lambda h: h % 1.5 + h.remainder(-2),
    lambda h: h.remainder(h.flip(1).abs() + 1),
    lambda h: h.div(2, rounding_mode="floor") + h.div(-2, rounding_mode="trunc") + h.detach() // 2,
    lambda h: h.add(h.flip(1), alpha=2) + h.sub(1, alpha=3) + torch.rsub(h, 1, alpha=2) + h.true_divide(2),
    lambda h: torch.where(h > 0, h, 2) + torch.where(h < 0, 1.5, h) + torch.where(h == 0, 1, 0),
    lambda h: h.masked_fill(h[:, :1] > 0, 2) + h.masked_fill(h < 0, h.mean()),
    lambda h: _finite(h.masked_fill(h > 1, -inf)) + h.isnan(),
]
WHOLE_NUMBERS: list[Case] = [
    lambda h: h.long() % -3 + h.long() / 2,
    lambda h: h.long().abs() + h.long().sign() - h.int() ** 2 + (-h.long()).square(),
    lambda h: h.long().relu() * h,
    lambda h: F.hardtanh(h.long(), -1, 2) * h,
    lambda h: h.long() ** 4 / 50 + 2.0 ** h.long().abs() / 9,
    lambda h: ((h > 0) + (h > 1)) * h + (h > 0) * (h < 2) + (h >= 0).long() + h.bool(),
    lambda h: (((h > 0) & (h != 2)) | ~(h <= -1) ^ (h == 1)) * h,
    lambda h: h.logical_and(h > 0) * h + h.logical_or(h.flip(1)) + h.logical_not() + h.logical_xor(h > 1),
    lambda h: torch.maximum(h > 0, h < -1) * h,
    lambda h: (h > 0).sum(1) + (h > 0).cumsum(1)[:, 2] + (h > 0).amax(1) + h.long().amin(1),
    lambda h: (h > 2).any(1) * 1 + h.all(-2) + (h > 0).max(1).values + h.long().min(1).indices,
    lambda h: ((h > 0).to(torch.uint8) - 1) / 255 + (h.long() * 100).to(torch.int8) / 100,
    lambda h: ((h > 0).to(torch.uint8) * 200 + 100) / 255,
    lambda h: F.one_hot(h.argmax(-1), 6) * h + h.argmin(1, keepdim=True),
    lambda h: (h > 0).long().argmax(-1),
    lambda h: (h > 0).masked_fill(h > 2, False) * h + h.long().masked_fill(h < 0, 2),
    lambda h: torch.cat([h > 0, h.long(), h], 1),
    lambda h: F.pad(h.long(), (1, 0), value=2).flip(1).roll(1, 2),
    lambda h: (h > 0).flip(1).transpose(1, 2)[:, 1::2].repeat(1, 2, 1).tril(),
    lambda h: torch.stack([h > 0, h < 1], -1).unbind(1)[1],
    lambda h: h.detach().sum(1, dtype=torch.int64) + h.double().mean(1).type_as(h),
]
REDUCTIONS: list[Case] = [
    lambda h: h.sum((-1, 1), keepdim=True) / 9 + h.mean(-2, True) + h.mean() + h.sum().sum(0) / 99,
    lambda h: h.amax((1, 2)) + h.amin(-1)[:, 0] + h.max() + h.min(),
    lambda h: h.max(-1, keepdim=True).values + h.min(1, True)[0] + h.max(2, True).indices,
    lambda h: h.flatten(1).argmax(1) + h[:, 0].sum(1) + h.mean(0).argmax(),
    lambda h: h.var(1) + h.var(1, False) + h.var(-2, correction=2) + h.std(1) + h.std(),
    lambda h: (h * 0).std(-1, keepdim=True) + (h * 0).norm(dim=-1, keepdim=True),
    lambda h: h.norm(dim=1) + h.norm(1, 1) + torch.linalg.vector_norm(h, dim=(1, 2))[:, None],
    lambda h: F.normalize(h, dim=-1) + F.normalize(h, 1),
    lambda h: F.cosine_similarity(h, h.flip(1), -1) + F.cosine_similarity(h, h[:, :1], 2),
    lambda h: F.cosine_similarity(h, h[..., :1].abs() + 1, -1),
    lambda h: h.cumsum(-1) + h.cumsum(1),
    lambda h: h.logsumexp((1, 2), True) + h.logsumexp(-1, True),
    lambda h: _finite(h.detach().masked_fill(h[..., :1] > 0, -inf).logsumexp(-1)),
    lambda h: h.softmax(1) + h.log_softmax(-2) + h.softmax(0),
    lambda h: (
        (h[..., :4] + _later(-inf)).softmax(-1) + h[..., :4].masked_fill(h[..., :1] > 0, -1e9).softmax(2)
    ),
    lambda h: _finite((h[..., :4] + _later(-inf)).log_softmax(-1)),
    lambda h: (h[..., :4] + _later(-inf)).max(-1).values + (h[..., :4] + _later(-inf)).amax(-1),
    lambda h: _attend(h) + _attend(h, is_causal=True, scale=0.3),
    lambda h: _attend(h, (h[..., :4] > 1)[:, None]),
    lambda h: _attend(h, h[..., :4].masked_fill(h[..., :4] < 1, -inf)[:, None]),
    lambda h: _attend(h.detach(), _later(-inf) + (h[:, None, None, :, 0] > 0) * LOWEST),
    lambda h: F.layer_norm(h, (4, 6), h.mean(0)) + F.rms_norm(h, (6,), _weights(h, 6)),
    lambda h: F.group_norm(h, 2, _weights(h, 4)) + F.instance_norm(h, bias=_weights(h, 4)),
    lambda h: F.batch_norm(h, torch.ones(4), torch.full((4,), 2.0), None, _weights(h, 4)),
]
SHAPES: list[Case] = [
    lambda h: h.permute(0, -1, 1) + h.swapaxes(1, 2) + h.movedim(-1, 1) + h.mT + h.mean(0).t() + h.mean(0).T,
    lambda h: h.movedim((1, 2), (2, 1)),
    lambda h: h.unflatten(-1, (2, -1)).flatten(1, 2).unsqueeze(-1).squeeze().reshape_as(h).view_as(h),
    lambda h: h[:, :1].expand(-1, 4, -1) + h[..., :1].expand_as(h) + h.mean(0).broadcast_to(h.shape),
    lambda h: torch.cat([h[:, -3:-1], h[:, 1:99], h[:, 3:1], h[:, ::3], h.narrow(1, -2, 2)], -2),
    lambda h: h[:, -1] + h.detach()[0, 1] + h.detach()[-1, -2] + h.select(-2, 1),
    lambda h: torch.concat([*h.split(4, -1)[::-1], *h.chunk(4, 2)[1:], h.split([1, 0, 5], 2)[2]], 2),
    lambda h: torch.stack(h.unbind(-1)[::2], -2),
    lambda h: h.flip(-1, 1) + h.roll((1, -8), (1, -1)) + h.roll(4, 1) + h.flip(0),
    lambda h: h.repeat(1, 2, 1) + h.repeat_interleave(2, -2),
    lambda h: F.pad(h, (1, -2, -1, 2), value=1.5),
    lambda h: F.pad(h, (2, 1), "reflect") + F.pad(h, (1, 2), "replicate") + F.pad(h, (3, 0), "circular"),
    lambda h: F.pad(h, (-1, 2), "circular"),
    lambda h: h[:, [0, -1, 0]] + h[:, [1, 1, 2], [0, -1, 2]][..., None],
    lambda h: h[torch.arange(h.shape[0]), :, h[:, 0].argmax(1)],
    lambda h: h.gather(-1, h.argmax(2, True).expand(-1, -1, 2)[:, :3]),
    lambda h: h.index_select(-1, torch.tensor([5, 0, 0])) + h.index_select(2, torch.tensor(1)),
    lambda h: h.tril(-1) + h.triu(2) + torch.eye(4, 6) + torch.arange(6) + torch.arange(1, -0.5, -0.25),
    lambda h: h.new_ones(6) + h.new_full((4, 1), 2) * torch.full_like(h, 1.5, dtype=torch.int64) * h,
    lambda h: h / h.shape[0] + h.numel() % 5 + torch.zeros_like(h) + torch.scalar_tensor(2),
    lambda h: F.embedding(h[:, 0].long().abs() % 4, h.mean(0), padding_idx=-3),
    lambda h: h @ _weights(h, 6) + _weights(h, 6) @ h.mT + F.linear(h, _weights(h, 6)),
    lambda h: (
        _weights(h, 2, 4) @ h
        + _weights(h, 6) @ _weights(h, 6, 6)
        + torch.outer(h[:, 0, 0], _weights(h, 6))[:, None]
    ),
    lambda h: torch.baddbmm(h[..., :4], h, h.mT, beta=0.5, alpha=0.1) + h.bmm(h.mT) / 9,
    lambda h: torch.addmm(h[:, 0], h[:, 1], _weights(h, 6, 6), beta=0) + h[:, 0].mm(_weights(h, 6, 6)),
    lambda h: torch.einsum("bij,bkj->bki", h, h.cos()) + torch.einsum("...j,kj", h, h.mean(0)),
    lambda h: torch.einsum("bij,j->bj", h, _weights(h, 6)) + torch.einsum("bij->bj", h),
    _after(lambda h: h[:, 1:3, ::2].mul_(2)),
    _after(lambda h: h[:, -1][:, 2:].sigmoid_()),
    _after(lambda h: h.__setitem__((slice(None), 0), h[:, 1] * 2)),
    _after(lambda h: (h[:, 0].zero_(), h[:, 1].fill_(2), h[..., 0].copy_(h[..., 1].long()))),
    _after(lambda h: h.masked_fill_(h > 1, 0).clamp_(min=-1).add_(1).div_(2).tril_()),
    _after(lambda h: h.__setitem__(h > 0, 0)),
    _after(lambda h: (h.__setitem__(h[..., 0] > 0, 2), h.__setitem__((slice(None), h[0] < 0), 1))),
    _after(lambda h: h.detach_()),
    _after(lambda h: h.unsqueeze_(1).transpose_(2, 3)),
    lambda h: (g := h.clone())[:, :2].detach().sum() + g.to(torch.float32, copy=True).mul_(2),
]
IMAGES: list[Case] = [
    lambda h: F.conv1d(h, _weights(h, 2, 4, 2), _weights(h, 2), 2, 1, 2),
    lambda h: F.conv1d(h, _weights(h, 8, 1, 2), padding="same", groups=4),
    lambda h: F.conv2d(h.view(-1, 2, 3, 4), _weights(h, 4, 1, 2, 3), None, (1, 2), (1, 2), (2, 1), 2),
    lambda h: F.conv2d(h[:, None], _weights(h, 2, 1, 2, 2), None, 3, "valid"),
    lambda h: F.conv_transpose1d(h, _weights(h, 4, 2, 3), _weights(h, 2), 2, 1, 1),
    lambda h: F.conv_transpose2d(h[:, None], _weights(h, 1, 2, 2, 2), None, (2, 1), (2, 0), dilation=(1, 2)),
    lambda h: F.max_pool1d(h, 3, 2, 1, ceil_mode=True),
    lambda h: F.max_pool2d(h[:, None].relu(), 2),
    lambda h: F.max_pool2d(h[:, None].sign() + h[:, None] - h[:, None].detach(), (3, 2), (2, 1), 1),
    lambda h: F.adaptive_max_pool1d(h, 2),
    lambda h: F.adaptive_max_pool2d(h[:, None], (2, 1)),
    lambda h: F.avg_pool1d(h, 3, 2, 1, True) + F.avg_pool1d(h, 3, 2, 1, True, False),
    lambda h: F.avg_pool2d(h[:, None], (3, 4), 3, (0, 1), True),
    lambda h: F.adaptive_avg_pool1d(h, 4) + F.adaptive_avg_pool2d(h, (None, 4)),
    lambda h: F.interpolate(h, 9) + F.interpolate(h, scale_factor=1.6) + F.interpolate(h, 9, mode="linear"),
    lambda h: F.interpolate(h, scale_factor=1.1, mode="linear"),
    lambda h: F.interpolate(h[:, None], scale_factor=(1.2, 1.5), mode="bilinear"),
    lambda h: F.interpolate(h[:, None], (3, 7), mode="bilinear", align_corners=True),
    lambda h: F.interpolate(h[:, None], scale_factor=2),
    lambda h: F.interpolate(h[:, None], (3, 9), mode="bicubic"),
    lambda h: F.interpolate(h[:, None], (4, 5), mode="bicubic", align_corners=True),
    lambda h: F.interpolate(h[:, None], scale_factor=(1.6, 0.7), mode="bicubic"),
    lambda h: F.dropout(h, 1.0, False) + F.dropout1d(h, 0.5, False) + F.dropout2d(h[..., None], 0.0)[..., 0],
    lambda h: torch.gru_cell(h[:, 0], h[:, 1, :2], _weights(h, 6, 6), _weights(h, 6, 2)),
    lambda h: torch.lstm_cell(h[:, 0], h[:, 1:3, :2].unbind(1), _weights(h, 8, 6), _weights(h, 8, 2))[1],
    lambda h: torch.rnn_tanh_cell(h[:, 0], h[:, 1], _weights(h, 6, 6), _weights(h, 6, 6)),
    lambda h: torch.rnn_relu_cell(h[:, 0], h[:, 1], _weights(h, 6, 6), _weights(h, 6, 6) / 2),
]
