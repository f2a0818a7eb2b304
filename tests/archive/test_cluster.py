"""A real Ray, which stays on the loopback address."""

import contextlib
import ipaddress
import os
import shutil
import socket
import sys

import psutil
import pytest

import bicrcl
from archives import long_list, rows_of
from bicrcl import BicrclError
from bicrcl.archive.ray_runtime import privately
from bicrcl_bench.speed.archive_jobs import TOLERANCE, Job, cluster_here, difference, rows_in


def is_loopback(address):
    found = ipaddress.ip_address(address.ip)
    return (getattr(found, "ipv4_mapped", None) or found).is_loopback


def test_the_process_that_asks_the_clouds_is_disabled_or_else_nothing_starts(monkeypatch):
    """No node is started here."""
    from ray._private.node import Node

    real, before = Node.start_api_server, dict(os.environ)
    with privately(RAY_AUTH_MODE="token"):
        assert Node.start_api_server(None, include_dashboard=False) is None
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert Node.start_api_server is real and os.environ == before
    monkeypatch.delattr(Node, "start_api_server")
    with pytest.raises(BicrclError, match="cannot be kept private"), privately():
        pass


def test_local_stays_on_this_machine_and_either_way_resumes_the_other(bundle, files, tmp_path):
    listed, out = long_list(tmp_path, files, 300), tmp_path / "out"
    paths = listed.read_text().splitlines()
    bicrcl.label_archive(bundle, paths[:50], out=out)
    listed.write_text("\n".join(paths[:250]))
    addresses, programs = set(), set()

    def look():
        for process in [job.process, *job.process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                programs.update(word.rpartition("/")[2] for word in process.cmdline())
                addresses.update(a for c in process.net_connections() for a in c[3:5] if a)

    with Job([bundle, "--list", listed, "--ray", "local"], out) as job:
        job.watch(look)
        job.finish()
    assert len(addresses) > 5 and all(map(is_loopback, addresses))
    assert "raylet" in programs and "dashboard.py" not in programs
    assert len(rows_of(out)) == 250
    for folder in (out, tmp_path / "whole"):
        bicrcl.label_archive(bundle, paths, out=folder)
    assert difference(out, tmp_path / "whole") <= TOLERANCE


@pytest.mark.slow
def test_the_rows_stay_when_a_node_is_killed_and_the_bundle_removed(bundle, files, tmp_path):
    listed, out = long_list(tmp_path, files, 12_000), tmp_path / "out"
    bicrcl.label_archive(bundle, list_file=listed, out=tmp_path / "whole")
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    with cluster_here(2, 1) as ray, Job([copy, "--list", listed, "--ray", ray.address], out) as job:
        assert job.watch(lambda: rows_in(out) > 500)
        shutil.rmtree(copy)
        ray.remove_node(next(iter(ray.worker_nodes)), allow_graceful=False)
        assert rows_in(out) < 12_000  # or the job would have ended before the kill
        job.finish()
    assert difference(out, tmp_path / "whole") <= TOLERANCE


def test_a_wrong_address_and_a_missing_extra_are_named(bundle, files, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for given, cause in [(address, "cannot be reached"), (f"ray://{address}", "HOST:PORT")]:
            with pytest.raises(BicrclError, match=cause):
                bicrcl.label_archive(bundle, files, out=tmp_path, ray=given)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(BicrclError, match=r"pip install 'bicrcl\[ray\]'"):
        bicrcl.label_archive(bundle, files, out=tmp_path, ray="local")
