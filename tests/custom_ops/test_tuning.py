"""The tuning table as the library reads it."""

import os
import re

import numpy as np
import pytest
from moe_cases import Case, get_instruction_sets, open_qmoe_session

ISA = get_instruction_sets()[0]
HEADER = "isa,cores,op,bits,m_min,m,n,k,rows,columns,direct_rows,expand_kb,slices"
GOOD = f"{ISA},2,up,4,1,16,128,128,48,64,0,8,4"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "qmoe" / "tuning").mkdir(parents=True)
    return tmp_path / "qmoe" / "tuning"


@pytest.fixture
def load(directory, capfd):
    """Opens a session with this table in the user's cache, and gives the warnings."""

    def load(text, encoding="utf-8"):
        (directory / "mine.csv").write_bytes(text.encode(encoding))
        open_qmoe_session(Case().model())
        return capfd.readouterr().err

    return load


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("bits", [4, 8])
def test_no_row_changes_a_bit(bits, level):
    case = Case(hidden=640, inner=192, bits=(bits,) * 3, level=level, bias=True)
    session, feeds = open_qmoe_session(case.model()), case.feeds(300)
    untuned = session.run(None, feeds)[0]
    for sizes in ["1,1,0,1,1", "192,256,192,64,64", "7,100,3,5,3", ",,,,", "192,,0,64,"]:
        rows = [f"{ISA},2,up,{bits},1,999,384,640,{sizes}", f"{ISA},2,down,{bits},1,999,640,192,{sizes}"]
        session.set_ep_dynamic_options({"qmoe.tuning": "\n".join([HEADER, *rows])})
        np.testing.assert_array_equal(session.run(None, feeds)[0], untuned)


SAVED_AS = {
    "plain": lambda text: text,
    "byte order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "quotes and capitals": lambda text: '"' + text.upper().replace(",", '", "').replace("\n", '"\n"') + '"',
    "empty rows and columns": lambda text: text.replace("\n", ",,\n") + ",,\n,,,,,,,,,,,,,,\n\n",
    "whole numbers as floats": lambda text: re.sub(r"(?<=,)(\d+)\b", r"\1.0", text),
    "columns reversed": lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.split("\n")),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_tables_as_spreadsheets_save_them(form, load):
    assert not load(SAVED_AS[form](f"{HEADER}\n{GOOD}"))
    # That the second row is found to repeat the first shows that both were read.
    assert "mine.csv, line 3: an earlier line has the same" in load(
        SAVED_AS[form](f"{HEADER}\n{GOOD}\n{GOOD}")
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD.replace(",48,", ",many,"), "rows is 'many'"),
        (GOOD.replace(",48,", ",500,"), "rows is '500', not a whole number from 1 to 192"),
        (GOOD.replace(",48,", ",48.5,"), "rows is '48.5'"),
        (GOOD.replace(",1,16,", ",20,16,"), "m_min is '20'"),
        (GOOD.replace("up", "sideways"), "unknown op 'sideways'"),
        (GOOD[:-4], "it has 11 cells under 13 headings"),
    ],
)
def test_a_broken_row_is_named_with_its_line_and_the_next_is_still_read(row, message, load):
    other = GOOD.replace("128", "64")
    first, second = load(f"{HEADER}\n{other}\n\n{row}\n{other}").splitlines()
    assert f"mine.csv, line 4: {message}" in first
    assert "mine.csv, line 5: an earlier line has the same" in second


def test_other_encodings_and_other_tables_are_named(load):
    assert "mine.csv: it is not UTF-8" in load(f"{HEADER}\n{GOOD}", "utf-16")
    assert "line 2: unknown op" in load(f"{HEADER}\n{GOOD.replace('up', 'é')}", "latin-1")
    assert "no line has the heading 'isa'" in load("name,price\ntea,3\n")


def test_stray_files_are_passed_over_in_silence(directory, load):
    (directory / ".#mine.csv").symlink_to("me@host.1")
    (directory / "gone.csv").symlink_to("nowhere")
    (directory / "._mine.csv").write_bytes(b"\0\5\x16\7")
    (directory / "folder.csv").mkdir()
    os.mkfifo(directory / "pipe.csv")
    assert not load(f"Measured in May\n{HEADER}\n{GOOD}")
