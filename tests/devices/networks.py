"""Small networks of the kinds that people train on a GPU, each with a batch."""

import torch
from torch import nn

import ortlab
from support import export, normal


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu", batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids)).mean(1))


NETWORKS = {
    "MLP": lambda: (
        nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)),
        normal(6, 4),
    ),
    "CNN": lambda: (
        nn.Sequential(
            *(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(
                nn.Conv2d(4, 4, 3, padding=1),
                nn.Tanh(),
                nn.MaxPool2d(3, 2, 1),
                nn.Flatten(),
                nn.Linear(16, 3),
            ),
        ),
        normal(6, 1, 8, 8),
    ),
    "depthwise": lambda: (
        nn.Sequential(
            *(nn.Conv2d(3, 8, 1), nn.ReLU6(), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Hardswish()),
            *(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.SiLU(), nn.Conv2d(8, 4, 1)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
        ),
        normal(6, 3, 8, 8),
    ),
    "LSTM": lambda: (Recurrent(), normal(6, 5, 4)),
    "transformer": lambda: (Encoder(), (abs(normal(6, 5)) * 100).astype("int64") % 11),
}


def network(name):
    torch.manual_seed(0)
    module, x = NETWORKS[name]()
    form = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    return ortlab.load(export(module, (torch.tensor(x),), **form)), x, torch.arange(6).numpy() % 3
