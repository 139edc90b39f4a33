"""An epoch from a folder of JPEG files: its speed against torchvision, and its memory against its length.

python benchmarks/photos.py speed [photos]     ResNet-18 with crops and flips, against a DataLoader
python benchmarks/photos.py memory [photos]    a small network over that many photos, and over a tenth
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import peak_megabytes, seconds
from PIL import Image

BATCH, SIDE, CLASSES, DISTINCT, ROUNDS = 32, 224, 4, 200, 3
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write(folder, count):
    """Parts of real photos at ImageNet's usual size. Past the first few, the files are links to those."""
    import skimage.data

    photos = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    for at in range(count):
        path = folder / f"class{at % CLASSES}" / f"{at}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if at < DISTINCT:
            part = photos[at % CLASSES][at // 8 :, at // 4 :]
            Image.fromarray(part).resize((500, 375)).save(path, quality=90)
        else:
            os.link(path.with_name(f"{at % DISTINCT}.jpg"), path)


def small_network():
    import torch

    layers = [
        torch.nn.Conv2d(3, 16, 8, 8),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
    ]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, CLASSES))


def exported(network, path):
    import torch

    import ortlab

    ortlab.from_torch(network, torch.zeros(2, 3, SIDE, SIDE)).save(path)
    return path


def ortlab_epoch(path, folder):
    import ortlab

    model = ortlab.load(path)
    session = ortlab.Session(model, optimizer=ortlab.optim.AdamW())

    def epoch():
        train, _ = ortlab.read_data(folder, model, holdout=0, normalize=(MEAN, STD), augment=["crop", "flip"])
        session.fit(train, batch_size=BATCH, progress=False)

    return epoch


def torch_epoch(network, folder, workers):
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE, scale=(0.4, 1)), v2.RandomHorizontalFlip(), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def epoch():
        photos = datasets.ImageFolder(folder, transform)
        for x, y in torch.utils.data.DataLoader(photos, BATCH, shuffle=True, num_workers=workers):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()

    return epoch


def speed(root, count):
    import torchvision

    write(folder := root / "photos", count)
    networks = {
        "a small network": small_network(),
        "ResNet-18": torchvision.models.resnet18(num_classes=CLASSES),
    }
    for name, network in networks.items():
        epochs = {"ortlab": ortlab_epoch(exported(network.train(), root / "model.onnx"), folder)}
        epochs |= {f"torch, {n} workers": torch_epoch(network.train(), folder, n) for n in (0, 2)}
        times = np.array([[seconds(epoch) for epoch in epochs.values()] for _ in range(ROUNDS + 1)])
        ours, *theirs = medians = np.median(times[1:], 0)
        cells = ", ".join(f"{way} {count / each:.0f}" for way, each in zip(epochs, medians, strict=True))
        print(f"{name}: photos a second: {cells}. Against the faster: {min(theirs) / ours:.2f}")


def memory(root, count):
    """Each epoch has a process of its own, without torch."""
    path, peaks = exported(small_network(), root / "model.onnx"), []
    for photos in (count // 10, count):
        write(folder := root / str(photos), photos)
        began, command = time.perf_counter(), [sys.executable, __file__, "peak", path, folder]
        peaks.append(float(subprocess.run(command, capture_output=True, check=True).stdout))
        print(f"{photos:,} photos: {peaks[-1]:.0f} MB at most, {time.perf_counter() - began:.1f} s")
    print(f"Ratio: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    job, *arguments = sys.argv[1:] or ["speed"]
    if job == "peak":
        ortlab_epoch(*arguments)()
        print(peak_megabytes())
    else:
        measure, usual = {"speed": (speed, 256), "memory": (memory, 20_000)}[job]
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), int(arguments[0]) if arguments else usual)
