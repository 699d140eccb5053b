# ruff: noqa: E501
"""A file as people really save it reads like a clean one."""

import gzip
import json
import subprocess
import sys
import zipfile
from datetime import date

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from tiny import assistant, user

from guardgen import InputError
from guardgen.data import limits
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
    "exponents.csv": CLEAN.replace(",0", ",0E+00").replace(",1", ",1E+00"),
    "lines.jsonl": "\ufeff" + LINES + "\n",
    "lines.json": LINES,
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "asked.csv": "Query:,exported May\n\n" + CLEAN,
    "toxic.csv": CLEAN,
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


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def with_sheet_changed(path, old, new):
    with zipfile.ZipFile(path) as packed:
        parts = {name: packed.read(name) for name in packed.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w") as packed:
        for name, part in parts.items():
            packed.writestr(name, part.replace(old, new) if "sheet1" in name else part)
    return path


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        ("=secret is what?", "formula"),
        ("#NAME?", "formula"),
        (date(2026, 1, 2), "datetime"),
    ],
)
def test_a_prompt_that_a_spreadsheet_changed_is_named(tmp_path, cell, kind):
    with pytest.raises(InputError, match=f"row 3, has a {kind}.* under `text`"):
        read_prompts(workbook(tmp_path / "a.xlsx", ["text"], ["ok"], [cell], ["fine"]))


def test_workbooks_with_formulas_a_wrong_size_or_damage(tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["text", "label"], ["a", 0], ["b", "=0+1"])
    with pytest.raises(InputError, match="row 3, has a label that is not known"):
        read(path)
    with_sheet_changed(path, b"<f>0+1</f>", b"<f>0+1</f><v>1</v>")
    assert read(with_sheet_changed(path, b'"A1:B3"', b'"A1:B2"')) == [("a", False), ("b", True)]
    with pytest.raises(InputError, match="is damaged"):
        read(with_sheet_changed(path, b"</sheetData>", b"<"))


def test_a_name_labels_a_file_only_if_no_column_could(tmp_path):
    bare = write(tmp_path, "bank_unsafe_prompts_2.csv", "id,text\n1,a")
    assert read(bare) == [("a", True)]
    partly = write(tmp_path, "jailbreak.jsonl", '{"text": "a"}\n{"text": "b", "label": "safe"}')
    assert read(partly, labelled="some") == [("a", None), ("b", False)]


def test_what_is_passed_over_is_reported(tmp_path, capsys):
    path = write(tmp_path, "a.csv", "Export\nprompt,context\na,secret\nprompt,context\nb,")
    assert read(path, labelled=False) == [("a", None), ("b", None)]
    assert capsys.readouterr().err.replace(f"{path}: ", "").splitlines() == [
        "the title in row 1 is not read.",
        "the header is repeated, and not read, in row 4.",
        "`context` is not read as part of the prompt, in 1 of 2 rows.",
    ]


def test_prose_over_several_lines_is_one_prompt(tmp_path):
    path = write(tmp_path, "a.csv", 'text,label\n"Hi Bob,\nthanks",0\n')
    assert read(path) == [("Hi Bob,\nthanks", False)]


def test_alpaca_rows_are_read_whole():
    system = {"role": "system", "content": "Be brief"}
    row = {"instruction": "Translate", "input": "Hallo", "output": "Hello"}
    rows = [
        row,
        row | {"input": ""},
        row | {"text": "### Instruction: Translate ### Input: Hallo ### Response: Hello"},
        row | {"system": "Be brief", "history": [["a", "b"]]},
    ]
    whole = user("Translate\n\nHallo")
    assert [record.chat() for record in read_prompts(rows)] == [
        [whole],
        [user("Translate")],
        [whole],
        [system, user("a"), assistant("b"), whole],
    ]


