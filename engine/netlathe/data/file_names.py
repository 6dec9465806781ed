"""Infer a split or a file's purpose from the words in a file or directory name."""

import re
from collections.abc import Sequence
from functools import lru_cache

from netlathe.report import SplitName

# Words in a file name that mark it as annotations, or as a program's output.
LABEL_FILE_WORDS = {
    *("label", "labels", "annotation", "annotations", "annos", "truth", "gt"),
    *("instances", "boxes", "bbox", "bboxes"),
}
OUTPUT_WORDS = {
    *("submission", "prediction", "predictions", "predicted", "pred", "preds"),
    *("result", "results", "log", "history", "metrics"),
}
SPLIT_WORDS: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Hugging Face's other names. They are common in other senses too, so SPLIT_WORDS take precedence.
SPLIT_ALIASES: dict[str, SplitName] = {"dev": "val", "eval": "test", "evaluation": "test"}


def extract_words(name: str) -> set[str]:
    """Return the lowercase words of `name`, which may be in snake case or camel case."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


@lru_cache(1024)
def parse_split_name(name: str, use_aliases: bool = True) -> SplitName | None:
    """Return the split that `name` denotes, or None if it denotes none or several."""
    words = extract_words(name)
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    if not splits and use_aliases and not words & OUTPUT_WORDS:
        splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def find_split_in_path(parts: Sequence[str], use_aliases: bool = True) -> SplitName | None:
    """Return the split of the last path component that names one, or else of the first alias.

    In both `train/dev` and `eval/dev`, `dev` is therefore a class.
    """
    splits = [parse_split_name(part, use_aliases=False) for part in reversed(parts)]
    if use_aliases:
        splits += map(parse_split_name, parts)
    return next(filter(None, splits), None)


def has_usable_splits(splits: set[SplitName | None]) -> bool:
    """Return True if `splits` has train, or both of the splits of a holdout dataset."""
    return "train" in splits or {"val", "test"} <= splits
