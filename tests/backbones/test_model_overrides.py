"""Gated networks, as small random ones in their published layouts."""

import json
from pathlib import Path

import numpy as np
import pytest

from featboost import FeatboostError
from featboost.backbones import find_backbone, make_probe_images

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

IMAGES = make_probe_images(224)[:2]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HISTAI = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

SMALL = {"embed_dim": 24, "depth": 4, "num_heads": 2}
TOWER = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 224}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
TOKENS = {"img_size": 224, "init_values": 1e-5, "global_pool": "", "dynamic_img_size": True}
UNI2 = {"init_values": 1e-5, "mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8}
# The architecture, the arguments in its config.json, those that its users pass, and the first patch
# of a mean that joins the class token.
LAYOUTS = {
    "UNI": ("vit_large_patch16_224", {}, {"init_values": 1e-5}, IMAGENET, None),
    "UNI2-h": ("vit_giant_patch14_224", {}, UNI2 | SWIGLU, IMAGENET, None),
    "Virchow": ("vit_huge_patch14_224", TOKENS | {"mlp_ratio": 5.3375}, SWIGLU, IMAGENET, 1),
    "Virchow2": (
        "vit_huge_patch14_224", TOKENS | {"mlp_ratio": 5.3375, "reg_tokens": 4}, SWIGLU, IMAGENET, 5
    ),
    "H0-mini": (
        "vit_base_patch14_reg4_dinov2",
        TOKENS | {"mlp_ratio": 5.33334, "reg_tokens": 4}, SWIGLU, BIOPTIMUS, None,
    ),
}  # fmt: skip


def perturb_weights(model):
    """Add noise: registers and layer scales start near zero, which would hide an error."""
    torch.manual_seed(1)
    for weight in model.requires_grad_(False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def normalize_images(scaling):
    mean, std = np.array(scaling, np.float32)
    return torch.from_numpy((IMAGES / np.float32(255) - mean) / std).permute(0, 3, 1, 2)


def compute_features(name, pooling="last", weights="hub"):
    return find_backbone(name).build(weights, pooling)(torch.from_numpy(IMAGES)).numpy()


def assert_embedding(name, expected):
    np.testing.assert_allclose(compute_features(name), expected, atol=1e-4)
    np.testing.assert_allclose(
        compute_features(name, "multiscale")[:, 4 * 2 * 24 :], expected, atol=1e-4
    )


def write_timm_directory(name, directory):
    """Write network `name` to `directory`, and return its embedding as its authors define it."""
    architecture, configured, explicit, scaling, first_patch = LAYOUTS[name]
    model = perturb_weights(
        timm.create_model(architecture, num_classes=0, **SMALL, **configured, **explicit)
    )
    Path(directory).mkdir(parents=True)
    torch.save(model.state_dict(), f"{directory}/pytorch_model.bin")
    config = {"architecture": architecture, "num_classes": 0, "model_args": SMALL | configured}
    config["pretrained_cfg"] = {"input_size": [3, 224, 224], "fixed_input_size": True}
    Path(directory, "config.json").write_text(json.dumps(config))
    output = model(normalize_images(scaling))
    if first_patch:
        return torch.cat([output[:, 0], output[:, first_patch:].mean(1)], dim=1)
    return output[:, 0] if output.ndim == 3 else output


def write_hf_directory(model, directory, scaling=IMAGENET, **changes):
    perturb_weights(model).save_pretrained(directory)
    transformers.ViTImageProcessor(image_mean=scaling[0], image_std=scaling[1]).save_pretrained(
        directory
    )
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return model


@pytest.mark.parametrize("name", LAYOUTS)
def test_timm_network_returns_the_published_embedding(name):
    assert_embedding(f"timm:{name}", write_timm_directory(name, name))


@pytest.mark.parametrize(
    ("name", "directory"),
    [
        ("Virchow2", "weights"),
        ("UNI2-h", "uni2_h"),
        ("UNI", "models--MahmoodLab--UNI/snapshots/1f"),
    ],
)
def test_directory_is_recognized_under_other_names(name, directory):
    assert_embedding(f"timm:{directory}", write_timm_directory(name, directory))


def test_unrecognized_directory_is_rejected():
    write_timm_directory("UNI", "weights")
    with pytest.raises(FeatboostError, match=r"(?s)does not use 8 arrays.*directory of that name"):
        compute_features("timm:weights")


@pytest.mark.parametrize(
    ("name", "millions", "width"),
    [
        ("MahmoodLab/UNI", 303, 1024),
        ("MahmoodLab/UNI2-h", 681, 1536),
        ("paige-ai/Virchow", 631, 2560),
        ("paige-ai/Virchow2@main", 631, 2560),
        ("bioptimus/H0-mini", 86, 768),
    ],
)
def test_full_networks_have_their_published_sizes(name, millions, width):
    with torch.device("meta"):
        network = find_backbone(f"timm:{name}").build("random", "last")
        assert network(torch.zeros(1, 224, 224, 3)).shape == (1, width)
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6) == millions


def test_revision_is_loaded_from_the_hub_cache(monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    commit = "ab" * 20
    expected = write_timm_directory("Virchow2", f"models--paige-ai--Virchow2/snapshots/{commit}")
    assert_embedding(f"timm:paige-ai/Virchow2@{commit}", expected)
    model = transformers.ViTModel(transformers.ViTConfig(**TOWER, intermediate_size=8), False)
    write_hf_directory(model, f"models--owkin--phikon/snapshots/{commit}")
    assert_embedding(
        f"hf:owkin/phikon@{commit}", model(normalize_images(IMAGENET)).last_hidden_state[:, 0]
    )
    for name in ("timm:paige-ai/Virchow2", "hf:owkin/phikon", "timm:resnet18.a1_in1k"):
        with pytest.raises(FeatboostError, match="not on this machine"):
            compute_features(f"{name}@{'cd' * 20}")


def test_hibou_keeps_its_registers_and_runs_no_custom_code():
    config = transformers.Dinov2WithRegistersConfig(**TOWER, patch_size=14, use_swiglu_ffn=True)
    model = write_hf_directory(
        transformers.Dinov2WithRegistersModel(config),
        "hibou-b",
        HISTAI,
        model_type="dinov2",
        architectures=["Dinov2ModelWithRegisters"],
        auto_map={"AutoModel": "modeling_dinov2.Dinov2ModelWithRegisters"},
    )
    Path("hibou-b/modeling_dinov2.py").write_text("raise SystemExit")
    expected = model(normalize_images(HISTAI)).pooler_output
    assert_embedding("hf:hibou-b", expected)
    names = ("hibou-b", "histai/hibou-L@main", "owkin/phikon")
    assert [find_backbone(f"hf:{name}").revision for name in names] == [2, 2, 1]
    Path("hibou-b").rename("copy")
    assert_embedding("hf:copy", expected)
    assert find_backbone("hf:copy").revision == 2


@pytest.mark.parametrize(
    ("model_prefix", "extra_config"), [("CLIP", {"projection_dim": 10}), ("Siglip", {})]
)
def test_clip_style_model_returns_its_image_embedding(model_prefix, extra_config):
    tower = TOWER | {"intermediate_size": 8}
    config = getattr(transformers, f"{model_prefix}Config")(
        vision_config=tower, text_config=tower | {"vocab_size": 8}, **extra_config
    )
    model = write_hf_directory(
        getattr(transformers, f"{model_prefix}Model")(config), "both", OPENAI
    )
    assert_embedding("hf:both", model.get_image_features(normalize_images(OPENAI)).pooler_output)


def test_clip_vision_model_keeps_its_projection():
    config = transformers.CLIPVisionConfig(**TOWER, intermediate_size=8, projection_dim=10)
    model = write_hf_directory(transformers.CLIPVisionModelWithProjection(config), "tower", OPENAI)
    assert_embedding("hf:tower", model(normalize_images(OPENAI)).image_embeds)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 5}, "lacks 16 arrays"),
        ({"num_hidden_layers": 3}, "does not use 16 arrays"),
        ({"intermediate_size": 9}, "wrong shape for 12 arrays"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "does not run"),
        ({"model_type": "blip"}, "only CLIP and SigLIP"),
    ],
)
def test_mismatched_transformers_directory_is_rejected(changes, message):
    config = transformers.ViTConfig(**TOWER, intermediate_size=8)
    write_hf_directory(transformers.ViTForImageClassification(config), "vit", **changes)
    with pytest.raises(FeatboostError, match=message):
        compute_features("hf:vit")


