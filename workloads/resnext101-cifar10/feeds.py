"""Batches for one rank: from a DataLoader for `reference`, and from the device's memory for `tuned`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from cifar10 import SIDE, Pictures
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from harness.pytorch import TorchRun

MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
PADDING, WORKERS = 4, 2
# The label that cross-entropy ignores.
NO_LABEL = -100

Batch = tuple[Tensor, Tensor]


class Feed(ABC):
    """The ranks share out the pictures, or with `whole` each takes all of them, in an order of its own."""

    def __init__(
        self, run: TorchRun, train: Pictures, test: Pictures, batch_size: int, whole: bool = False
    ) -> None:
        self.run, self.batch_size = run, batch_size
        self._share, self._shares = (0, 1) if whole else (run.rank, run.world_size)
        self._seed = abs(run.options.seed), run.rank if whole else 0
        self.train, self.test = train, test[self._share :: self._shares]
        self.steps_per_epoch = math.ceil(len(train) / (batch_size * self._shares))

    def order(self, epoch: int) -> Tensor:
        """This rank's pictures, a row a step. The shuffle's first pictures come again to fill the last step."""
        # In NumPy, because waking PyTorch's CPU threads can keep the GPU waiting for 30 ms, on the clock.
        shuffled = np.random.default_rng([*self._seed, epoch]).permutation(len(self.train))
        shares = np.resize(shuffled, (self.steps_per_epoch, self._shares, self.batch_size))
        return torch.from_numpy(shares[:, self._share].copy())

    @abstractmethod
    def start_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def batch(self) -> Batch:
        """The epoch's next pictures, each cropped and flipped at random, and their labels."""

    @abstractmethod
    def validation_batches(self) -> Iterator[Batch]: ...


class LoaderFeed(Feed):
    """Worker processes transform each picture on the CPU."""

    def start_epoch(self, epoch: int) -> None:
        augment = [transforms.RandomCrop(SIDE, padding=PADDING), transforms.RandomHorizontalFlip()]
        self._batches = self._load(_Transformed(self.train, augment), self.order(epoch).flatten().tolist())

    def batch(self) -> Batch:
        return next(self._batches)

    def validation_batches(self) -> Iterator[Batch]:
        return self._load(_Transformed(self.test, []), list(range(len(self.test))))

    def _load(self, pictures: "_Transformed", order: list[int]) -> Iterator[Batch]:
        loader = DataLoader(
            pictures, self.batch_size, sampler=order, num_workers=WORKERS, pin_memory=self.run.on_gpu
        )
        return _moved(loader, self.run.device)


def _moved(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """No method, which would make a cycle: left to the garbage collector, each worker takes 5 s to stop."""
    for images, labels in batches:
        yield images.to(device), labels.to(device)


class _Transformed(Dataset[tuple[Tensor, int]]):
    def __init__(self, pictures: Pictures, augment: list[Any]) -> None:
        self.pictures = pictures
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        )

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pictures.pixels[index])), int(self.pictures.labels[index])


class DeviceFeed(Feed):
    """`batch` touches nothing on the host, so a CUDA graph that replays it gets new pictures each time."""

    def __init__(
        self, run: TorchRun, train: Pictures, test: Pictures, batch_size: int, whole: bool = False
    ) -> None:
        super().__init__(run, train, test, batch_size, whole)
        with run.device:
            self._padded = functional.pad(torch.tensor(train.pixels), (0, 0, *[PADDING] * 4))
            self._labels = torch.tensor(train.labels).long()
            self._order = torch.zeros(self.steps_per_epoch, batch_size, dtype=torch.long)
            self._step = torch.zeros(1, dtype=torch.long)
            self._ascending, self._descending = torch.arange(SIDE), torch.arange(SIDE).flip(0)
            self._scale = 1 / (255 * torch.tensor(DEVIATION))
            self._shift = -torch.tensor(MEAN) / torch.tensor(DEVIATION)
            # Unlabelled blanks give the last batch the shape of the others.
            blanks = -len(self.test) % batch_size
            self._test_pixels = functional.pad(torch.tensor(self.test.pixels), (*[0] * 7, blanks))
            self._test_labels = functional.pad(
                torch.tensor(self.test.labels).long(), (0, blanks), value=NO_LABEL
            )

    def start_epoch(self, epoch: int) -> None:
        self._order.copy_(self.order(epoch))
        self._step.zero_()

    def batch(self) -> Batch:
        chosen = self._order.index_select(0, self._step)[0]
        self._step += 1
        top, left = torch.randint(2 * PADDING + 1, (2, self.batch_size, 1), device=chosen.device)
        flipped = torch.rand(self.batch_size, 1, device=chosen.device) < 0.5
        rows, columns = top + self._ascending, left + torch.where(flipped, self._descending, self._ascending)
        pixels = self._padded[chosen[:, None, None], rows[:, :, None], columns[:, None, :]]
        return self._normalised(pixels), self._labels[chosen]

    def validation_batches(self) -> Iterator[Batch]:
        for start in range(0, len(self._test_labels), self.batch_size):
            part = slice(start, start + self.batch_size)
            yield self._normalised(self._test_pixels[part]), self._test_labels[part]

    def _normalised(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._shift, pixels.float(), self._scale).permute(0, 3, 1, 2)
