"""Everything that is specific to a task: head, loss, metric, target format and training defaults.

Other packages look a `Task` up in `TASKS` and use its attributes and methods. They never test its
class or its name.
"""

from netlathe.tasks.classification import Classification
from netlathe.tasks.detection import Detection
from netlathe.tasks.multilabel import Multilabel
from netlathe.tasks.segmentation import Segmentation
from netlathe.tasks.task import Task

TASKS: dict[str, Task] = {
    task.name: task for task in (Classification(), Multilabel(), Segmentation(), Detection())
}
