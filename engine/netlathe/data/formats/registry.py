"""The format readers, in order of precedence. A new format is one module and one entry here."""

from netlathe.data.formats.annotations import AnnotationReader
from netlathe.data.formats.base import FormatReader
from netlathe.data.formats.coco import CocoReader
from netlathe.data.formats.masks import MaskReader
from netlathe.data.formats.parquet import ParquetReader
from netlathe.data.formats.voc import VocReader
from netlathe.data.formats.yolo import YoloReader

# Formats whose files contain the images. The first that is detected is used.
CONTAINER_READERS: tuple[type[FormatReader], ...] = (ParquetReader,)

# Formats that add masks or boxes to image files. Masks come first, so that the other readers do
# not take mask files for images. If none applies, `ClassificationReader` is used.
ANNOTATION_READERS: tuple[type[AnnotationReader], ...] = (
    MaskReader,
    CocoReader,
    VocReader,
    YoloReader,
)
