"""Tiny configurations of common architectures. Each maker returns a module and a maker of inputs."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F


def images(channels=3):
    return lambda batch, size: (torch.randn(batch, channels, 8 * size, 8 * size),)


def tokens(batch, size):
    mask = torch.ones(batch, 3 * size, dtype=torch.long)
    mask[0, -2:] = 0
    return torch.randint(3, 40, mask.shape), mask


def sequences(batch, size):
    return (torch.randn(batch, 3 * size, 8),)


class Calls(nn.Module):
    """A transformers model with positional inputs and one output."""

    def __init__(self, model, *names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, first, second=None, third=None):
        return self.model(**dict(zip(self.names, (first, second, third), strict=False)), **self.fixed)[0]


class UNet(nn.Module):
    def __init__(self, transposed):
        super().__init__()
        norm = (lambda n: nn.GroupNorm(2, n)) if transposed else (lambda n: nn.InstanceNorm2d(n, affine=True))
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), norm(4), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1), norm(6), nn.ELU())
        self.up = (
            nn.ConvTranspose2d(6, 6, 2, stride=2)
            if transposed
            else nn.Upsample(scale_factor=2, mode="bilinear")
        )
        self.head = nn.Conv2d(10, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([self.up(self.middle(skip)), skip], 1))


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.Hardswish())
        self.expand = nn.Sequential(
            nn.Conv2d(8, 16, 1, bias=False),
            nn.BatchNorm2d(16),
            nn.Hardswish(),
            nn.Conv2d(16, 16, 5, padding=2, groups=16, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1), nn.ReLU(), nn.Conv2d(4, 16, 1), nn.Hardsigmoid()
        )
        self.project = nn.Sequential(nn.Conv2d(16, 8, 1, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 12),
            nn.Hardswish(),
            nn.Dropout(0.2),
            nn.Linear(12, 3),
        )

    def forward(self, x):
        x = self.stem(x)
        wide = self.expand(x)
        return self.head(x + self.project(wide * self.excite(wide)))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Oddities(nn.Module):
    """Operators that the named architectures happen not to use."""

    def __init__(self):
        super().__init__()
        self.conv, self.prelu = nn.Conv2d(3, 8, 3, padding="same", dilation=2), nn.PReLU(8)
        self.affine, self.mix = nn.Linear(2, 6), nn.Parameter(torch.randn(2, 4))

    def forward(self, x):
        y = F.pixel_shuffle(self.prelu(self.conv(x)), 2)
        y = F.interpolate(F.avg_pool2d(y, 3, 2, 1), scale_factor=1.5, mode="bicubic").roll(1, 2).flip(3)
        a, b = y.chunk(2, 1)
        y = torch.cat([F.mish(a) * b.cumsum(2).tanh(), F.softplus(b).logsumexp(1, keepdim=True)], 1)
        pooled = F.normalize(y.amax((2, 3)) + y.std((2, 3)), dim=1)
        return torch.einsum("bc,cd->bd", pooled, self.mix) + self.affine(pooled).unflatten(1, (2, 3)).prod(
            1
        ).sum(1, keepdim=True)


def cnn():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Conv2d(4, 6, 3),
        nn.ReLU(),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = ("input_ids", "attention_mask")
WHISPER = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

# Name: (module, inputs for a batch and a size, the free axes of the inputs).
ARCHITECTURES = {
    "MLP": (lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), sequences, (0, 1)),
    "CNN": (cnn, images(), (0, 2, 3)),
    "ResNet": (
        lambda: Calls(
            hf.ResNetForImageClassification(
                hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type="basic")
            ),
            "pixel_values",
        ),
        images(),
        (0, 2, 3),
    ),
    "MobileNetV2": (
        lambda: Calls(
            hf.MobileNetV2ForImageClassification(
                hf.MobileNetV2Config(depth_multiplier=0.1, finegrained_output=False, tf_padding=False)
            ),
            "pixel_values",
        ),
        images(),
        (0, 2, 3),
    ),
    "MobileNetV3": (MobileNetV3, images(), (0, 2, 3)),
    "ConvNeXt": (
        lambda: Calls(
            hf.ConvNextForImageClassification(
                hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 12], depths=[1, 1])
            ),
            "pixel_values",
        ),
        images(),
        (0, 2, 3),
    ),
    "UNet-transposed": (lambda: UNet(True), images(), (0,)),
    "UNet-bilinear": (lambda: UNet(False), images(), (0,)),
    "LSTM": (lambda: Recurrent(nn.LSTM), sequences, (0,)),
    "GRU": (lambda: Recurrent(nn.GRU), sequences, (0,)),
    "TransformerEncoder": (
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, enable_nested_tensor=False
        ),
        sequences,
        (0,),
    ),
    "BERT": (
        lambda: Calls(
            hf.BertForMaskedLM(hf.BertConfig(vocab_size=40, max_position_embeddings=20, **SMALL)), *TEXT
        ),
        tokens,
        (0, 1),
    ),
    "DistilBERT": (
        lambda: Calls(
            hf.DistilBertForSequenceClassification(
                hf.DistilBertConfig(vocab_size=40, dim=16, n_layers=2, n_heads=2, hidden_dim=24)
            ),
            *TEXT,
        ),
        tokens,
        (0, 1),
    ),
    "GPT-2": (
        lambda: Calls(
            hf.GPT2LMHeadModel(
                hf.GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2, n_positions=20, **SPECIAL)
            ),
            *TEXT,
            use_cache=False,
        ),
        tokens,
        (0, 1),
    ),
    "Llama": (
        lambda: Calls(
            hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=40, num_key_value_heads=1, **SMALL)),
            *TEXT,
            use_cache=False,
        ),
        tokens,
        (0, 1),
    ),
    "T5": (
        lambda: Calls(
            hf.T5ForConditionalGeneration(
                hf.T5Config(
                    vocab_size=40,
                    d_model=16,
                    d_kv=8,
                    d_ff=24,
                    attn_implementation="eager",
                    num_layers=1,
                    num_heads=2,
                )
            ),
            *TEXT,
            "decoder_input_ids",
            use_cache=False,
        ),
        lambda *size: (*tokens(*size), tokens(*size)[0]),
        (0, 1),
    ),
    "ViT": (
        lambda: Calls(
            hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **SMALL)), "pixel_values"
        ),
        images(),
        (0,),
    ),
    "Whisper": (
        lambda: Calls(
            hf.WhisperForConditionalGeneration(
                hf.WhisperConfig(
                    vocab_size=40,
                    d_model=16,
                    num_mel_bins=6,
                    max_source_positions=5,
                    max_target_positions=20,
                    **WHISPER,
                    **SPECIAL,
                )
            ),
            "input_features",
            "decoder_input_ids",
            "decoder_attention_mask",
            use_cache=False,
        ),
        lambda batch, size: (torch.randn(batch, 6, 10), *tokens(batch, size)),
        (0,),
    ),
    "Oddities": (Oddities, images(), (0,)),
}


def build(name):
    """In eval mode, with every parameter different, as after training: exporters merge equal ones."""
    torch.manual_seed(0)
    make, inputs, free = ARCHITECTURES[name]
    module = make().eval()
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.8, 1.2)
    return module, inputs, free
