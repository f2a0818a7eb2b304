import logging
import sys

import bicrcl
from bicrcl_bench.speed import openvino_peer
from support import logit_error


def test_it_gives_the_runs_logits_and_reports_to_nobody(run, bundle, files, tmp_path, caplog):
    caplog.set_level(logging.WARNING)  # so that it is put back: the converter changes the root's
    model = bicrcl.load(run, device="cpu")
    openvino_peer.write_graph(model, files, tmp_path / "graph.xml")
    assert all(op in (tmp_path / "graph.xml").read_text() for op in ("FakeQuantize", "ScaledDot"))
    peer = openvino_peer.open_on_openvino(bundle, tmp_path / "graph.xml")
    # Its rounding depends on the CPU. Another image's logits would be off by about 0.3.
    assert 0 < logit_error(model, peer, files) < 0.1
    assert logit_error(model, peer, files[:1]) < 0.15
    assert (peer.predict_proba(files).argmax(1) == model.predict_proba(files).argmax(1)).all()
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry.")]
