"""`python -m bench.bicrcl_bench` runs `bicrcl-bench` from a checkout, with nothing installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if (bench := Path(__file__).resolve().parents[1]).name == "bench":
        sys.path[:0] = map(str, (bench.parent, bench.parent / "export", bench))
    from bicrcl_bench.cli import app

    app(prog_name="bicrcl-bench")
