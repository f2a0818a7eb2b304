"""Load a frozen ViT from the Hugging Face hub or a folder."""

import contextlib
import fnmatch
import hashlib
import json
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import Attention, Mlp, resample_abs_pos_embed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from bicrcl.config import DEPTH_SHARES, LARGEST_SIZES, DepthWord, SizeWord
from bicrcl.errors import BicrclError
from bicrcl.nn.layouts import PROCESSOR, SWIGLU, Colour, Colours, Layout, Weights, read_layout
from bicrcl.nn.pooling import Rotary
from bicrcl.utils.progress import log
from bicrcl.utils.storage import read_json
from bicrcl.utils.text import read_text
from bicrcl.utils.validation import local

# In order of preference. BiomedCLIP is published only as a `.bin` file.
WEIGHT_FILES = (
    "open_clip_model.safetensors",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "open_clip_pytorch_model.bin",
    "pytorch_model.bin",
)
# All that comes before the first block, but for what only pre-training uses.
STEM = re.compile(
    r"(embeddings\.(?!mask_token)|patch_embed|pos_embed|norm_pre|(cls|reg|dist)\w*_token)"
)
# Other libraries leave a model in the hub's cache without its card.
LICENCES = {"google/vit-base-patch16-224": "apache-2.0", "facebook/dinov2-small": "apache-2.0"}


@dataclass(frozen=True)
class Backbone:
    name: str  # a hub name, or a folder's absolute path
    vit: VisionTransformer
    mean: Colour
    std: Colour
    image_size: int
    sha256: str  # of the kept weights and the colour statistics, whatever their layout
    licence: str | None = None
    revision: str | None = None  # the commit, if it is from the hub


@dataclass(frozen=True)
class Origin:
    """What a run records of its backbone, so that it loads the same one again."""

    sha256: str
    revision: str | None = None
    # False if the run may have left weights out or assumed the colours. Its sums rest on that.
    strict: bool = True


def load_backbone(
    name: str,
    depth: int | DepthWord = "all",
    image_size: int | SizeWord = "auto",
    origin: Origin | None = None,
) -> Backbone:
    """The first `depth` blocks, for images of this size (by default its own, up to 224)."""
    here, strict = Path(local(name)).expanduser(), origin is None or origin.strict
    folder = here if here.is_dir() else _download(name, origin.revision if origin else None)
    try:
        layout = read_layout(folder, strict)
        vit = _build(layout)
        weights = layout.rename(_read_weights(folder))
        if shown := _shown_by(weights, vit):
            vit = _build(layout, **shown)
        _keep_blocks(vit, depth)
        kept = {key: weights[key].float() for key in vit.state_dict()}
        if unused := ", ".join(_unused(weights, kept, len(vit.blocks))[:4]):
            if strict:
                raise ValueError(
                    f"the network that its config describes has no place for weights such as "
                    f"{unused}; correct the config, so that it describes all of the model"
                )
            log.warning("%s: this run was made without weights such as %s", name, unused)
        vit.load_state_dict(kept, assign=True)
        size = _set_image_size(vit, image_size, layout.antialias)
        if layout.rotary_base is not None:
            _rotate_positions(vit, layout.rotary_base)
    except KeyError as error:
        raise BicrclError(f"{name}: the backbone's config or weights lack {error}") from error
    except (
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        SafetensorError,
        pickle.PickleError,
    ) as error:
        raise BicrclError(f"{name}: cannot be used as a backbone: {error}") from error
    colours = layout.colours
    if not strict and origin and (not colours or _digest(colours, kept) != origin.sha256):
        colours = layout.usual_colours
    if colours is None:
        raise BicrclError(
            f"{name}: lacks {PROCESSOR}, which gives the mean and spread of the colours that it "
            f"expects; copy that file from the model's page into {folder}"
        )
    name, revision = (str(here.resolve()), None) if here.is_dir() else (name, folder.name)
    vit.requires_grad_(False).eval()
    sha256 = _digest(colours, kept)
    return Backbone(name, vit, *colours, size, sha256, _licence(name, folder), revision)


def _digest(colours: Colours, weights: Weights) -> str:
    digest = hashlib.sha256(json.dumps(colours).encode())
    for key in sorted(weights):
        digest.update(weights[key].contiguous().numpy().data)
    return digest.hexdigest()


def _unused(weights: Weights, used: Weights, depth: int) -> list[str]:
    """Those of the stem and of the kept blocks. What comes after them is left out on purpose."""
    blocks = tuple(f"blocks.{index}." for index in range(depth))
    left = (key for key in weights.keys() - used.keys() if weights[key].numel())
    return sorted(key for key in left if key.startswith(blocks) or STEM.match(key))


def _licence(name: str, folder: Path) -> str | None:
    """As its model card or timm's config states it."""
    stated = None
    with contextlib.suppress(BicrclError, ValueError, yaml.YAMLError):
        if (card := read_text(folder / "README.md")).lstrip().startswith("---"):
            stated = huggingface_hub.ModelCard(card, ignore_metadata_errors=True).data.get(
                "license"
            )
    with contextlib.suppress(BicrclError):
        config = read_json(folder / "config.json")
        stated = stated or config.get("pretrained_cfg", config).get("license")
    return ", ".join(stated) if isinstance(stated, list) else stated or LICENCES.get(name)


