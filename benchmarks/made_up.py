"""Inputs of a chosen size, for timing."""

import json
import random
import struct
from itertools import combinations, islice, product
from pathlib import Path

import numpy as np
from PIL import Image

PACS_SIZES = {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}


def mnist(data_dir: Path, share: float = 1.0) -> Path:
    """Noise in MNIST's files: no program's time depends on the pixels. One image short, so it has no checksum."""
    folder = data_dir / "MNIST/raw"
    folder.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0)
    for part, full in (("train", 60000), ("t10k", 10000)):
        count = min(full - 1, round(full * share))
        images, digits = noise.bytes(count * 784), noise.integers(10, size=count, dtype=np.uint8).tobytes()
        (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + digits)
    return data_dir


def pacs(data_dir: Path, share: float = 1.0) -> Path:
    """Smooth JPEG files of PACS's size and number."""
    noise = np.random.default_rng(0)
    for domain, count in PACS_SIZES.items():
        for number in range(round(count * share)):
            file = data_dir / f"PACS/{domain}/class{number % 7}/{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise.integers(256, size=(24, 24, 3), dtype=np.uint8)).resize((227, 227)).save(file)
    return data_dir


def sweep(folder: Path, runs: int) -> Path:
    """Finished runs of 18 records in DomainBed's format: 20 draws and 3 trials of as many methods as it takes."""
    chance = random.Random(0)
    held_out = [[domain] for domain in range(4)] + [list(pair) for pair in combinations(range(4), 2)]
    methods = ["ERM", "IRM", "GroupDRO", "Mixup", "CORAL"] + [f"Method{number}" for number in range(runs // 2400)]
    grid = product(methods, ["VLCS", "PACS", "OfficeHome", "TerraIncognita"], range(3), range(20), held_out)
    for number, (algorithm, dataset, trial, draw, test_envs) in enumerate(islice(grid, runs)):
        run = folder / f"{number:032x}"
        run.mkdir(parents=True)
        args = {"algorithm": algorithm, "dataset": dataset, "trial_seed": trial, "hparams_seed": draw, "seed": number}
        args |= {"test_envs": test_envs, "steps": None, "checkpoint_freq": None, "hparams": None}
        args |= {"holdout_fraction": 0.2, "data_dir": "data", "output_dir": str(run), "skip_model_save": False}
        drawn = random.Random(f"{trial} {draw}")  # a draw has the same values for every held-out domain
        hparams = {"lr": drawn.random(), "weight_decay": drawn.random(), "batch_size": 32, "resnet_dropout": 0.0}
        hparams |= {"class_balanced": False, "data_augmentation": True, "resnet18": False}
        with (run / "results.jsonl").open("w") as file:
            for step in [*range(0, 5000, 300), 5000]:
                names = [f"env{d}_{part}_acc" for d in range(4) for part in ("in", "out")] + ["loss", "step_time"]
                scores = {name: chance.random() for name in names}
                print(
                    json.dumps({"args": args, "hparams": hparams, "step": step, "epoch": step / 35} | scores), file=file
                )
        (run / "done").touch()
    return folder