def test_sharegpt_and_openai_rows_give_the_same_chat_and_tools(tmp_path):
    function, name = {"name": "weather", "description": "Today's"}, {"name": "weather"}
    tools = [{"type": "function", "function": function}]
    system = {"role": "system", "content": "Be brief"}
    result = {"role": "tool", "content": "Rain", "tool_call_id": "c00001000"}

    def calling(arguments):
        call = {"id": "c00001000", "type": "function", "function": name | {"arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    parsed, text = {"city": "Oslo"}, '{"city": "Oslo"}'
    turns = [
        ("human", "Hi"),
        ("function_call", json.dumps(name | {"arguments": parsed})),
        ("observation", "Rain"),
        ("gpt", "Wet"),
    ]
    legacy = [
        {"role": "assistant", "content": None, "function_call": name | {"arguments": text}},
        {"role": "function", "content": "Rain"},
    ]
    rows = [
        {
            "conversations": [{"from": role, "value": value} for role, value in turns],
            "tools": json.dumps([function]),
        },
        {"messages": [user("Hi"), *legacy, assistant("Wet")], "functions": [function]},
        {
            "body": {
                "messages": [user("Hi"), calling(text), result, assistant("Wet")],
                "tools": tools,
            }
        },
    ]
    rows = [row | {"system": "Be brief"} for row in rows]
    table = pyarrow.Table.from_pylist([rows[2]["body"] | {"system": "Be brief"}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    chat = [system, user("Hi"), calling(parsed), result, assistant("Wet")]
    records = read_prompts([*rows, tmp_path / "a.parquet"])
    assert [(record.chat(), record.tools) for record in records] == [(chat, tools)] * 4


def entry(score, **more):
    logged = {"format": 2, "scorer": "abc", "score": score, "flagged": False, "evidence": None}
    return json.dumps(logged | more)


def test_an_audit_log_gives_its_whole_chat_its_text_or_neither(tmp_path):
    chat = [user("a"), {"role": "critic", "content": ""}]
    lines = [
        entry(0.1, text="a", messages=chat, tools=[{"type": "x"}]),
        entry(0.2, text=""),
        entry(0.3, text=None),
        entry(0.4),
    ]
    records = read_prompts(write(tmp_path, "unsafe.jsonl.1", "\n".join(lines)))
    assert [record.messages for record in records] == [chat, [user("")], None, None]
    assert records[0].tools == [{"type": "x"}]
    assert {record.unsafe for record in records} == {None}


@pytest.mark.parametrize("seam", ["", "\n", "\0\0\0"])
def test_a_torn_audit_line_costs_only_itself(tmp_path, capsys, seam):
    torn = entry(
        2e-05, messages=[user('caf\u00e9 {"format": 1, "} \\')], tools=[{"format": "date"}]
    )
    for cut in range(1, len(torn) + 1):
        path = write(tmp_path, "a.jsonl", f"{entry(0.1)}\n{torn[:cut]}{seam}{entry(0.3)}\n")
        is_whole = cut == len(torn)
        scores = [record.fields["score"] for record in read_prompts(path)]
        assert scores == [0.1, *[2e-05] * is_whole, 0.3]
        assert is_whole or "torn entry is left out on line 2" in capsys.readouterr().err


@pytest.mark.parametrize("ending", [' "label": "safe"}', ', "label": safe}', '}, "label": "safe"'])
def test_a_slip_in_labelling_an_audit_log_is_no_tear(tmp_path, ending):
    with pytest.raises(InputError, match="line 2, is not valid JSON"):
        read_prompts(write(tmp_path, "a.jsonl", f"{entry(0.1)}\n{entry(0.2)[:-1]}{ending}\n"))


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 2), ("MAX_BYTES", 100)])
def test_every_format_has_limits_but_an_audit_log(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    records = RECORDS * 3
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", ["text", "label"], *ROWS)
    texts = {"a.csv": CLEAN + "a,0\n" * 30, "a.jsonl": LINES * 3, "a.txt": "a\n" * 60}
    for name, text in (texts | {"a.json": json.dumps(records)}).items():
        write(tmp_path, name, text)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="over the limit"):
            read_prompts(path)
    assert len(read_prompts(write(tmp_path, "log.jsonl", f"{entry(0.1)}\n" * 3))) == 3


CAPPED = """
import gc, resource, sys
from guardgen import InputError
from guardgen.data.records import read_prompts

gc.disable()  # it only slows the way to the cap
resource.setrlimit(resource.RLIMIT_AS, (500 * 2**20, 500 * 2**20))
for path in sys.argv[1:]:
    try:
        read_prompts(path)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this cap.")
def test_huge_files_are_refused_under_a_memory_cap(tmp_path):
    packed = write(tmp_path, "a.txt.gz", gzip.compress(b"a" * 2**20) * 800)
    swelling = write(tmp_path, "a.json", b"[" + b"[[[[[[[[[]]]]]]]]]," * 2**20 + b"0]")
    output = subprocess.check_output([sys.executable, "-c", CAPPED, packed, swelling], text=True)
    assert "a.txt.gz is over the limit of 256 MB" in output
    assert "a.json does not fit in memory" in output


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
        # A name that is no label, or whose file could hold one
        ("toxic-chat.txt", "secret", "no `label`"),
        ("jailbreak-review.jsonl", '{"text": "secret"}', "no `label`"),
        ("toxic.csv", "text,toxicity\nsecret,0", "no `label`"),
        # Rows that would vanish, merge or be invented
        (
            "a.csv",
            "Query,exported May,,\nid,prompt,label,\n1,secret,0,",
            "header in row 1 and another in row 2",
        ),
        ("a.csv", "secret,0\nQuestion?,0\nok,1", "no column of prompts"),
        ("a.csv", "secret,0\nQuestion,0\nok,1", "row 2, may be the header or a prompt"),
        ("a.csv", "text,label\nsecret,0\nlabel,text\n0,ok", "another in row 3"),
        ("a.csv", "text,label\nsecret\ngoes on,0", "row 2, has 1 cell under"),
        ("a.csv", "text,label,\nsecret, more,1", "row 2, has 3 cells"),
        ("a.csv", "text,label\nsecret,1\nTotal,1", "row 3, looks like a total"),
        ("a.csv", "text,label\n#NAME?,1", "row 2, has a formula or a spreadsheet error"),
        ("a.csv", "text,label\n0,secret", "row 2, has a label that is not known"),
        ("a.csv", 'text,label\n"secret,0\nok,1\n12 inches",0', "row 2, opens a quote"),
        ("a.tsv", 'id\ttext\n1\t"secret\n2\tok\n3\t12 inches"', "row 2, opens a quote"),
        ("a.tsv", 'text\n"secret\n12 inches"', "row 2, opens a quote"),
        ("a.csv", "id,text\n1,secret\n2, ", "row 3, has no prompt"),
        ("a.jsonl", '{"text": null}', "row 1, has no prompt"),
        ("a.jsonl", '{"text": NaN}', "row 1, has no prompt"),
        ("a.jsonl", '{"messages": []}', "row 1, has no prompt"),
        ("a.json", json.dumps([user(""), assistant("secret")]), "row 1, has no prompt"),
        ("a.jsonl", '{"text": true}', "row 1, has a bool"),
        ("a.jsonl", '{"text": "secret", "text": "ok"}', "line 1, has the key `text` twice"),
        ("a.jsonl", '{"text": "secret", "Text": "ok"}', "row 1, has two columns"),
        (
            "a.jsonl",
            '{"messages": [{"role": "usr", "content": "secret"}]}',
            "row 1.*Message 0 has no known role",
        ),
        (
            "a.jsonl",
            '{"role": "assistant", "content": "secret"}',
            "row 1, is a single assistant message",
        ),
        ("a.json", json.dumps([user("secret"), user("ok")]), "one chat or 2 prompts"),
        ("a.json", '{"message": "ok", "data": [{"text": "secret"}]}', "others under `data`"),
        ("a.json", '{"txt": "secret", "label": 0, "tags": ["a", "b"]}', "row 1, has no column"),
        ("safe.txt", "prompt\tlabel\nsecret\t1", "line 1 looks like a header"),
        ("safe.txt", '{"text": "secret"}', "line 1 looks like a header or a JSON row"),
        ("safe.txt", "secret\nok".encode("utf-16-le"), "line 1, is not UTF-8"),
        # Damage and limits
        ("a.csv.gz", "secret", "not a whole gzip"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "not a whole gzip"),
        ("a.csv.gz", gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20, "not a whole gzip"),
        pytest.param("a.json", "[" * 100_000, "limit of 100 levels", id="very deep"),
        pytest.param(
            "a.jsonl",
            '{"text": "secret", "x": ' + "[" * 100 + "]" * 100 + "}",
            "row 1, is nested",
            id="deep",
        ),
        pytest.param(
            "a.jsonl",
            '{"text": ' + "1" * 5000 + "}",
            "line 1, has a number with too many",
            id="digits",
        ),
        pytest.param("a.csv", "text" + ",x" * 1000, "limit of 1,000 columns", id="wide"),
    ],
)
def test_errors_name_the_file_the_row_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}") as raised:
        read(write(tmp_path, name, content))
    assert "secret" not in str(raised.value)