def _download(name: str, revision: str | None) -> Path:
    """The cached copy if there is one, so that a run opens with no network."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise BicrclError(f"{name}: no such backbone folder, and not a hub name like owner/model")
    for config in ("open_clip_config.json", "config.json"):
        cached = huggingface_hub.try_to_load_from_cache(name, config, revision=revision)
        if isinstance(cached, str) and _weight_files(folder := Path(cached).parent):
            if "model_type" in read_json(Path(cached)) and not (folder / PROCESSOR).exists():
                # Another library fetched only what it needed. Loading refuses if this fails.
                with contextlib.suppress(Exception):
                    huggingface_hub.hf_hub_download(name, PROCESSOR, revision=folder.name)
            return folder
    try:
        listed = huggingface_hub.list_repo_files(name, revision=revision)
        files = [file for file in listed if "/" not in file]
        small = [file for file in files if file.endswith(".json") or file == "README.md"]
        weights = next((found for p in WEIGHT_FILES if (found := fnmatch.filter(files, p))), [])
        # File by file, since a mirror of the hub may fail to list a snapshot. The small files come
        # first, so cached weights mean that the download is whole.
        paths = [
            huggingface_hub.hf_hub_download(name, file, revision=revision)
            for file in small + weights
        ]
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        if revision:  # a mirror may have only the main branch, and the run checks the weights
            return _download(name, None)
        cause = str(error).strip().partition("\n")[0]
        raise BicrclError(
            f"{name}: no such folder, and the download from the Hugging Face hub failed ({cause}). "
            "Check the name and the network, or copy the model here and pass --backbone FOLDER"
        ) from error
    if not weights:
        raise BicrclError(f"{name}: the model on the hub has no weights, such as model.safetensors")
    return Path(paths[-1]).parent


def _weight_files(folder: Path) -> list[Path]:
    found = (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)
    return next((files for files in found if files), [])


def _read_weights(folder: Path) -> Weights:
    weights: Weights = {}
    for file in _weight_files(folder):
        if file.suffix == ".safetensors":
            weights |= load_file(file)
        else:
            weights |= torch.load(file, map_location="cpu", weights_only=True)
    if not weights:
        raise ValueError(f"it holds none of {', '.join(WEIGHT_FILES)}")
    return weights


def _shown_by(weights: Weights, vit: VisionTransformer) -> dict[str, Any]:
    """The arguments that the weights call for, and the config's own arguments leave out."""
    shown: dict[str, Any] = {}
    if _is_gated(weights) and type(vit.blocks[0].mlp) is Mlp:
        shown |= SWIGLU  # JSON cannot name a layer, so Virchow's config does not
    extra = 0 if vit.pos_embed is None else weights["pos_embed"].shape[1] - vit.pos_embed.shape[1]
    if extra:
        side = math.isqrt(vit.patch_embed.num_patches + extra)  # H-optimus is for another size
        shown["img_size"] = side * vit.patch_embed.patch_size[0]
    return shown


def _is_gated(weights: Weights) -> bool:
    """Whether an MLP's first layer gives twice as many values as its second takes."""
    first, second = (weights.get(f"blocks.0.mlp.{name}.weight") for name in ("fc1", "fc2"))
    return first is not None and second is not None and len(first) == 2 * second.shape[1]


def _build(layout: Layout, **arguments: Any) -> VisionTransformer:
    """An empty model, of the plain kind that `Encoder` computes."""
    with torch.device("meta"):
        vit = layout.build(**arguments)
    if type(vit) is not VisionTransformer:
        raise ValueError("it is not a ViT of timm's plain kind")
    for block in vit.blocks:
        if type(block) is not Block or type(block.attn) is not Attention:
            raise ValueError("its blocks are not plain ViT blocks")
        if getattr(block.attn, "gate", None) is not None:
            raise ValueError("gated attention is not supported")
    if vit.patch_embed.proj.in_channels != 3:
        raise ValueError("it does not take three colour channels")
    for unused in ("attn_pool", "fc_norm", "head"):
        setattr(vit, unused, nn.Identity())
    return vit


def blocks_kept(depth: int | str, blocks: int) -> int:
    return depth if isinstance(depth, int) else max(round(DEPTH_SHARES[depth] * blocks), 1)


def _keep_blocks(vit: VisionTransformer, depth: int | str) -> None:
    if (keep := blocks_kept(depth, blocks := len(vit.blocks))) > blocks:
        raise ValueError(f"the depth is {keep}, but it has only {blocks} blocks")
    vit.blocks = vit.blocks[:keep]


def _set_image_size(vit: VisionTransformer, wanted: int | str, antialias: bool) -> int:
    embed = vit.patch_embed
    patch = embed.patch_size[0]
    size = wanted
    if isinstance(size, str):
        size = min(embed.img_size[0], LARGEST_SIZES[size]) // patch * patch
    if size % patch:
        lower = max(size // patch, 1) * patch
        raise ValueError(
            f"the image size {size} is not a multiple of its {patch} px patch; "
            f"try {lower} or {lower + patch}"
        )
    if vit.pos_embed is not None:
        vit.pos_embed = nn.Parameter(
            resample_abs_pos_embed(
                vit.pos_embed.detach(),
                new_size=[size // patch] * 2,
                old_size=list(embed.grid_size),
                num_prefix_tokens=0 if vit.no_embed_class else vit.num_prefix_tokens,
                antialias=antialias,
            )
        )
    embed.set_input_size((size, size))
    return size


def _rotate_positions(vit: VisionTransformer, base: float) -> None:
    """timm applies these two norms just where DINOv3 turns its queries and keys."""
    side, blocks = vit.patch_embed.grid_size[0], cast(Any, vit.blocks)
    rotary = Rotary.of_grid(side, vit.num_prefix_tokens, blocks[0].attn.head_dim, base)
    for block in blocks:
        block.attn.q_norm = block.attn.k_norm = rotary
