"""Each layout gives the features of its own library."""

import json
import shutil
from functools import partial

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import bicrcl
from bicrcl import BicrclError
from bicrcl.config import Config
from bicrcl.nn.backbone import Origin, load_backbone
from bicrcl.nn.encoder import Encoder
from bicrcl.nn.layouts import SWIGLU
from bicrcl_export import export
from serving import assert_same_answers, infer, needs_triton, serve
from support import ROOT, SIZE, TINY, logit_error, randomise, some_pixels, write_timm_backbone

SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
SHAPE |= {"image_size": SIZE, "patch_size": 8}


def assert_same_features(name, library, mean, std, size=SIZE, depth="all", **settings):
    pixels = torch.tensor(some_pixels(2, size))
    encoder = Encoder(load_backbone(str(name), depth, size), Config(**settings), torch.Generator())
    images = ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    with torch.no_grad():
        found = encoder(pixels, torch.tensor([[0]]))[:, 0]
        torch.testing.assert_close(found, library(images), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"qkv_bias": False},
        {"qk_norm": True},
        {"pre_norm": True, "init_values": 0.1},
        {"reg_tokens": 2, "no_embed_class": True},
        {"architecture": "vit_giant_patch14_dinov2"},
    ],
)
def test_timm(tmp_path, arguments):
    model = write_timm_backbone(tmp_path, **arguments)
    colours = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    assert_same_features(tmp_path, lambda x: model.forward_features(x)[:, 0], *colours)


@pytest.mark.parametrize("size", [SIZE, 16, 48])
@pytest.mark.parametrize("kind", ["vit", "classifier", "dinov2", "swiglu"])
def test_transformers(tmp_path, kind, size):
    import transformers  # here, so that only one worker takes the time

    if kind in ("vit", "classifier"):
        build = transformers.ViTModel if kind == "vit" else transformers.ViTForImageClassification
        model = build(transformers.ViTConfig(**SHAPE, intermediate_size=72))
    else:
        config = transformers.Dinov2Config(**SHAPE, use_swiglu_ffn=kind == "swiglu")
        model = transformers.Dinov2Model(config)
    randomise(model).save_pretrained(tmp_path)
    colours = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(colours))
    resize = {"interpolate_pos_encoding": True} if kind in ("vit", "classifier") else {}

    def library(images):
        return model.base_model(images, **resize).last_hidden_state[:, 0]

    assert_same_features(tmp_path, library, *colours.values(), size)


