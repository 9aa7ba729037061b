"""The units under deploy/systemd."""

import subprocess

import pytest

from tests.support.stack import LAYAWAY, ROOT


@pytest.mark.parametrize("name", ["layaway.service", "layaway-join.service"])
def test_systemd_finds_no_fault(tmp_path, name):
    """systemd checks that the program exists, so the unit is pointed at this checkout's."""
    text = (ROOT / "deploy/systemd" / name).read_text()
    (tmp_path / name).write_text(text.replace("/opt/layaway/bin/layaway", LAYAWAY))

    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True
    )

    assert (done.returncode, done.stdout + done.stderr) == (0, "")
