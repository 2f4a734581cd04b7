"""What was written against release 0.1.0 still runs."""

import ast
import re
import subprocess

from tests.support.farm import ROOT, command
from tests.support.releases import FIRST

SCRIPT = ROOT / "tests/data/script-0.1.0.py"


def test_a_script_that_uses_all_its_public_names_runs(home, tmp_path):
    source = subprocess.check_output(["git", "show", f"{FIRST}:remote_tune/__init__.py"], cwd=ROOT)
    public = ast.literal_eval(re.search(r"(?s)__all__ = (\[.*?\])", source.decode())[1])
    assert set(re.findall(r"\brt\.(\w+)", SCRIPT.read_text())) == set(public)
    done = command(SCRIPT, program="python", cwd=tmp_path)
    assert done.stdout == "all right\n", done.stderr


def test_what_its_service_units_and_installed_commands_name_is_still_there():
    entries = [f"from remote_tune.{m} import main; main()" for m in ("cli", "server.launcher")]
    for words in [
        ("-m", "remote_tune.server"),
        ("-m", "remote_tune"),
        *(("-c", e) for e in entries),
    ]:
        done = command(*words, "--help", program="python")
        assert (done.returncode, "usage:" in done.stdout.lower()) == (0, True), done.stderr
