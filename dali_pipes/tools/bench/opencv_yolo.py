"""YOLO's recipe as its own training code does it: with OpenCV, and delivered as uint8."""

import random

import cv2
import numpy as np
import torch

from dali_pipes.tools.bench.dataloaders import Sample
from dali_pipes.tools.bench.race_setup import Race
from dali_pipes.tools.bench.workloads import MASK_STRIDE, PASTING, YOLO_GAINS, YOLO_SHIFT, YOLO_ZOOM
from dali_pipes.tools.bench.workloads import YOLO_SIDE as SIDE
from dali_pipes.wrappers.dataset import Dataset

#: A scale, and then a shift of (x, y).
_Map = tuple[float, np.ndarray]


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
        image, rows, maps = self._warped_mosaic(index)
        moved = [
            self.boxes[row] * scale + np.tile(shift, 2)
            for row, (scale, shift) in zip(rows, maps, strict=True)
        ]
        image, boxes = _recoloured(image), np.concatenate(moved).clip(0, SIDE)
        if random.random() < 0.5:
            image, boxes[:, ::2] = cv2.flip(image, 1), SIDE - boxes[:, 2::-2]
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        labels = np.concatenate([self.labels[row] for row in rows])
        target = {"boxes": torch.tensor(boxes[kept]).float(), "labels": torch.tensor(labels[kept])}
        return torch.from_numpy(np.stack(cv2.split(image))), target

    def _warped_mosaic(self, index: int) -> tuple[np.ndarray, list[int], list[_Map]]:
        """The image, the four rows in it, and where each one's points have gone."""
        cv2.setNumThreads(0)  # the workers already fill the cores
        rows = [index, *random.choices(range(len(self)), k=3)]
        canvas, maps = self._mosaic(rows)
        zoom = random.uniform(*YOLO_ZOOM)
        shift = np.random.uniform(0.5 - YOLO_SHIFT, 0.5 + YOLO_SHIFT, 2) * SIDE - zoom * SIDE
        matrix = np.column_stack([np.eye(2) * zoom, shift])
        image = cv2.warpAffine(canvas, matrix, (SIDE, SIDE), borderValue=(114, 114, 114))
        return image, rows, [(scale * zoom, corner * zoom + shift) for scale, corner in maps]

    def _mosaic(self, rows: list[int]) -> tuple[np.ndarray, list[_Map]]:
        canvas, maps = np.full((2 * SIDE, 2 * SIDE, 3), 114, np.uint8), []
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
            maps.append((factor, corner[::-1]))
        return canvas, maps


class PastedMosaics(Mosaics):
    """With masks and copy-paste. Objects are polygons until the end, as in YOLO's own code."""

    def __init__(self, race: Race) -> None:
        super().__init__(race)
        stored = Dataset(race.store, load_bytes=True, target_keys=["masks"])
        self.polygons = [
            list(map(_polygons, stored[row][1]["masks"])) for row in range(len(stored))
        ]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image, objects = self._with_polygons(index)
        own_count, cover = len(objects), None
        if random.random() < PASTING:
            partner, pasted = self._with_polygons(random.randrange(len(self)))
            cover = np.zeros((SIDE, SIDE), np.uint8)
            for _, polygons in pasted:
                cv2.fillPoly(cover, polygons, 1)
            cv2.copyTo(partner, cover, image)
            objects += pasted

        boxes, labels, masks = [], [], []
        for number, (label, polygons) in enumerate(objects):
            mask = cv2.fillPoly(np.zeros((SIDE, SIDE), np.uint8), polygons, 1)
            if cover is not None and number < own_count:
                cv2.subtract(mask, cover, mask)
            left, top, width, height = cv2.boundingRect(mask)
            if width:
                boxes.append([left, top, left + width, top + height])
                labels.append(label)
                masks.append(mask[MASK_STRIDE // 2 :: MASK_STRIDE, MASK_STRIDE // 2 :: MASK_STRIDE])
        side = SIDE // MASK_STRIDE
        target = {
            "boxes": torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
            "labels": torch.tensor(labels, dtype=torch.int64),
            "masks": torch.from_numpy(np.array(masks, np.uint8).reshape(-1, side, side)),
        }
        image = _recoloured(image)
        if random.random() < 0.5:
            image, target["masks"] = cv2.flip(image, 1), target["masks"].flip(2)
            target["boxes"][:, [0, 2]] = SIDE - target["boxes"][:, [2, 0]]
        return torch.from_numpy(np.stack(cv2.split(image))), target

    def _with_polygons(self, index: int) -> tuple[np.ndarray, list[tuple[int, list[np.ndarray]]]]:
        """A warped mosaic, with the label and the polygons of each object whose box shows."""
        image, rows, maps = self._warped_mosaic(index)
        objects = []
        for row, (scale, shift) in zip(rows, maps, strict=True):
            boxes = (self.boxes[row] * scale + np.tile(shift, 2)).clip(0, SIDE)
            for number in np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1)):
                moved = [
                    (one * scale + shift).astype(np.int32) for one in self.polygons[row][number]
                ]
                objects.append((self.labels[row][number], moved))
        return image, objects


def _polygons(mask: torch.Tensor) -> list[np.ndarray]:
    contours, _ = cv2.findContours(mask.numpy(), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [cv2.approxPolyDP(contour, 1, True)[:, 0] for contour in contours]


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
