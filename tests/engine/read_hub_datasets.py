"""Print one JSON line for each `hf:` reference in argv: its digest and labels, or its error."""

import json
import sys
import tempfile
from pathlib import Path

from netlathe.data.resolution import find_dataset
from netlathe.data.sources import hub
from netlathe.errors import InputError
from netlathe.spec import Limits

if __name__ == "__main__":
    hub.FIRST_RETRY_DELAY_SECONDS = 0
    for reference in sys.argv[1:]:
        try:
            dataset = find_dataset(reference, Limits())
            sample_list = dataset.read(Path(tempfile.mkdtemp(dir=".")))
            print(
                json.dumps([dataset.digest, [sample.labels[0] for sample in sample_list.samples]])
            )
        except InputError as error:
            print(json.dumps(str(error)))
