"""An installed cellblock needs no checkout: it carries the sources of its image."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from commands import Command

ROOT = Path(__file__).parents[2]


def wheel(folder):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def repository(folder):
    """The files as they are now, committed or not."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    for name in "controller", "images":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]:
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_an_installed_copy_runs_a_cell(source, shared, image, tmp_path):
    pip = pytest.importorskip("ensurepip")
    bundled = next(Path(pip.__file__).parent.glob("_bundled/pip-*.whl"), None)
    site, offline = tmp_path / "site", ["--no-deps", "--no-build-isolation", "--no-index"]
    install = [sys.executable, bundled / "pip"] if bundled else [sys.executable, "-m", "pip"]
    install += ["install", *offline, "--no-compile", "--target", site, source(tmp_path / "source")]
    subprocess.run(install, check=True, capture_output=True)
    env = Command(shared, PYTHONPATH=str(site), PYTHONVERBOSE="1").env

    def cellblock(*words):
        words = [site / "bin" / "cellblock", *words]
        done = subprocess.run(
            words, cwd=shared["workspace"], env=env, capture_output=True, text=True
        )
        assert f"{site}/cellblock/backends/docker/image.py" in done.stderr
        assert f"{ROOT}/controller/cellblock" not in done.stderr
        return done.returncode, done.stdout

    assert cellblock("run", "6 * 7") == (0, "42\n")
    assert cellblock("image", "build", "--print-tag") == (0, f"{image}\n")
