"""The kinds of annotation that a sample can have. `data` dispatches on these, not on the task."""

from enum import Enum

from netlathe.spec import TaskName


class AnnotationKind(Enum):
    """What annotates each image of a dataset."""

    LABEL = "label"  # exactly one class
    LABEL_SET = "label set"  # any number of classes
    MASK = "mask"
    BOXES = "boxes"

    @property
    def is_spatial(self) -> bool:
        """True for masks and boxes, False for image-level labels."""
        return self in (AnnotationKind.MASK, AnnotationKind.BOXES)

    @property
    def task(self) -> TaskName:
        """The task that trains on this kind of annotation."""
        return _TASK_BY_KIND[self]


_TASK_BY_KIND: dict[AnnotationKind, TaskName] = {
    AnnotationKind.LABEL: "classification",
    AnnotationKind.LABEL_SET: "multilabel",
    AnnotationKind.MASK: "segmentation",
    AnnotationKind.BOXES: "detection",
}
_KIND_BY_TASK = {task: kind for kind, task in _TASK_BY_KIND.items()}


def get_annotation_kind(task: TaskName) -> AnnotationKind:
    """Return the kind of annotation that `task` trains on."""
    return _KIND_BY_TASK[task]
