"""A copy of a bundle whose encoder and heads do no work, to time everything around them."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx.parser

from bicrcl.runtime.versions import Version
from bicrcl_export.bundle.configs import write_configs
from bicrcl_export.bundle.repository import write_checksums

ZEROS = """
    <ir_version: 10, opset_import: ["" : 20]>
    zeros ({kind} {given}, int32[rows, learners] learner)
        => (float[batch, learners, {width}] {gives} {more})
    <int64[1] width = {{{width}}}, int64[1] one = {{1}} {default}>
    {{
        count = Shape<end = 1>({given})
        running = Shape<start = 1>(learner)
        shape = Concat<axis = 0>(count, running, width)
        {gives} = ConstantOfShape(shape)
        column = Concat<axis = 0>(count, one)
        unfamiliarity = ConstantOfShape(column)
    }}
"""


def hollow_copy(path: str, out: Path) -> str:
    """It is for a CPU, and keeps the bundle's own Python steps. Its answers mean nothing."""
    source = Version.find(path)
    shutil.copytree(source.bundle, out, ignore=shutil.ignore_patterns("*.plan"))
    for file in (out, *out.rglob("*")):  # the bundle may be read-only
        file.chmod(0o700)
    version, made = Version(out, source.name, source.number), source.manifest
    size, width, learners = made.image_size, made.feature_width, made.always_run
    constant = f", int32[1, {len(learners)}] learner = {{{str(learners)[1:-1]}}}"
    default = "" if made.takes_learner else constant

    def write(step: str, kind: str, given: str, gives: str, width: int, more: str = "") -> None:
        names = {"kind": kind, "given": given, "gives": gives, "more": more}
        text = ZEROS.format(**names, width=width, default=default)
        onnx.save(onnx.parser.parse_model(text), version.graph(step))

    write("encoder", f"uint8[batch, {size}, {size}, 3]", "pixels", "features", width)
    features, flags = f"float[batch, learners, {width}]", ", float[batch, 1] unfamiliarity"
    write("heads", features, "features", "logits", len(made.classes), flags)
    made = replace(made, device="cpu", engines=None)
    write_configs(version, made)
    write_checksums(version, made)
    return str(version)