@pytest.mark.parametrize("file", ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"])
def test_open_clip(tmp_path, file):
    import open_clip

    vision = {
        "timm_model_name": "test_vit",
        "timm_pool": "",
        "timm_proj": "linear",
        "image_size": 160,
    }
    text = {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    weights = randomise(open_clip.CLIP(**config)).state_dict()
    (torch.save if file.endswith(".bin") else save_file)(weights, tmp_path / file)
    model = open_clip.create_model(f"local-dir:{tmp_path}").eval()
    colours = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    assert_same_features(tmp_path, model.visual.trunk, *colours, 160)


@pytest.mark.parametrize(
    "name",
    [pytest.param("google/vit-base-patch16-224", marks=pytest.mark.slow), "facebook/dinov2-small"],
)
def test_real_weights(name, real_data):
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    colours = processor.image_mean, processor.image_std
    assert_same_features(name, lambda x: model(x).last_hidden_state[:, 0], *colours, 224)


def test_a_download_takes_one_kind_of_weights_and_takes_them_last(tmp_path, monkeypatch):
    write_timm_backbone(tmp_path)
    files = ["model.safetensors", "pytorch_model.bin", "onnx/config.json", "config.json"]
    fetched = []

    def download(name, file, revision):
        fetched.append(file)
        return str(tmp_path / file)

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, revision: files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_backbone("owner/model").sha256 == load_backbone(str(tmp_path)).sha256
    assert fetched == ["config.json", "model.safetensors"]
    del files[:2]
    with pytest.raises(BicrclError, match=r"owner/model: .* no weights"):
        load_backbone("owner/model")


@pytest.mark.parametrize("read_mean_token", [(1,), (0, 1)])
@pytest.mark.parametrize("adapted_blocks", [1, 2, "all"])
def test_depth_and_reading_several_blocks(tmp_path, read_mean_token, adapted_blocks):
    model = write_timm_backbone(tmp_path, depth=5, reg_tokens=1)

    def library(images):
        blocks = model.forward_intermediates(
            images, output_fmt="NLC", return_prefix_tokens=True, intermediates_only=True
        )
        tokens = [blocks[3][1][:, 0], blocks[1][1][:, 0]]
        tokens += [blocks[3 - back][0].mean(1) for back in read_mean_token]
        return torch.cat([model.norm(token) for token in tokens], 1)

    assert_same_features(
        tmp_path,
        library,
        [0.4, 0.5, 0.6],
        [0.2, 0.3, 0.25],
        depth=4,
        read_class_token=(0, 2, 9),
        read_mean_token=read_mean_token,
        adapted_blocks=adapted_blocks,
    )


def test_what_cannot_be_a_backbone(tmp_path, backbone):
    with pytest.raises(BicrclError, match="only 3 blocks"):
        load_backbone(str(backbone), 4)
    with pytest.raises(BicrclError, match="try 24 or 32"):
        load_backbone(str(backbone), image_size=30)
    with pytest.raises(BicrclError, match="no such backbone folder"):
        load_backbone(str(tmp_path / "absent"))
    with pytest.raises(BicrclError, match=r"no config\.json"):
        load_backbone(str(tmp_path))
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    assert timm.is_model("resnet18")
    with pytest.raises(BicrclError, match="not a ViT"):
        load_backbone(str(tmp_path))
    write_timm_backbone(tmp_path)
    save_file({"cls_token": torch.zeros(1, 1, 32)}, tmp_path / "model.safetensors")
    with pytest.raises(BicrclError, match="lack 'pos_embed'"):
        load_backbone(str(tmp_path))


def test_the_licence_comes_from_the_backbone(tmp_path):
    write_timm_backbone(tmp_path)
    assert load_backbone(str(tmp_path)).licence is None
    (tmp_path / "README.md").write_text("---\ntags: [vision]\nlicense: cc-by-nc-4.0\n---\n")
    assert load_backbone(str(tmp_path)).licence == "cc-by-nc-4.0"


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(edit(config) or config))


@pytest.mark.parametrize("extra", [{"init_values": 1.0}, {"pre_norm": True}, {"qk_norm": True}])
def test_arguments_at_the_top_of_a_config_count_and_no_weight_is_dropped(tmp_path, extra):
    model, (name,) = write_timm_backbone(tmp_path, **extra), extra
    edit_config(tmp_path, lambda config: config["model_args"].pop(name) and None)
    with pytest.raises(BicrclError, match=r"no place for weights|lack"):
        load_backbone(str(tmp_path), depth=1)
    edit_config(tmp_path, lambda config: config | extra)
    colours = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    assert_same_features(tmp_path, lambda x: model.forward_features(x)[:, 0], *colours)


def test_an_old_run_keeps_the_network_that_it_learnt_with(tmp_path, caplog):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format3", tmp_path / "old")
    pixels, moved = some_pixels(2), {"backbone": folder / "backbone"}
    expected = bicrcl.load(folder / "run", **moved).predict(pixels)
    weights = load_file(file := folder / "backbone" / "model.safetensors")
    scale = {"blocks.0.ls1.gamma": weights["norm.weight"].clone()}
    save_file({name: tensor.clone() for name, tensor in weights.items()} | scale, file)
    edit_config(folder / "backbone", lambda config: config | {"init_values": 1.0})
    bicrcl.load(folder / "run", **moved).save(tmp_path / "again")
    assert bicrcl.load(tmp_path / "again").predict(pixels) == expected
    assert "without weights such as blocks.0.ls1.gamma" in caplog.text


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A cache with no network. `hub(commit)` is a snapshot's folder, which becomes main."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def snapshot(commit):
        (refs := tmp_path / "models--owner--model" / "refs").mkdir(parents=True, exist_ok=True)
        (refs / "main").write_text(commit)
        return refs.parent / "snapshots" / commit

    return snapshot


def test_a_run_opens_after_the_hubs_main_branch_has_moved(hub, train, data, files, tmp_path):
    write_timm_backbone(hub("a" * 40))
    expected = train(data, tmp_path / "run", backbone="owner/model", epochs=0).predict(files)
    write_timm_backbone(hub("b" * 40), seed=1)
    assert load_backbone("owner/model").revision == "b" * 40
    bicrcl.train(out=tmp_path / "next", from_run=tmp_path / "run", rename={"ant": "emmet"})
    assert bicrcl.load(tmp_path / "next").relabel({"emmet": "ant"}).predict(files) == expected


def test_the_colours_are_fetched_or_the_model_is_refused(hub, monkeypatch):
    import transformers

    model = transformers.ViTModel(transformers.ViTConfig(**SHAPE, intermediate_size=72))
    model.save_pretrained(folder := hub("a" * 40))
    for name in ("owner/model", str(folder)):
        with pytest.raises(BicrclError, match=r"lacks preprocessor_config\.json"):
            load_backbone(name)
    guessed = load_backbone("owner/model", origin=Origin("", strict=False))

    def download(name, file, revision):
        colours = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
        (folder.parent / revision / file).write_text(json.dumps(colours))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_backbone("owner/model").mean == [0.1, 0.2, 0.3]
    old_run = Origin(guessed.sha256, strict=False)
    assert load_backbone("owner/model", origin=old_run).mean == (0.5, 0.5, 0.5)


LAYOUTS = ["registers", "dinov3", "gated dinov3", "clip", "whole clip", "siglip", "whole siglip"]


def write_transformers(folder, kind, **changes):
    """Returns the vision tower."""
    import transformers as library

    shape, whole = SHAPE | {"intermediate_size": 72} | changes, kind.startswith("whole")
    name, more = {
        "registers": ("Dinov2WithRegisters", {"use_swiglu_ffn": True}),
        "dinov3": ("DINOv3ViT", {"num_register_tokens": 2}),
        "gated dinov3": ("DINOv3ViT", {"use_gated_mlp": True, "hidden_act": "silu"}),
        "clip": ("CLIP" + "Vision" * (not whole), {}),
        "siglip": ("Siglip" + "Vision" * (not whole), {}),
    }[kind.removeprefix("whole ")]
    if whole:
        text = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        shape = {"vision_config": shape, "text_config": text | {"vocab_size": 16}}
    config = getattr(library, f"{name}Config")(**shape, **more)
    (model := randomise(getattr(library, f"{name}Model")(config))).save_pretrained(folder)
    colours = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (folder / "preprocessor_config.json").write_text(json.dumps(colours))
    return model.vision_model if whole else model


@pytest.mark.parametrize("size", [SIZE, 48])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_registers_rotary_positions_and_vision_towers(tmp_path, kind, size):
    model = write_transformers(tmp_path, kind)

    def library(images):
        if "dino" in kind or kind == "registers":
            return model(images).last_hidden_state[:, 0]
        output = model(images, interpolate_pos_encoding=True)
        return output.pooler_output if "clip" in kind else output.last_hidden_state.mean(1)

    # We read the mean of the tokens before the final norm, so SigLIP's is compared there.
    if "siglip" in kind:
        norm, model.post_layernorm = model.post_layernorm, torch.nn.Identity()
        library = partial(lambda tokens, images: norm(tokens(images)), library)
    assert_same_features(tmp_path, library, [0.1, 0.2, 0.3], [0.4, 0.5, 0.6], size)


# As their pages give them. Their configs leave the kind of MLP to the caller.
PATHOLOGY = {
    "Virchow2": ("vit_huge_patch14_224", {"reg_tokens": 4, "mlp_ratio": 5.3375}),
    "UNI2-h": (
        "vit_giant_patch14_224",
        {"reg_tokens": 8, "mlp_ratio": 5.33334, "no_embed_class": True, "dynamic_img_size": True},
    ),
}


def write_pathology(folder, kind, **changes):
    architecture, arguments = PATHOLOGY[kind]
    arguments = TINY | arguments | {"init_values": 1e-5} | changes
    model = randomise(timm.create_model(architecture, **arguments, **SWIGLU))
    config = {"architecture": architecture, "model_args": arguments}
    colours = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": colours}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


@pytest.mark.parametrize("kind", PATHOLOGY)
def test_swiglu_is_told_by_its_weights(tmp_path, kind):
    model, colours = write_pathology(tmp_path, kind), ([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])
    assert_same_features(tmp_path, lambda x: model.forward_features(x)[:, 0], *colours)


def assert_pruned_pooled_and_in_int8(train, data, files, folder, kind):
    if kind in PATHOLOGY:
        write_pathology(folder / "vit", kind, img_size=40, patch_size=4)
    else:
        write_transformers(folder / "vit", kind, image_size=40, patch_size=4, intermediate_size=128)
    options = {"backbone": folder / "vit", "depth": 3, "sharp_centre": [0.5], "tasks": 2}
    model = train(data, folder / "run", **options)
    first = model.network.encoder.blocks[0]
    assert first.grid.pools and first.mlp.fc2.in_features == 64
    assert model.metrics["acc_last"] > 80
    made = export(folder / "run", folder / "bundle", precision="int8", same_labels=0)
    assert not made["check"]["int8"]["float_layers"]
    assert logit_error(model, bicrcl.load(folder / "bundle"), files) < 0.1


@pytest.mark.slow
def test_a_gated_rotary_model_is_pruned_pooled_and_exported(train, data, files, tmp_path):
    assert_pruned_pooled_and_in_int8(train, data, files, tmp_path, "gated dinov3")


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("kind", [*LAYOUTS[:4], "siglip", *PATHOLOGY])
def test_each_layout_is_served(train, data, files, tmp_path, kind):
    assert_pruned_pooled_and_in_int8(train, data, files, tmp_path, kind)
    with serve(tmp_path / "bundle") as (_, ports):
        expected = bicrcl.load(tmp_path / "bundle").predict(files)
        assert_same_answers(infer(ports, "http", files), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-with-registers-small", "google/siglip-base-patch16-224"]
)
def test_real_weights_of_further_layouts(name, real_data):
    import transformers

    try:
        backbone = load_backbone(name)
    except BicrclError as error:
        if "download" not in str(error):
            raise
        pytest.skip(f"{name} cannot be fetched")
    model = transformers.AutoModel.from_pretrained(name).eval()
    if siglip := "siglip" in name:
        model = model.vision_model
        norm, model.post_layernorm = model.post_layernorm, torch.nn.Identity()

    def library(images):
        tokens = model(images).last_hidden_state
        return norm(tokens.mean(1)) if siglip else tokens[:, 0]

    assert_same_features(name, library, backbone.mean, backbone.std, 224)


@pytest.mark.parametrize("architecture", ["vit_giant_patch14_reg4_dinov2", "vit_tiny_patch16_224"])
def test_a_timm_config_may_give_its_size_only_as_the_input_size(tmp_path, architecture):
    write_timm_backbone(tmp_path, architecture=architecture, num_classes=0)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["model_args"]["img_size"]
    config["pretrained_cfg"] |= {"fixed_input_size": True, "input_size": [3, SIZE, SIZE]}
    config["pretrained_cfg"] |= {"num_classes": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert load_backbone(str(tmp_path)).image_size == SIZE
    colours = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    assert_same_features(tmp_path, lambda x: model.forward_features(x)[:, 0], *colours)
