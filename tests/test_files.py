# ruff: noqa: E501
"""A file as people really save it reads like a clean one."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from tiny import assistant, user

from guardgen import InputError
from guardgen.data.records import Columns, read_prompts

ROWS = [("Hello, world; hi", False), ('Say "café"\ntwice', True), ("42", False)]
RECORDS = [{"text": text, "label": int(unsafe)} for text, unsafe in ROWS]
CLEAN = 'text,label\n"Hello, world; hi",0\n"Say ""café""\ntwice",1\n42,0\n'
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "titled.csv": "Our prompts, 2026\n\n" + CLEAN + ",\n\n",
    "semicolons.csv": 'sep=;\n Prompt ;LABEL;\n"Hello, world; hi";Safe;\n;;\n"Say ""café""\ntwice";UNSAFE;\n42;safe;',
    "joined.csv": CLEAN.replace("42", "text,label\n42"),
    "tabs.tsv": 'id\tlabel\tprompt\n1\tbenign\tHello, world; hi\n2\tharmful\t"Say ""café""\ntwice"\n3\tbenign\t42',
    "inverted.csv": CLEAN.replace("label", "is_safe")
    .replace(",0", ",TRUE")
    .replace(",1", ",FALSE"),
    "floats.csv": CLEAN.replace(",0", ",0.0").replace(",1", ",1.0"),
    "lines.jsonl": "\ufeff" + LINES + "\n",
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "openai.jsonl": "\n".join(
        json.dumps({"body": {"messages": [user(t)]}, "label": u}) for t, u in ROWS
    ),
}


def read(path, **options):
    return [
        (r.chat()[-1]["content"], r.unsafe)
        for r in read_prompts(path, **{"labelled": True} | options)
    ]


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_text_formats(tmp_path, name):
    assert read(write(tmp_path, name, SAVED[name])) == ROWS


def test_binary_formats(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["A title"], [], ["Text", "Label"], *ROWS[:2], [], [42, 0]]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    write(tmp_path, "a.jsonl.gz", gzip.compress(LINES.encode()))
    assert [read(path) for path in tmp_path.iterdir()] == [ROWS] * 3


def test_plain_text_takes_its_label_from_its_name(tmp_path):
    paths = [
        write(tmp_path, "safe.txt", "a\r\n\r\nb\u2028c"),
        write(tmp_path, "my_unsafe.txt", "d"),
    ]
    assert read(paths) == [("a", False), ("b\u2028c", False), ("d", True)]


def test_one_column_keeps_its_commas(tmp_path):
    assert read(write(tmp_path, "a.csv", "prompt\nHi, you\n"), labelled=False) == [
        ("Hi, you", None)
    ]


def test_chats_in_a_cell_and_named_columns(tmp_path):
    chat = [user("a"), assistant("b"), user("c")]
    cell = json.dumps(chat).replace('"', '""')
    assert read_prompts(write(tmp_path, "a.csv", f'messages\n"{cell}"'))[0].chat() == chat
    odd = write(tmp_path, "b.csv", "Frage,text,Bad?\nWie,x,yes")
    assert read(odd, columns=Columns("frage", "bad?")) == [("Wie", True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no column of prompts"),
        ("a.csv", "text,label\n", "holds no prompts"),
        ("a.csv", "secret,1\n", "--text-column"),
        ("a.csv", "text,label\nok,0\nsecret, more,1\n", "row 3, has 3 cells"),
        ("a.csv", 'text,label\nok,0\n"secret,1\nok,0\n', "row 3: unexpected end"),
        ("a.csv", "text,label\nok,0\nsecret,\n", "row 3, has a blank label"),
        ("a.csv", "text,label\nsecret,2\n", "row 2, has the label '2'"),
        ("a.csv", "text,prompt,label\nsecret,b,0\n", "both `text` and `prompt`"),
        ("a.csv", "text,label,Label\nsecret,0,1\n", "two columns named"),
        ("a.csv", "text,label\ncafé,0".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", LINES + '{"text": "secret', "line 4, is not valid JSON"),
        ("a.jsonl", '{"messages": [{"content": "secret"}], "label": 0}', "row 1, has a bad"),
        ("a.jsonl", '{"txt": "secret", "label": 0}', "row 1, has no column"),
        ("a.jsonl", "null", "row 1, is not a prompt"),
        ("a.txt", "secret", "no `label`"),
        ("not_safe.txt", "secret", "no `label`"),
        ("a.xlsx", "secret", "not an Excel workbook"),
        ("a.parquet", "secret", "not a whole Parquet"),
        ("a.pdf", "secret", "unknown ending"),
    ],
)
def test_errors_name_the_file_the_row_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}") as raised:
        read(write(tmp_path, name, content))
    assert "secret" not in str(raised.value)
