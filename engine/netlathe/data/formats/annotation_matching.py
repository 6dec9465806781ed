"""Match each image with its mask or box file, by their normalized paths."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Literal

from netlathe.data.file_names import SPLIT_WORDS, find_split_in_path
from netlathe.data.files import IMAGE_SUFFIXES

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "input", "inputs"}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anno", "annot"),
    *("seg", "segmentation", "segmentations", "gt", "groundtruth", "truth", "trimaps"),
}
_IGNORED_TOKENS = (
    IMAGE_WORDS | MASK_WORDS | {"class", "ground", "dir", "png", "jpg", "xml", "xmls", "txt"}
)

AnnotationMatches = dict[str, list[str]]  # the candidate annotation files of each image


def _compile_affix_pattern(words: set[str]) -> re.Pattern[str]:
    word = f"({'|'.join(sorted(words))})"
    return re.compile(rf"[_. -]{word}$|^{word}([_. -]|$|(?=\d))")


MASK_AFFIX = _compile_affix_pattern(MASK_WORDS)
_ANY_AFFIX = _compile_affix_pattern(MASK_WORDS | IMAGE_WORDS | {"sat"})


@lru_cache(1024)
def tokenize_directory(directory: str) -> tuple[str, ...]:
    """Return the lowercase words and numbers: `Train_Masks2` has train, masks and 2."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", directory))
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


@lru_cache(1024)
def classify_directory(directory: str) -> Literal["masks", "images"] | None:
    """Return the content that the last path component with a mask or image word indicates."""
    for part in reversed(directory.split("/")):
        tokens = tokenize_directory(part)
        if MASK_WORDS.intersection(tokens):
            return "masks"
        if IMAGE_WORDS.intersection(tokens):
            return "images"
    return None


@lru_cache(1024)
def normalize_directory_tokens(directory: str) -> tuple[str, ...]:
    """Return the tokens without content words, so that `images/val` equals `valid_masks`."""
    tokens = tokenize_directory(directory)
    return tuple(SPLIT_WORDS.get(token, token) for token in tokens if token not in _IGNORED_TOKENS)


def normalize_stem(path: str) -> str:
    """Return the case-folded stem, which is `a` for `a.jpg`, `A.xml` and `a.jpg.xml`."""
    stem = unicodedata.normalize("NFC", posixpath.basename(path)).casefold().rpartition(".")[0]
    return stem.rpartition(".")[0] if stem.endswith(IMAGE_SUFFIXES) else stem


def get_yolo_label_directory(image_directory: str) -> str:
    """Replace the last `images` component with `labels`, as Ultralytics does."""
    return "/labels/".join(f"/{image_directory}/".rsplit("/images/", 1))[1:-1]


def match_annotation_files(
    images: Sequence[str], annotation_files: Sequence[str], fallback_images: Sequence[str]
) -> AnnotationMatches:
    """Match by directory and stem. If nothing matches, match `fallback_images` by stem alone."""
    key_functions: list[Callable[[str], Hashable]] = [
        lambda path: (posixpath.dirname(path), normalize_stem(path)),
        lambda path: (normalize_directory_tokens(posixpath.dirname(path)), normalize_stem(path)),
        lambda path: (normalize_directory_tokens(posixpath.dirname(path)), _strip_affixes(path)),
    ]
    matches: AnnotationMatches = {}
    for get_key in key_functions:
        matched_files = {name for names in matches.values() for name in names}
        unmatched_files = [name for name in annotation_files if name not in matched_files]
        unmatched_images = [image for image in images if image not in matches]
        matches |= _match_by_key(unmatched_images, unmatched_files, get_key)
    return (
        matches
        or _match_by_key(fallback_images, annotation_files, _get_split_and_stem)
        or _match_by_key(fallback_images, annotation_files, _strip_affixes)
    )


def _strip_affixes(path: str) -> str:
    return _ANY_AFFIX.sub("", normalize_stem(path))


def _get_split_and_stem(path: str) -> tuple[str | None, str]:
    return find_split_in_path(path.split("/")[:-1]), _strip_affixes(path)


def _match_by_key(
    images: Sequence[str], annotation_files: Sequence[str], get_key: Callable[[str], Hashable]
) -> AnnotationMatches:
    """Return the files with each image's key. A key that several images have matches none."""
    if not annotation_files:
        return {}
    files_by_key = defaultdict(list)
    for name in annotation_files:
        files_by_key[get_key(name)].append(name)
    images_by_key = defaultdict(list)
    for image in images:
        if (key := get_key(image)) in files_by_key:
            images_by_key[key].append(image)
    return {
        key_images[0]: files_by_key[key]
        for key, key_images in images_by_key.items()
        if len(key_images) == 1
    }
