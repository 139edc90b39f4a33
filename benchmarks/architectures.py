"""Networks that people ship, each with ten classes.

Without `norm`, a convolution has a bias in place of its BatchNorm, as in a file exported for inference.
"""

import torch
from torch import nn


def conv(before, after, kernel, stride=1, groups=1, activation=None, norm=False):
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=not norm)
    # Keeps the signal's size from layer to layer, as the folded BatchNorm of a trained network does.
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if activation else "linear")
    return nn.Sequential(layer, *[nn.BatchNorm2d(after)] * norm, *([activation()] if activation else []))


def classifier(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def squeeze_and_excite(width, narrow, activation, gate):
    pool = nn.AdaptiveAvgPool2d(1)
    return Gated(pool, nn.Conv2d(width, narrow, 1), activation(), nn.Conv2d(narrow, width, 1), gate())


def inverted_residual(before, wide, after, kernel, stride, activation, excite=(), norm=False):
    layers = [conv(before, wide, 1, activation=activation, norm=norm)] if wide != before else []
    layers += [
        conv(wide, wide, kernel, stride, wide, activation, norm),
        *excite,
        conv(wide, after, 1, norm=norm),
    ]
    return (Residual if stride == 1 and before == after else nn.Sequential)(*layers)


def _stages(table):
    """From rows of expansion, width, repeats, stride and kernel: the arguments of each block."""
    before = 32
    for expansion, after, repeats, stride, kernel in table:
        for at in range(repeats):
            yield before, before * expansion, after, kernel, 1 if at else stride
            before = after


def mobilenet_v2(norm=False):
    table = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2)]
    blocks = _stages((*row, 3) for row in [*table, (6, 320, 1, 1)])
    return nn.Sequential(
        conv(3, 32, 3, 2, 1, nn.ReLU6, norm),
        *(inverted_residual(*block, nn.ReLU6, norm=norm) for block in blocks),
        conv(320, 1280, 1, activation=nn.ReLU6, norm=norm),
        classifier(1280),
    )


def mobilenet_v3_small():
    table = [  # Expanded width, width, kernel, stride, and the squeezed width.
        *[(16, 16, 3, 2, 8), (72, 24, 3, 2, 0), (88, 24, 3, 1, 0), (96, 40, 5, 2, 24)],
        *[(240, 40, 5, 1, 64), (240, 40, 5, 1, 64), (120, 48, 5, 1, 32), (144, 48, 5, 1, 40)],
        *[(288, 96, 5, 2, 72), (576, 96, 5, 1, 144), (576, 96, 5, 1, 144)],
    ]
    layers, before = [conv(3, 16, 3, 2, 1, nn.Hardswish)], 16
    for at, (wide, after, kernel, stride, narrow) in enumerate(table):
        excite = [squeeze_and_excite(wide, narrow, nn.ReLU, nn.Hardsigmoid)] if narrow else []
        activation = nn.ReLU if at < 3 else nn.Hardswish
        layers.append(inverted_residual(before, wide, after, kernel, stride, activation, excite))
        before = after
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(576, 1024), nn.Hardswish(), nn.Linear(1024, 10)]
    return nn.Sequential(*layers, conv(96, 576, 1, activation=nn.Hardswish), *head)


def efficientnet_b0():
    table = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
    return nn.Sequential(
        conv(3, 32, 3, 2, 1, nn.SiLU),
        *(
            inverted_residual(*row, nn.SiLU, [squeeze_and_excite(row[1], row[0] // 4, nn.SiLU, nn.Sigmoid)])
            for row in _stages([*table, (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)])
        ),
        conv(320, 1280, 1, activation=nn.SiLU),
        classifier(1280),
    )


def _twice(before, after):
    return nn.Sequential(
        conv(before, after, 3, activation=nn.ReLU), conv(after, after, 3, activation=nn.ReLU)
    )


class Level(nn.Module):
    """One level of a U-Net, with all those below it."""

    def __init__(self, before, width, below):
        super().__init__()
        inner = Level(width, 2 * width, below - 1) if below > 1 else _twice(width, 2 * width)
        self.down, self.up = _twice(before, width), _twice(2 * width, width)
        self.inner = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))

    def forward(self, x):
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


def unet():
    return nn.Sequential(Level(3, 16, 3), nn.Conv2d(16, 10, 1))


def decoder():
    def stage(layer):
        return layer, nn.GroupNorm(8, layer.out_channels), nn.SiLU()

    return nn.Sequential(
        *stage(nn.Conv2d(3, 32, 3, 2, 1)),
        *stage(nn.Conv2d(32, 64, 3, 2, 1)),
        *stage(nn.ConvTranspose2d(64, 32, 4, 2, 1)),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        *stage(nn.Conv2d(32, 16, 3, 1, 1)),
        nn.Conv2d(16, 10, 3, 1, 1),
    )


def audio_cnn():
    layers = [nn.Conv1d(1, 32, 80, 4), nn.ReLU(), nn.MaxPool1d(4)]
    for before, after in [(32, 64), (64, 64), (64, 128)]:
        layers += [nn.Conv1d(before, after, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(32, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.layers(x)[0][:, -1])


class WhisperEncoder(nn.Module):
    """Of whisper-tiny's size, on six seconds of sound."""

    def __init__(self):
        from transformers import WhisperConfig, WhisperModel

        super().__init__()
        config = WhisperConfig(max_source_positions=300, decoder_layers=1)
        self.encoder, self.head = WhisperModel(config).encoder, nn.Linear(config.d_model, 10)

    def forward(self, features):
        return self.head(self.encoder(features).last_hidden_state.mean(1))


class Llama(nn.Module):
    def __init__(self):
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
        config = LlamaConfig(
            vocab_size=2000, **sizes, num_attention_heads=8, num_key_value_heads=4, use_cache=False
        )
        self.model, self.head = LlamaModel(config), nn.Linear(256, 10)

    def forward(self, tokens):
        return self.head(self.model(tokens).last_hidden_state.mean(1))
