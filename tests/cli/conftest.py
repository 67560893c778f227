import sys

import pytest

from keyrow.cli import main


@pytest.fixture
def keyrow(monkeypatch, capsys):
    """Run the command in this process. Gives what it printed or, if it failed, its message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["keyrow", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr().out
        return ended.value.code or printed

    return run