def test_classifier_drops_its_head_and_builds_deterministically():
    config = transformers.ViTConfig(**TOWER, intermediate_size=8)
    model = write_hf_directory(transformers.ViTForImageClassification(config), "vit")
    assert_embedding("hf:vit", model.vit(normalize_images(IMAGENET)).last_hidden_state[:, 0])
    first, second = (find_backbone("hf:vit").build("hub", "last").parameters() for _ in range(2))
    assert all(map(torch.equal, first, second, strict=True))


def test_timm_weights_file_must_match_every_key():
    model = timm.create_model("resnet10t", num_classes=3).eval().requires_grad_(False)
    state_dict = model.state_dict()
    safetensors.save_file(state_dict, "own.safetensors")
    expected = model.forward_head(
        model.forward_features(normalize_images(IMAGENET)[:, :, :176, :176]), True
    )
    network = find_backbone("timm:resnet10t").build("own.safetensors", "last")
    np.testing.assert_allclose(
        network(torch.from_numpy(IMAGES[:, :176, :176])), expected, atol=1e-4
    )
    for message, arrays in {
        r"lacks \d+ arrays": {"nothing": torch.zeros(1)},
        r"lacks 1 array \(bn1.bias\)": {
            key: array for key, array in state_dict.items() if key != "bn1.bias"
        },
        "does not use 1 array": state_dict | {"layer1.1.conv1.weight": torch.zeros(1)},
        "wrong shape for 1 array": state_dict | {"bn1.bias": torch.zeros(1)},
    }.items():
        safetensors.save_file(arrays, "bad.safetensors")
        with pytest.raises(FeatboostError, match=f"bad.safetensors.*{message}"):
            compute_features("timm:resnet10t", weights="bad.safetensors")


