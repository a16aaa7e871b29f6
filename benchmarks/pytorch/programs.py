"""Small PyTorch programs. Each is a module's constructor, and the shapes of its float inputs."""

import math

import torch
from torch import nn
from torch.nn import functional as fn


class Program(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / math.sqrt(shape[-1]))


def mlp(m, x):
    h = fn.gelu(m.first(x))
    h = m.norm(h)
    return m.second(h)


def residual_convolutions(m, x):
    h = fn.relu(m.norm(m.first(x)))
    h = m.second(h) + x
    return fn.adaptive_avg_pool2d(h, 2)


def attention(m, x):
    q, k, v = m.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
    scores = q @ k.transpose(-1, -2) / 4
    shares = scores.softmax(-1)
    return shares @ v


def classifier(m, x):
    logits = m.head(torch.tanh(x))
    logs = fn.log_softmax(logits, -1)
    return logs, logits.argmax(-1)


TUNING = {
    "mlp": (
        lambda: Program(
            mlp, first=nn.Linear(64, 96), norm=nn.LayerNorm(96), second=nn.Linear(96, 32)
        ),
        (8, 64),
    ),
    "residual convolutions": (
        lambda: Program(
            residual_convolutions,
            first=nn.Conv2d(8, 8, 3, padding=1),
            norm=nn.BatchNorm2d(8),
            second=nn.Conv2d(8, 8, 3, padding=1),
        ),
        (2, 8, 12, 12),
    ),
    "attention": (lambda: Program(attention, qkv=nn.Linear(32, 96)), (2, 12, 32)),
    "classifier": (lambda: Program(classifier, head=nn.Linear(48, 20)), (16, 48)),
}


def gated_unit(m, x):
    gate = fn.silu(m.gate(x))
    h = gate * m.up(x)
    return m.down(h)


def root_mean_square(m, x):
    squares = x.float().pow(2).mean(-1, keepdim=True)
    scaled = x * torch.rsqrt(squares + 1e-6).to(x.dtype)
    return m.dense(scaled)


