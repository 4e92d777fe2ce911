"""The peers' pins, and a virtual environment for each."""

import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".bench"

PINS = {
    "langgraph": [
        "langgraph==1.3.6",
        "langchain==1.7.1",
        "langchain-core==1.9.6",
        "langgraph-checkpoint==4.4.2",
        "langgraph-checkpoint-sqlite==3.1.2",
        "langchain-anthropic==1.9.3",
        "anthropic==2.25.0",
    ],
    "pydantic-ai": ["pydantic-ai-slim[anthropic]==2.81.0", "pydantic-ai-harness==0.81.0", "anthropic==2.25.0"],
    "dbos": ["pydantic-ai-slim[anthropic,dbos]==2.82.0", "dbos==3.9.0", "anthropic==2.25.0"],
    "openai-agents": ["openai-agents==0.28.0", "openai==3.76.1"],
    "race-dbos": ["dbos==3.9.0"],
    "race-absurd": ["absurd-sdk==0.5.1", "absurdctl==0.5.1", "psycopg[binary]"],
    "race-temporal": ["temporalio==1.38.0"],
    "race-restate": ["restate-sdk==1.5.5", "hypercorn==0.18.0", "aiohttp"],
}


def python_of(peer):
    """Install a peer, unless its pins and Python are as they were. Both installers compile its bytecode."""
    home = FOLDER / peer
    python, stamp, wanted = home / "bin" / "python", home / "pins.txt", "\n".join([sys.version, *PINS[peer]])
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"installing {peer}", file=sys.stderr)
    shutil.rmtree(home, ignore_errors=True)
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--quiet", "--python", sys.executable, home]
        install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
    else:
        create = [sys.executable, "-m", "venv", home]
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--compile"]
    if subprocess.run(create).returncode or subprocess.run([*install, *PINS[peer]]).returncode:
        sys.exit(f"cannot install {peer}. To go on without it, name the others with --peers.")
    stamp.write_text(wanted)
    return python
