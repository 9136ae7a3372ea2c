import numpy as np
import pytest

from dask_hybrid.cli.demo import DemoError
from dask_hybrid.cli.demo.tables import read_table

NUMBERS = [[1.5, -2], [1234.25, 4], [0.125, 6000]]
PLAIN = "a,b\n1.5,-2\n1234.25,4\n0.125,6000\n"
FORMS = {
    "plain": PLAIN,
    "no header": PLAIN[4:],
    "no last newline": PLAIN.strip(),
    "CRLF and BOM": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without BOM": PLAIN.encode("utf-16-le"),
    "Windows-1252": PLAIN.replace("a,", "Größe,").encode("cp1252"),
    "Shift JIS": PLAIN.replace("a,", "重さ、高さ,").encode("shift_jis"),
    "blank lines": "\n" + PLAIN.replace("\n", "\n\n") + ",\n",
    "padded": PLAIN.replace(",", " ,  "),
    "trailing delimiter": PLAIN.replace("\n", ",\n"),
    "pipes": PLAIN.replace(",", "|"),
    "spaces": "# a b\n 1.5e0   -2\n1234.25 4\n.125\t6000\n",
    "decimal commas": "a;b\n1,5;-2\n1.234,25;4\n0,125;6.000\n",
    "decimal commas, no header": "1,5;-2,0\n1234,25;4,0\n0,125;6000,0\n",
    "Excel's hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "thousands": 'a,b\n1.5,-2\n"1,234.25",4\n0.125,"6,000"\n',
    "decorated": "a;b\n$1.50;(2)\n1\u00a0234.25;4 €\n12.5%;6'000\n",
    "title and footer": f"Survey of 2024\nRun,7,of,9,runs\n\n{PLAIN}Total,6002\nEnd of report\n",
    "comments": "# made by a sensor, v2\n" + PLAIN.replace("4\n", "4\n# 1,2\n"),
    "units": PLAIN.replace("b\n", "b\nm,kg\n"),
    "joined files": PLAIN.replace("4\n", "4\na,b\n"),
    "pandas index": ",0,1\n0,1.5,-2\n1,1234.25,4\n2,0.125,6000\n",
    "pandas columns": "0,1" + PLAIN[3:],
    "R row names": '"a","b"\n"1",1.5,-2\n"2",1234.25,4\n"3",0.125,6000\n',
    "words": 'id,a,name,b\n7,1.5,"x, y",-2\n3,1234.25,"two\nlines",4\n9,0.125,z,6000\n',
}


def read(content):
    return read_table(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("form", FORMS)
def test_every_ordinary_form_gives_the_same_numbers(form):
    assert read(FORMS[form]).numbers.tolist() == NUMBERS


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("1\n2.5\n", [[1], [2.5]]),
        ("x\n1\n2\n", [[1], [2]]),
        ("1,2\n", [[1, 2]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("1.234\t2.345\n3.456\t4.567\n", [[1.234, 2.345], [3.456, 4.567]]),
        ("a,b\n1,NA\n2\n3,4\n", [[1, np.nan], [2, np.nan], [3, 4]]),
        ("a,b\n1,inf\n3,4\n", [[1, np.inf], [3, 4]]),
        ("a,b,c\n1,,\n2,3,4\n5,6,7\n", [[1, np.nan, np.nan], [2, 3, 4], [5, 6, 7]]),
    ],
)
def test_small_and_gappy_tables_lose_no_row(content, numbers):
    np.testing.assert_array_equal(read(content).numbers, numbers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_names_and_currency_signs_are_decoded_however_short_the_file(encoding):
    table = read("Größe\n£65\n€28\n".encode(encoding))
    assert (table.columns, table.numbers.tolist()) == (["Größe"], [[65], [28]])


def test_whatever_is_left_out_is_said():
    table = read(FORMS["words"])
    assert table.columns == ["a", "b"] and "name" in table.notes[0] and "id" in table.notes[1]
    assert read(FORMS["title and footer"]).notes == [
        "Ignored as a title or a footer: line 1, 2, 8, 9."
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("4\n", "4x\n"), r"'4x' on line 3 \(b\) is not a number"),
        ("a;b\n1,234;2\n5,678;3\n", "'1,234' on line 2 .* may mean 1234 or 1.234"),
        ("a;b\n1,5;2\n2.5;3\n", "'2.5' on line 3 .* another decimal mark"),
        (PLAIN.replace("4\n", "4,9\n"), "line 3 has 3 values where the others have 2"),
        (PLAIN.replace("34.2", "3\0\0"), "on line 3 .* is not a number"),
        ("a,b\n", "no rows of numbers"),
        ("Dear all,\nsee you at 5 today.\n", "numbers"),
        ("[[1, 2], [3, 4]]", "JSON"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(content, message):
    with pytest.raises(DemoError, match=message):
        read(content)
