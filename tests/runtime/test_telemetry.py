import os
import subprocess
import sys


def test_onnx_runtime_makes_no_device_id_and_no_store_of_events(bundle, files, tmp_path):
    """It keeps both in the user's cache folder whenever its uploader has started."""
    script = f"import bicrcl; bicrcl.load({str(bundle)!r}).predict({files[0]!r})"
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=home | path, check=True)
    assert not list(tmp_path.iterdir())
