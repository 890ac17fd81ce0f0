"""The package as users get it, in an environment that has never seen the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*words):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_runs_the_main_job(saved, chats, way):
    """git gives the last commit."""
    package = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        (package,) = Path("dist").glob("*.whl")
        names = zipfile.ZipFile(package).namelist()
        assert "truetune/py.typed" in names
        assert any(name.endswith("licenses/LICENSE") for name in names)
    call(sys.executable, "-m", "venv", "clean")
    call("clean/bin/pip", "install", "--constraint", ROOT / "constraints.txt", package)
    flags = ["--model.name", saved("llama"), "--data.train", chats, "--data.validation", 0.2, "--lora.rank", 2]
    assert "Verified" in call("clean/bin/truetune", "train", *flags, "--output", "run")
    assert Path("run/report.html").is_file()
    assert call("clean/bin/truetune", "chat", "run", "--prompt", "hello", "--max-tokens", 5)
    assert "properties" in call("clean/bin/truetune", "schema")
    assert "#SBATCH" in call("clean/bin/truetune", "submit", *flags, "--dry-run")