def rotary(m, x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = (3 * angles).cos(), (3 * angles).sin()
    left = first * cos - second * sin
    right = second * cos + first * sin
    return torch.cat([left, right], -1)


def causal_attention(m, q, k, v):
    h = fn.scaled_dot_product_attention(q, k, v, is_causal=True)
    return m.out(h.transpose(1, 2).flatten(2))


def squeeze_and_excite(m, x):
    h = fn.hardswish(m.depthwise(x))
    means = h.mean((2, 3), keepdim=True)
    gate = torch.sigmoid(m.excite(means))
    return h * gate


def upsampler(m, x):
    h = fn.interpolate(x, scale_factor=2, mode="bilinear")
    h = m.convolution(h)
    h = m.norm(h)
    return fn.leaky_relu(h, 0.2)


def gated_recurrence(m, x, h):
    for step in x:
        update = torch.sigmoid(m.update(torch.cat([step, h], -1)))
        new = torch.tanh(m.new(step))
        h = (1 - update) * h + update * new
    return h


def nearest_rows(m, x):
    unit = fn.normalize(x, dim=-1)
    scores = unit @ m.table.T
    return scores.topk(3)


def soft_losses(m, x, y):
    shares = y.softmax(-1)
    entropy = -(shares * fn.log_softmax(x, -1)).sum(-1)
    smooth = fn.softplus(x - y).mean(-1)
    return entropy + smooth


def sound_frames(m, x):
    h = m.convolution(x)
    h = fn.glu(h, 1)
    power = h * h + 0.01
    return fn.avg_pool1d(power.log(), 2)


def standardised(m, x):
    centred = x - x.mean(0)
    spread = x.var(0).sqrt()
    z = centred / (spread + 0.1)
    return z.T @ z


def mixture(m, x):
    shares = m.router(x).softmax(-1)
    experts = torch.einsum("bi,eoi->beo", x, m.experts)
    weighted = shares[..., None] * fn.elu(experts)
    return weighted.sum(1)


TUNING |= {
    "gated unit": (
        lambda: Program(
            gated_unit, gate=nn.Linear(48, 128), up=nn.Linear(48, 128), down=nn.Linear(128, 48)
        ),
        (6, 48),
    ),
    "root mean square": (lambda: Program(root_mean_square, dense=nn.Linear(256, 24)), (10, 256)),
    "rotary": (lambda: Program(rotary), (2, 10, 32), (10, 16)),
    "causal attention": (
        lambda: Program(causal_attention, out=nn.Linear(32, 32)),
        *[(2, 2, 14, 16)] * 3,
    ),
    "squeeze and excite": (
        lambda: Program(
            squeeze_and_excite,
            depthwise=nn.Conv2d(12, 12, 5, groups=12),
            excite=nn.Conv2d(12, 12, 1),
        ),
        (2, 12, 10, 10),
    ),
    "upsampler": (
        lambda: Program(upsampler, convolution=nn.Conv2d(4, 8, 3), norm=nn.GroupNorm(2, 8)),
        (1, 4, 7, 7),
    ),
    "gated recurrence": (
        lambda: Program(gated_recurrence, update=nn.Linear(40, 24), new=nn.Linear(16, 24)),
        (3, 4, 16),
        (4, 24),
    ),
    "nearest rows": (lambda: Program(nearest_rows, table=weight(60, 32)), (12, 32)),
    "soft losses": (lambda: Program(soft_losses), (32, 40), (32, 40)),
    "sound frames": (lambda: Program(sound_frames, convolution=nn.Conv1d(6, 16, 7, 2)), (2, 6, 63)),
    "standardised": (lambda: Program(standardised), (100, 12)),
    "mixture": (
        lambda: Program(mixture, router=nn.Linear(32, 4), experts=weight(4, 20, 32)),
        (9, 32),
    ),
}


def patches(m, x):
    tokens = m.embed(x).flatten(2).transpose(1, 2)
    h = m.norm(tokens + m.places)
    return m.head(h.mean(1))


def cross_attention(m, x, memory):
    h, _ = m.attention(x, memory, memory, need_weights=False)
    return m.norm(x + h)


def long_short_memory(m, x, h, c):
    i, f, g, o = (m.new(x) + m.old(h)).chunk(4, -1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def inverted_residual(m, x):
    h = fn.relu6(m.widen(x))
    h = fn.mish(m.depthwise(h))
    return x + m.narrow(h)


def decoder_block(m, x, skip):
    h = m.up(x)
    h = torch.cat([h, skip], 1)
    h = fn.instance_norm(m.convolution(h))
    return torch.tanh(h)


def boxes(m, x):
    offsets = m.head(x)
    centres = torch.sigmoid(offsets[..., :2]) * 8
    sizes = torch.exp(offsets[..., 2:].clamp(max=4))
    return centres - sizes / 2, centres + sizes / 2


def contrast(m, x, y):
    scores = fn.cosine_similarity(m.left(x)[:, None], m.right(y)[None], -1) * 5
    return torch.logsumexp(scores, -1) - scores.diagonal()


def graph_layer(m, x, links):
    shares = links.square() + 0.1
    shares = shares / shares.sum(-1, keepdim=True)
    h = shares @ m.dense(x)
    return fn.prelu(h, m.slope)


def capped_logits(m, x):
    h = fn.rms_norm(x, (64,), eps=1e-6)
    h = fn.gelu(m.first(h), approximate="tanh")
    logits = 30 * torch.tanh(m.second(h) / 30)
    return logits.softmax(-1)


def snake(m, x):
    h = m.dilated(fn.pad(x, (4, 0)))
    h = h + torch.sin(2 * h).square() / 2
    return fn.max_pool1d(h, 2)


def low_rank(m, x):
    update = x @ m.down.T @ m.up.T
    h = m.dense(x) + 2 * update
    return fn.hardsigmoid(h) * h.abs().add(1).sqrt()


HELD_OUT = {
    "patches": (
        lambda: Program(
            patches,
            embed=nn.Conv2d(3, 32, 4, 4),
            places=weight(16, 32),
            norm=nn.LayerNorm(32),
            head=nn.Linear(32, 10),
        ),
        (3, 3, 16, 16),
    ),
    "cross attention": (
        lambda: Program(
            cross_attention,
            attention=nn.MultiheadAttention(24, 3, batch_first=True),
            norm=nn.LayerNorm(24),
        ),
        (2, 5, 24),
        (2, 11, 24),
    ),
    "long short-term memory": (
        lambda: Program(long_short_memory, new=nn.Linear(20, 64), old=nn.Linear(16, 64)),
        (5, 20),
        *[(5, 16)] * 2,
    ),
    "inverted residual": (
        lambda: Program(
            inverted_residual,
            widen=nn.Conv2d(6, 24, 1),
            depthwise=nn.Conv2d(24, 24, 3, padding=1, groups=24),
            narrow=nn.Conv2d(24, 6, 1),
        ),
        (1, 6, 9, 9),
    ),
    "decoder block": (
        lambda: Program(
            decoder_block, up=nn.ConvTranspose2d(8, 4, 2, 2), convolution=nn.Conv2d(8, 4, 3)
        ),
        (1, 8, 5, 5),
        (1, 4, 10, 10),
    ),
    "boxes": (lambda: Program(boxes, head=nn.Linear(40, 4)), (2, 25, 40)),
    "contrast": (
        lambda: Program(contrast, left=nn.Linear(24, 16), right=nn.Linear(30, 16)),
        (18, 24),
        (18, 30),
    ),
    "graph layer": (
        lambda: Program(graph_layer, dense=nn.Linear(12, 20), slope=weight(1)),
        (30, 12),
        (30, 30),
    ),
    "capped logits": (
        lambda: Program(capped_logits, first=nn.Linear(64, 80), second=nn.Linear(80, 50)),
        (7, 64),
    ),
    "snake": (lambda: Program(snake, dilated=nn.Conv1d(5, 10, 3, dilation=2)), (2, 5, 40)),
    "low rank": (
        lambda: Program(low_rank, dense=nn.Linear(56, 56), down=weight(4, 56), up=weight(56, 4)),
        (8, 56),
    ),
}
