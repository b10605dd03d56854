import logging
from unittest import mock

import pytest

from lm.util import console


@pytest.mark.parametrize(
    ("total", "detail", "line"),
    [(8, "", "25%"), (8, "left", "25% left"), (None, "", "2"), (None, "2 million", "2 million")],
)
def test_a_plain_line_of_progress_gives_the_amount_once(total, detail, line, monkeypatch, capsys):
    monkeypatch.setattr(console, "PLAIN_LINE_SECONDS", -1)
    with console.progress("Reading", total) as update:
        update(2, detail)
    assert capsys.readouterr().err == f"Reading: {line}\n"


def test_a_program_can_silence_and_route_the_messages(capsys, caplog, request):
    logger = logging.getLogger("lm")
    request.addfinalizer(lambda: logger.setLevel(logging.INFO))
    console.say("at 100% of https://me:secret@host/")
    logger.setLevel(logging.WARNING)
    console.say("unheard")
    console.warn("careful")
    first, second = capsys.readouterr().err.splitlines()
    assert "secret" not in first and second == "Warning: careful"
    assert caplog.record_tuples == [("lm", logging.INFO, first), ("lm", logging.WARNING, "careful")]
    with mock.patch.object(logging.root, "handlers", [logging.StreamHandler()]):
        console.warn("once")
    assert capsys.readouterr().err == "once\n"