def test_weights_file_replaces_the_repository_weights():
    write_timm_directory("UNI", "UNI")
    arrays = torch.load("UNI/pytorch_model.bin")
    torch.save(arrays | {"norm.bias": arrays["norm.bias"] + 1}, "tuned.pt")
    tuned = compute_features("timm:UNI", weights="tuned.pt")
    np.testing.assert_allclose(tuned, compute_features("timm:UNI") + 1, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:MahmoodLab/conch", "authors' own code"),
        ("timm:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224", "open_clip"),
        ("hf:paige-ai/Virchow2", "timm:paige-ai/Virchow2"),
        ("timm:.", "config.json is missing"),
    ],
)
def test_unsupported_network_is_rejected_with_the_reason(name, message):
    with pytest.raises(FeatboostError, match=message):
        find_backbone(name)


def test_dinov3_embedding_is_the_class_token():
    backbone = find_backbone("timm:vit_tiny_patch16_dinov3_qkvb")
    network = backbone.build("random", "last")
    pixels = torch.from_numpy(make_probe_images(network.size)[:1])
    perturb_weights(network)
    tokens = network.body.forward_features(
        (pixels.permute(0, 3, 1, 2) - network.mean) / network.std
    )
    np.testing.assert_allclose(network(pixels), tokens[:, 0], atol=1e-4)
    assert backbone.revision == 2
    assert find_backbone("timm:convnext_tiny.dinov3_lvd1689m").revision == 1
