"""Decode images and their annotations into the array files that a `DecodedDataset` maps."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from netlathe.data.annotation_encoding import (
    AnnotationEncoder,
    AnnotationMismatchError,
    EncodedAnnotation,
)
from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.decoded_dataset import PIXELS_FILENAME
from netlathe.data.fingerprints import Fingerprint, Fingerprints, compute_fingerprint
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.samples import SampleList, SampleRecord, check_skipped_files
from netlathe.data.target_files import BOX_COUNTS_FILENAME, TARGETS_FILENAME
from netlathe.image_conversion import convert_to_rgb
from netlathe.image_io import (
    IMAGE_FORMATS,
    IMAGE_READ_ERRORS,
    describe_read_error,
    load_oriented_image,
)
from netlathe.report import LeftOut
from netlathe.spec import Limits

DECODE_BATCH_SIZE = 256
MIN_THREADED_PIXELS = 96**2  # decoding a smaller image mostly holds the GIL


def measure_typical_size(samples: Sequence[SampleRecord]) -> tuple[int, int]:
    """Return the median height and width of about 50 of the images."""
    sizes = []
    for sample in samples[:: max(len(samples) // 50, 1)]:
        try:
            with Image.open(sample.path, formats=IMAGE_FORMATS) as image:
                sizes.append(image.size)
        except (*IMAGE_READ_ERRORS, Image.DecompressionBombError):
            continue
    width, height = np.median(sizes or [(1, 1)], axis=0)
    return int(height), int(width)


class DecodedImage(NamedTuple):
    """One sample's row in each array file."""

    pixels: bytes
    fingerprint: Fingerprint
    annotation: EncodedAnnotation | None


class PixelWriter:
    """Appends sample lists of `row_count` rows in total to a directory, and fingerprints them."""

    def __init__(
        self,
        directory: Path,
        row_count: int,
        preprocessing: Preprocessing,
        limits: Limits,
        report_progress: Callable[[float], None],
    ) -> None:
        self._directory = directory
        self._preprocessing = preprocessing
        self._transform = preprocessing.build_transform(normalize=False)
        self._max_pixels = limits.image_pixels
        self._report_progress = report_progress
        self._box_counts = np.zeros(row_count, np.int64)
        self._next_row = 0
        self.fingerprints = Fingerprints(row_count)

    def append_samples(self, sample_list: SampleList) -> SampleList:
        """Return `sample_list` with its annotations' labels, and its unreadable images listed."""
        samples, kind = list(sample_list.samples), sample_list.annotation_kind
        channels, height, width = self._preprocessing.input_size
        encoder = AnnotationEncoder(sample_list, (width, height), self._max_pixels)
        decode_sample = partial(self._decode_sample, encoder)
        empty_target = bytes(height * width if kind is AnnotationKind.MASK else 0)
        pixel_count = max(math.prod(measure_typical_size(samples)), height * width)
        thread_count = torch.get_num_threads() if pixel_count >= MIN_THREADED_PIXELS else 1
        hint = "correct them or their annotations" if kind.is_spatial else "copy the dataset again"
        first_row = self._next_row
        skipped_files = []
        # Written sequentially: through a memory map, a full disk would crash the process.
        with (
            (self._directory / PIXELS_FILENAME).open("ab") as pixel_file,
            (self._directory / TARGETS_FILENAME).open("ab") as target_file,
            ThreadPoolExecutor(thread_count) as pool,
        ):
            for start in range(0, len(samples), DECODE_BATCH_SIZE):
                self._report_progress((first_row + start) / len(self._box_counts))
                fingerprints = {}
                results = pool.map(decode_sample, samples[start : start + DECODE_BATCH_SIZE])
                for index, result in enumerate(results, start):
                    if isinstance(result, LeftOut):
                        skipped_files.append(result)
                        pixel_file.write(bytes(channels * height * width))
                        target_file.write(empty_target)
                        continue
                    fingerprints[first_row + index] = result.fingerprint
                    pixel_file.write(result.pixels)
                    if annotation := result.annotation:
                        target_file.write(annotation.array.tobytes())
                        self._box_counts[first_row + index] = len(annotation.array)
                        samples[index] = replace(samples[index], labels=annotation.labels)
                        encoder.record_notes(samples[index], annotation)
                self.fingerprints.add_batch(fingerprints)
                check_skipped_files(skipped_files, len(samples), "images cannot be read", hint)
        self._next_row += len(samples)
        if kind is AnnotationKind.BOXES:
            np.save(self._directory / BOX_COUNTS_FILENAME, self._box_counts)
        notes = sample_list.notes + encoder.format_notes()
        left_out = sample_list.left_out + skipped_files
        return replace(sample_list, samples=samples, notes=notes, left_out=left_out)

    def _decode_sample(
        self, encoder: AnnotationEncoder, sample: SampleRecord
    ) -> DecodedImage | LeftOut:
        try:
            image, orientation, file_format = load_oriented_image(sample.path, self._max_pixels)
            rgb_image = convert_to_rgb(image, self._preprocessing.intensity_range)
            pixels = self._transform(rgb_image).permute(1, 2, 0).numpy().tobytes()
            annotation = None
            if sample.annotation:
                annotation = encoder.encode_annotation(sample, image.size, orientation)
            return DecodedImage(pixels, compute_fingerprint(image, file_format), annotation)
        except IMAGE_READ_ERRORS as error:
            reason = describe_read_error(error, sample.path, sample.name)
            return LeftOut(file=sample.name, reason=reason)
        except AnnotationMismatchError as error:
            return LeftOut(file=sample.name, reason=str(error))
