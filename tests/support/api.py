"""What the tests of the Python functions share."""

import subprocess
import sys
from pathlib import Path

TINY = {
    "task": "masked_lm",
    "encoder_layers": 1,
    "encoder_embed_dim": 16,
    "tokens_per_sample": 16,
    "batch_size": 4,
    "cpu": True,
}


def run_script(code, data):
    """Run a user's script, which has no `__main__` guard and finds `lmkit`, `data` and `TINY` defined."""
    Path("script.py").write_text(f"import lmkit\ndata, TINY = {str(data)!r}, {TINY!r}\n{code}")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done
