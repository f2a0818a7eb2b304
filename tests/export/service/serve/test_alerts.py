"""The alerts, as Prometheus's own `promtool` evaluates them."""

import json
import shutil
import subprocess

import pytest

from support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
FIRING = 'sum by (alertname, site) (ALERTS{alertstate="firing"})'


def test_a_site_s_alerts_fire_for_it_alone_and_end(tmp_path):
    """A sample a minute. The lab's images change after two hours, and are learnt an hour later."""
    alarm = "0x120 1x60 0x60"
    values = {
        "lab": {"shift_alarm": alarm, "unfamiliar_alarm": alarm, "pixels": "90000x120 14400x240"},
        "home": {"shift_alarm": "0x100 1x5 0x130", "pixels": "90000x120 99000x240"},
    }
    series = [
        {"series": f'bicrcl_site_{name}{{model="m",version="1",site="{site}"}}', "values": own}
        for site, gauges in values.items()
        for name, own in (gauges | {"images": "128x360"}).items()
    ]
    jump = ["BicrclImageSizeJumped"]
    expected = {110: [], 150: ["BicrclSiteShifted", "BicrclManyUnfamiliar", *jump], 200: jump}
    checks = [
        {
            "expr": FIRING,
            "eval_time": f"{minute}m",
            "exp_samples": [
                {"labels": f'{{alertname="{name}",site="lab"}}', "value": 1} for name in names
            ],
        }
        for minute, names in (expected | {300: []}).items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    rules = [str(ROOT / "triton_models" / "alerts.yaml")]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": rules, "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)
