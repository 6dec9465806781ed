import pytest
from ruamel.yaml import YAMLError

from netlathe.errors import InputError
from netlathe.yaml_io import load_yaml
from netlathe_service.clients.base import validate_request
from netlathe_service.clients.job_files import read_batch, read_job
from netlathe_service.schemas import JobRequest


def load_job(tmp_path, text):
    (tmp_path / "job.yaml").write_text(f"model: timm:a\ndataset: sample:digits\n{text}")
    return validate_request(JobRequest, read_job(tmp_path / "job.yaml"))


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_scalars_follow_the_core_schema(directive):
    expected = {"064": 64, "089": 89, "0o17": 15, "0x1F": 31, "1e6": 1e6, ".5": 0.5, "TRUE": True}
    expected |= {"~": None, "": None, "'7'": "7"}
    expected |= {text: text for text in ("1:30", "2024-01-05", "no", "on", "1_0", "0b1", "=", "<<")}
    for text, value in expected.items():
        actual = load_yaml(f"{directive}key: {text}")["key"]
        assert (actual, type(actual)) == (value, type(value))
    assert load_yaml("a: [007, 1.50, true]", scalars_as_text=True) == {"a": ["007", "1.50", "true"]}


def test_spec_values_keep_their_written_meaning(tmp_path):
    job = load_job(
        tmp_path, "seed: 010\nimage_size: 064\nname: 2024-01-05\ngoal: {max_params: 1e6}"
    )
    assert (job.seed, job.image_size, job.name) == (10, 64, "2024-01-05")
    assert job.goal.max_params == 1_000_000
    assert load_job(tmp_path, "image_size: 48x96").image_size == (48, 96)
    with pytest.raises(InputError, match=r"budget\.minutes.*1:30"):
        load_job(tmp_path, "budget: {minutes: 1:30}")


def test_switches_and_digit_separators_remain_valid(tmp_path):
    job = load_job(tmp_path, "seed: 1_000\ntraining: {volterra: off, disturb_label: off}")
    assert (job.seed, job.training.volterra, job.training.disturb_label) == (1000, False, 0)


def test_holdout_dataset_is_relative_to_the_file(tmp_path):
    assert load_job(tmp_path, "holdout_dataset: new").holdout_dataset == str(tmp_path / "new")
    (tmp_path / "batch.yaml").write_text("defaults: {holdout_dataset: new}\njobs: [{seed: 1}]")
    assert read_batch(tmp_path / "batch.yaml")[1][0]["holdout_dataset"] == str(tmp_path / "new")


def build_exponential_document(template):
    rows = [f"a{n + 1}: &a{n + 1} " + template % ", ".join([f"*a{n}"] * 9) for n in range(12)]
    return "\n".join(["a0: &a0 {x: 1}", *rows])


@pytest.mark.parametrize(
    "text, message",
    [
        (build_exponential_document("[%s]"), "aliases expand"),
        (build_exponential_document("{<<: [%s]}"), "aliases expand"),
        ("&a [*a]", "refers to itself"),
        ("a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}", "'y' is given twice"),
        ("{[1]: 2}", "not a string"),
        ("a: !!int x", "invalid tag"),
        ("a: !!bool x", "invalid tag"),
    ],
    ids=range(7),
)
def test_invalid_documents_raise_yaml_error(text, message):
    with pytest.raises(YAMLError, match=message):
        load_yaml(text)
