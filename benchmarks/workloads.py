"""The models and batches that the training benchmarks share. Each is seeded, and has no Dropout."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import architectures
import torch
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def mlp(*widths):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *mlp(9216, 128, 10),
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True) for _ in range(2))
        )

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).mean(1))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = 1 if before == after else 2
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool, self.avgpool = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, classes)

    def forward(self, image):
        x = self.maxpool(self.bn1(self.conv1(image)).relu())
        return self.fc(self.avgpool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


class Adapted(nn.Module):
    def __init__(self, linear, rank=8):
        super().__init__()
        self.linear = linear
        self.lora_A = nn.Parameter(torch.zeros(linear.in_features, rank))
        self.lora_B = nn.Parameter(torch.zeros(rank, linear.out_features))

    def forward(self, x):
        return self.linear(x) + x @ self.lora_A @ self.lora_B


class AdaptedMiniLM(nn.Module):
    """torch's twin of the ONNX file after `replace_head` and `add_lora`, whose new weights it is given."""

    def __init__(self):
        from transformers import AutoModel, logging

        logging.set_verbosity_error()

        super().__init__()
        self.bert = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval().requires_grad_(False)
        for layer in self.bert.encoder.layer:
            own = layer.attention.self
            own.query, own.value = Adapted(own.query), Adapted(own.value)
        self.head = nn.Linear(384, 10)

    def forward(self, input_ids, attention_mask, token_type_ids):
        states = self.bert(input_ids, attention_mask, token_type_ids).last_hidden_state
        mask = attention_mask[..., None].float()
        return self.head((states * mask).sum(1) / mask.sum(1))


def _tokens():
    ids = torch.randint(1000, 30000, (16, 64))
    return ids, torch.ones_like(ids), torch.zeros_like(ids)


class Work(NamedTuple):
    """`exporter` writes the file, with a free batch. "ortlab" is `from_torch`, which keeps BatchNorm."""

    title: str
    module: Callable
    inputs: Callable
    exporter: str = "TorchScript"


def _normal(*shape):
    return lambda: (torch.randn(shape),)


def _ids(count, *shape):
    return lambda: (torch.randint(count, shape),)


_PHOTOS = _normal(16, 3, 96, 96)
WORK = {
    "tiny": Work("MLP 2-16-16-10, batch 32", lambda: mlp(2, 16, 16, 10), _normal(32, 2)),
    "mlp": Work("MLP 784-500-10, batch 64", lambda: mlp(784, 500, 10), _normal(64, 784)),
    "cnn": Work("CNN, 64 at 28²", cnn, _normal(64, 1, 28, 28)),
    "resnet": Work("ResNet-18 with BatchNorm, 16 at 64²", ResNet18, _normal(16, 3, 64, 64), "ortlab"),
    "mobilenet2": Work("MobileNetV2, 16 at 96²", architectures.mobilenet_v2, _PHOTOS),
    "normed": Work(
        "MobileNetV2 with BatchNorm, 16 at 96²", lambda: architectures.mobilenet_v2(True), _PHOTOS, "ortlab"
    ),
    "mobilenet3": Work(
        "MobileNetV3-Small, 16 at 128²", architectures.mobilenet_v3_small, _normal(16, 3, 128, 128)
    ),
    "efficientnet": Work("EfficientNet-B0, 16 at 96²", architectures.efficientnet_b0, _PHOTOS, "dynamo"),
    "unet": Work("U-Net, 8 at 64²", architectures.unet, _normal(8, 3, 64, 64)),
    "decoder": Work("Upsampling decoder, 8 at 64²", architectures.decoder, _normal(8, 3, 64, 64)),
    "audio": Work("1-D CNN, 32 of 8,000 samples", architectures.audio_cnn, _normal(32, 1, 8000)),
    "lstm": Work(
        "LSTM, 2 by 128, 32 of 64 steps", lambda: architectures.Recurrent(nn.LSTM), _normal(32, 64, 32)
    ),
    "gru": Work(
        "GRU, 2 by 128, 32 of 64 steps", lambda: architectures.Recurrent(nn.GRU), _normal(32, 64, 32)
    ),
    "transformer": Work("Transformer, 2 by 128, 16 of 64 tokens", Transformer, _ids(1000, 16, 64)),
    "whisper": Work("Whisper's encoder, 2 of 6 s", architectures.WhisperEncoder, _normal(2, 80, 600)),
    "llama": Work("Llama, 4 by 256, 8 of 128 tokens", architectures.Llama, _ids(2000, 8, 128), "dynamo"),
    "minilm": Work("MiniLM with LoRA, 16 of 64 tokens", AdaptedMiniLM, _tokens),
}


def make(name):
    """A module, its inputs and their labels: one for each sample, or for each pixel."""
    torch.manual_seed(0)
    inputs, module = WORK[name].inputs(), WORK[name].module()
    with torch.no_grad():  # Exporters merge equal tensors, such as those of untrained norms.
        for each in module.parameters() if name != "minilm" else ():
            each += torch.randn_like(each) / 1000
    pixels = inputs[0].shape[2:] if name in ("unet", "decoder") else ()
    return module, inputs, torch.randint(10, (len(inputs[0]), *pixels))


def exported(name, module, inputs, path):
    """The module as ortlab opens it from its file."""
    import ortlab

    exporter = WORK[name].exporter
    if exporter == "ortlab":
        return ortlab.from_torch(module, *(each[:16] for each in inputs))
    if exporter == "dynamo":
        torch.onnx.export(module, inputs, path, dynamic_shapes=[{0: "batch"}], external_data=False)
    else:
        free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module, inputs, path, dynamo=False, opset_version=17, **free)
    return ortlab.load(path)
