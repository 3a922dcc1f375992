"""Reading the manual's examples, and running them as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
IN_THIS_VENV = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def examples(page, language, stand_ins=None):
    """A page's blocks in one language. `stand_ins` maps the hosts that they name to the test's own."""
    text = (ROOT / page).read_text()
    if stand_ins:
        text = re.sub("|".join(map(re.escape, stand_ins)), lambda found: stand_ins[found[0]], text)
    return [block for kind, block in BLOCK.findall(text) if kind == language]


def run(command, folder):
    env = os.environ | IN_THIS_VENV
    result = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout
