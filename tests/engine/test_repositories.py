"""Model directories and hub repositories, as timm and transformers write them."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.importers import transformers_configs
from netlathe.importers.architecture import parse_preprocessing
from netlathe.importers.sources import load_source
from netlathe.spec import Limits
from support.tiny_models import generate_smooth_images

IMAGES = generate_smooth_images(2)
LABELS = [f"class {index}" for index in range(11)]


def load_model(path, arch=None):
    return load_source(str(path), arch, Limits())


def update_config(directory, **changes):
    config = json.loads((directory / "config.json").read_bytes()) | changes
    (directory / "config.json").write_text(json.dumps(config), encoding="utf-8")


@pytest.fixture
def saved_resnet(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[16, 16],
        depths=[1, 1],
        id2label=dict(enumerate(LABELS)),
        problem_type="multi_label_classification",
    )
    module = transformers.ResNetForImageClassification(config).eval()
    module.save_pretrained(tmp_path / "tuned")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8)
    processor.save_pretrained(tmp_path / "tuned")
    return module, tmp_path / "tuned"


def test_transformers_archive_provides_weights_labels_and_preprocessing(saved_resnet, tmp_path):
    module, directory = saved_resnet
    shutil.copytree(directory, tmp_path / "earlier")
    shutil.move(tmp_path / "earlier", directory / "checkpoint-500")
    source = load_model(shutil.make_archive(str(tmp_path / "upload"), "zip", tmp_path, "tuned"))
    assert (source.labels, source.task) == (LABELS, "multilabel")
    assert (source.preprocessing.input_size, source.preprocessing.crop_pct) == ((3, 32, 32), 0.8)
    network = capture_network(source.module, IMAGES.shape[1:])
    torch.testing.assert_close(network(IMAGES), module(IMAGES).logits)


def test_bgr_model_receives_bgr_input(saved_resnet):
    module, directory = saved_resnet
    (directory / "preprocessor_config.json").write_text('{"do_flip_channel_order": true}')
    network = capture_network(load_model(directory).module, IMAGES.shape[1:])
    torch.testing.assert_close(network(IMAGES), module(IMAGES.flip(1)).logits)


def test_hub_reference_works_as_model_and_as_arch(saved_resnet, tmp_path, monkeypatch):
    module, directory = saved_resnet
    commit = "0" * 40  # a cached commit is read without a connection
    shutil.copytree(directory, tmp_path / f"hub/models--acme--parts/snapshots/{commit}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_model(f"hf:acme/parts@{commit}").labels == LABELS
    source = load_model(directory / "model.safetensors", f"hf:acme/parts@{commit}")
    assert source.labels is None
    torch.testing.assert_close(source.module.state_dict(), module.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"cannot download config\.json of hf:acme/other"):
        load_model("hf:acme/other")


def test_custom_code_in_config_does_not_run(saved_resnet, tmp_path):
    module, directory = saved_resnet
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForImageClassification": "custom.Model"}
    update_config(directory, auto_map=auto_map, attn_implementation="custom")
    assert type(load_model(directory).module) is type(module)
    update_config(directory, model_type="custom")
    with pytest.raises(InputError, match=r"type 'custom'.*netlathe pack"):
        load_model(directory)
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_rejected(saved_resnet):
    _, directory = saved_resnet
    update_config(directory, depths=[1, 2])
    with pytest.raises(InputError, match=r"lacks 'resnet\.encoder\.stages\.1\.layers\.1"):
        load_model(directory)


@pytest.mark.parametrize(
    ("model_name", "settings"),
    [
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileNetV2", {}),
        ("EfficientNet", {"size": {"height": 60, "width": 80}, "rescale_offset": True}),
        ("Bit", {}),
        ("PoolFormer", {}),
    ],
)
def test_preprocessing_matches_image_processor(model_name, settings):
    processor = getattr(transformers, f"{model_name}ImageProcessor")(**settings)
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((384, 256), Image.Resampling.BICUBIC)
    timm_settings = transformers_configs.convert_processor_config(
        {}, json.loads(processor.to_json_string())
    )
    expected = processor(image, return_tensors="pt").pixel_values[0]
    actual = parse_preprocessing(timm_settings).build_transform()(image)
    assert (actual - expected).abs().mean() < 0.02 * expected.std()


def test_timm_directory_provides_weights_labels_and_preprocessing(tmp_path):
    module = timm.create_model("test_resnet", num_classes=11, stem_width=8).eval()
    config = {"label_names": LABELS}
    arguments = {"stem_width": 8}
    save_for_hf(module, tmp_path / "tuned", config, arguments, safe_serialization=False)
    source = load_model(tmp_path / "tuned")
    assert (source.labels, source.preprocessing.mean) == (LABELS, module.pretrained_cfg["mean"])
    torch.testing.assert_close(source.module.eval()(IMAGES), module(IMAGES))
    update_config(tmp_path / "tuned", model_args={"checkpoint_path": str(tmp_path / "other")})
    with pytest.raises(InputError, match=r"model_args\.checkpoint_path"):
        load_model(tmp_path / "tuned")
