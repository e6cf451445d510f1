"""The docs, the notebook and the wheel."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import config_reference
from vlmexp.config.compose import CONF, GROUPS, compose

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run scripts/config_reference.py"


@pytest.mark.parametrize("option", [f"{g}={path.stem}" for g in GROUPS for path in sorted((CONF / g).glob("*.yaml"))])
def test_every_option_composes(option):
    assert compose([option]).batch_size > 0


def test_every_training_command_in_the_docs_composes():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^vlmexp train (.*)$", text, re.MULTILINE)]
    single = [command for command in commands if not command[0].startswith("-") and "ds.json" not in command[-1]]
    assert len(single) > 5
    for command in single:
        compose(command)


def test_links_between_pages_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_wheel_brings_its_config(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    code = "from vlmexp.config.compose import CONF, compose; print(CONF, compose(['experiment=demo']).eval.by)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [str(tmp_path / "site/vlmexp/conf"), "field"]
