"""YOLO's recipe as its own training code does it: with OpenCV, and delivered as uint8."""

import random

import cv2
import numpy as np
import torch

from dali_pipes.tools.bench.dataloaders import Sample
from dali_pipes.tools.bench.race_setup import Race
from dali_pipes.tools.bench.workloads import YOLO_GAINS, YOLO_SHIFT, YOLO_ZOOM
from dali_pipes.tools.bench.workloads import YOLO_SIDE as SIDE
from dali_pipes.wrappers.dataset import Dataset


class Mosaics(torch.utils.data.Dataset[Sample]):
    def __init__(self, race: Race) -> None:
        self.paths = race.store.filenames(absolute=True)
        stored = Dataset(race.store, load_bytes=True)
        targets = [stored[row][1] for row in range(len(stored))]
        self.boxes = [objects["boxes"].numpy() for objects in targets]
        self.labels = [objects["labels"].numpy() for objects in targets]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        cv2.setNumThreads(0)  # the workers already fill the cores
        rows = [index, *random.choices(range(len(self)), k=3)]
        canvas, boxes = self._mosaic(rows)
        zoom = random.uniform(*YOLO_ZOOM)
        shift = np.random.uniform(0.5 - YOLO_SHIFT, 0.5 + YOLO_SHIFT, 2) * SIDE - zoom * SIDE
        matrix = np.column_stack([np.eye(2) * zoom, shift])
        image = cv2.warpAffine(canvas, matrix, (SIDE, SIDE), borderValue=(114, 114, 114))
        boxes = (boxes * zoom + np.tile(shift, 2)).clip(0, SIDE)
        image = _recoloured(image)
        if random.random() < 0.5:
            image, boxes[:, ::2] = cv2.flip(image, 1), SIDE - boxes[:, 2::-2]
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        labels = np.concatenate([self.labels[row] for row in rows])
        target = {"boxes": torch.tensor(boxes[kept]).float(), "labels": torch.tensor(labels[kept])}
        return torch.from_numpy(np.stack(cv2.split(image))), target

    def _mosaic(self, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        canvas, boxes = np.full((2 * SIDE, 2 * SIDE, 3), 114, np.uint8), []
        centre = np.random.randint(SIDE // 2, 3 * SIDE // 2, 2)
        for number, row in enumerate(rows):
            image = cv2.imread(self.paths[row])
            factor = SIDE / max(image.shape)
            if factor != 1:
                image = cv2.resize(image, None, fx=factor, fy=factor)
            corner = np.where([number // 2, number % 2], centre, centre - image.shape[:2])
            low, high = corner.clip(0), (corner + image.shape[:2]).clip(max=2 * SIDE)
            part = image[tuple(map(slice, low - corner, high - corner))]
            canvas[tuple(map(slice, low, high))] = part
            boxes.append(self.boxes[row] * factor + np.tile(corner[::-1], 2))
        return canvas, np.concatenate(boxes).clip(0, 2 * SIDE)


def collate(samples: list[Sample]) -> tuple[torch.Tensor, list[object]]:
    images, targets = zip(*samples, strict=True)
    return torch.utils.data.default_collate(list(images)), list(targets)


def _recoloured(image: np.ndarray) -> np.ndarray:
    """From BGR to RGB, by way of one lookup table in HSV."""
    turn, *gains = np.random.uniform(-1, 1, 3) * YOLO_GAINS
    levels = np.arange(256)
    table = [(levels + turn * 180) % 180, *((levels * (1 + gain)).clip(0, 255) for gain in gains)]
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), np.dstack(table).astype(np.uint8))
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))
