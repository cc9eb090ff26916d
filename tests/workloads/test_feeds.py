import multiprocessing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cifar10 import Pictures
from feeds import DEVIATION, MEAN, NO_LABEL, DeviceFeed, LoaderFeed
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import functional

both_feeds = pytest.mark.parametrize("kind", [LoaderFeed, DeviceFeed])


def numbered_pictures(count):
    """Each has its number for a label."""
    pixels = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return Pictures(pixels, np.arange(count, dtype=np.uint8))


def make_feed(kind, pictures, batch_size, rank=0, ranks=1, device="cpu"):
    run = SimpleNamespace(
        rank=rank,
        world_size=ranks,
        device=torch.device(device),
        on_gpu=False,
        options=SimpleNamespace(seed=0),
    )
    return kind(run, pictures, pictures, batch_size)


def labels_of_epoch(feed, epoch):
    feed.start_epoch(epoch)
    return [label for _ in range(feed.steps_per_epoch) for label in feed.batch()[1].tolist()]


def as_torchvision_would(pixels, top=4, left=4, flipped=False):
    cropped = functional.crop(functional.pad(functional.to_tensor(pixels), 4), top, left, 32, 32)
    return functional.normalize(functional.hflip(cropped) if flipped else cropped, MEAN, DEVIATION)


@both_feeds
def test_the_ranks_share_out_every_picture_in_a_new_order_each_epoch(kind):
    feeds = [make_feed(kind, numbered_pictures(21), 4, rank, ranks=2) for rank in range(2)]
    first, second = ([n for feed in feeds for n in labels_of_epoch(feed, epoch)] for epoch in range(2))

    assert len(first) == len(second) == 24
    assert set(first) == set(second) == set(range(21))
    assert first != second


@both_feeds
def test_validation_sees_each_picture_once_and_unchanged(kind):
    pictures, seen = numbered_pictures(11), []
    for rank in range(2):
        for images, labels in make_feed(kind, pictures, 4, rank, ranks=2).validation_batches():
            for image, label in zip(images[labels != NO_LABEL], labels[labels != NO_LABEL], strict=True):
                torch.testing.assert_close(image, as_torchvision_would(pictures.pixels[label]))
                seen.append(int(label))
    assert sorted(seen) == list(range(11))


def test_a_feed_that_is_dropped_in_an_epoch_stops_its_workers_at_once():
    others = set(multiprocessing.active_children())
    feed = make_feed(LoaderFeed, numbered_pictures(21), 4)
    feed.start_epoch(0)
    feed.batch()
    workers = set(multiprocessing.active_children()) - others
    del feed
    assert workers and not any(worker.is_alive() for worker in workers)


def test_the_device_gives_each_picture_its_own_crop_and_flip_at_every_step():
    pictures = numbered_pictures(1)
    choices = [(top, left, flipped) for top in range(9) for left in range(9) for flipped in (False, True)]
    possible = torch.stack([as_torchvision_would(pictures.pixels[0], *choice) for choice in choices])
    feed, drawn = make_feed(DeviceFeed, pictures, 1024), []
    torch.manual_seed(0)
    for epoch in range(2):
        feed.start_epoch(epoch)
        images, _ = feed.batch()
        nearest = torch.cdist(images.flatten(1), possible.flatten(1)).argmin(1)
        torch.testing.assert_close(images, possible[nearest])
        drawn.append(nearest.tolist())

    assert drawn[0] != drawn[1]
    assert len({*drawn[0], *drawn[1]}) == len(choices)


def test_a_shuffle_wakes_none_of_pytorchs_threads():
    """An operator that writes a CPU tensor shares the work among them."""
    written = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            if not operator.is_view:
                written.append(result.device.type)
            return result

    feed = make_feed(DeviceFeed, numbered_pictures(21), 4, ranks=2, device="meta")
    with Watch():
        feed.start_epoch(1)
    assert set(written) == {"meta"}


def test_a_device_batch_reads_nothing_back_to_the_host():
    """A CUDA graph could not capture that, and on the meta device it raises."""
    images, _ = make_feed(DeviceFeed, numbered_pictures(8), 4, device="meta").batch()
    assert images.is_meta and images.shape == (4, 3, 32, 32)
