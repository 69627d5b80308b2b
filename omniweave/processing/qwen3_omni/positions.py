"""M-RoPE positions, in the float32 arithmetic of the original so that ties in time fall the same way."""

from collections.abc import Sequence

import numpy as np

from omniweave.processing.sample import Placement


def frame_times(groups: int, seconds_per_grid: float, ids_per_second: float) -> np.ndarray:
    return np.arange(groups, dtype=np.float32) * np.float32(seconds_per_grid) * np.float32(ids_per_second)


def mrope_positions(length: int, media: Sequence[Placement], merge_size: int, ids_per_second: float) -> np.ndarray:
    """(3, length): time, row and column. Text and lone audio count up by one on all three axes."""
    positions = np.empty((3, length), np.float32)
    sounds = [placed.where for placed in media if placed.item.tower == "audio"]
    pictures = sorted((placed for placed in media if placed.item.tower == "vision"), key=lambda each: each.where[0])
    done, following = 0, np.float32(0)
    for placed in pictures:
        first, last = placed.where[0], placed.where[-1]
        positions[:, done:first] = following + np.arange(first - done, dtype=np.float32)
        start = following + np.float32(first - done)
        groups, height, width = placed.item.shape
        grid = np.indices((groups, height // merge_size, width // merge_size)).reshape(3, -1)
        times = frame_times(groups, placed.seconds_per_grid, ids_per_second)
        positions[:, placed.where] = np.stack([times[grid[0]], *grid[1:].astype(np.float32)]) + start

        # Text resumes after whichever of picture and soundtrack ends last, and only counts that one's tail.
        tail, done = first, last + 1
        for sound in sounds:
            if first < sound[0] <= last + 1:
                positions[:, sound] = start + np.arange(len(sound), dtype=np.float32)
                tail, done = min(last, sound[-1]) + 1, max(last, sound[-1]) + 1
        following = positions[:, tail:done].max() + np.float32(1)
    positions[:, done:] = following + np.arange(length - done, dtype=np.float32)
    return positions
