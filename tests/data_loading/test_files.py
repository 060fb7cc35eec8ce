"""Loading of data files in common formats and encodings."""

import json
import pathlib
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import actforge
from actforge.exporters.data.readers import arrays, text
from actforge.exporters.data.readers.loader import SampleLoader
from actforge.exporters.data.samples import SampleLayout
from actforge.runtime.shapes import InputSpec

TEXTS = [f'Café {word}, said the "old" man; twice' for word in ("a", "b", "c", "d", "e", "f", "g", "h")]
RECORDS = [{"row": f"r{n}", "Review": x, "mood": "good" if n % 2 else "bad"} for n, x in enumerate(TEXTS)]


class RecordingTokenizer:
    """A fake tokenizer that records its arguments in `calls`."""

    padding_side, pad_token_id = "right", 0

    def __init__(self):
        self.calls = []

    def __call__(self, *texts, **_):
        self.calls.append(texts)
        return {"input_ids": [1], "attention_mask": [1]}


def create_layout(name, dtype, *axes):
    spec = InputSpec.from_axes(name, dtype, [(1, 1, 8), *axes])
    return SampleLayout([spec], {name: np.zeros(spec.opt, dtype)})


def read_texts(data, *columns):
    tokenizer = RecordingTokenizer()
    samples = SampleLoader(
        create_layout("input_ids", "int64", (1, 4, 8)), None, text.Tokenizer(tokenizer), None, None, columns
    ).load(data)
    samples.read_batch(range(len(samples)))
    return tokenizer.calls


def write_file(name, content, encoding="utf-8"):
    pathlib.Path(name).write_bytes(content.encode(encoding))
    return name


def format_table(separator, line_ending="\r\n"):
    rows = [list(RECORDS[0]), *(record.values() for record in RECORDS)]
    return line_ending.join(separator.join('"' + x.replace('"', '""') + '"' for x in row) for row in rows) + line_ending


def write_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), "a.parquet")
    return "a.parquet"


WRITERS = {
    "csv": lambda: write_file("a.csv", format_table(","), "utf-8-sig"),
    "semicolons and empty rows": lambda: write_file("a.CSV", "sep=;\n;;\n" + format_table(";") + ";;\r\n"),
    "tsv in UTF-16": lambda: write_file("a.tsv", format_table("\t"), "utf-16"),
    "txt in UTF-16": lambda: write_file("a.txt", "\r\n".join(TEXTS), "utf-16"),
    "old line endings": lambda: write_file("a.txt", "\r".join(TEXTS)),
    "ndjson": lambda: write_file("a.ndjson", "\n".join(map(json.dumps, RECORDS))),
    "a JSON list": lambda: write_file("a.json", json.dumps(RECORDS), "utf-16"),
    "parquet": write_parquet,
    "a decomposed name": lambda: write_file(unicodedata.normalize("NFD", "é.txt"), "\n".join(TEXTS)) and "é.txt",
    "records": lambda: RECORDS,
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_each_file_format_yields_the_same_texts(file_format):
    assert read_texts(WRITERS[file_format]()) == [(x,) for x in TEXTS]


@pytest.mark.parametrize("other", ["very positive", "Ada Lovelace"])
def test_ambiguous_text_column_is_rejected(other):
    records = [{"review": x, "other": other} for x in TEXTS]
    with pytest.raises(actforge.InputError, match=r"columns 'review', 'other'.*`text_column=`"):
        read_texts(records)
    assert read_texts(records, "REVIEW")[0] == (TEXTS[0],)
    assert read_texts(records, "other", "review")[0] == (other, TEXTS[0])
    assert read_texts([{"text": x, "other": other} for x in TEXTS])[0] == (TEXTS[0],)
    with pytest.raises(actforge.InputError, match="Did you mean 'review'"):
        read_texts(records, "reveiw")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}], "id": "a"},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
        {"instruction": "Why?", "input": "", "output": "So."},
        {"prompt": "Why?", "completion": "So."},
    ],
)
def test_chat_and_instruction_records_include_all_fields(record):
    assert read_texts(write_file("a.jsonl", json.dumps(record))) == [("Why?\nSo.",)]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("id,text\n1,one, two\n", "utf-8", "line 2, has 3 fields"),
        ('id,text\n1,"one\n2,two\n', "utf-8", "misplaced quote"),
        ("text,text\na,b\n", "utf-8", "two columns"),
        ("text\ncafé au lait\n", "cp1252", "not UTF-8"),
    ],
)
def test_malformed_csv_is_rejected(content, encoding, message):
    with pytest.raises(actforge.InputError, match=message):
        read_texts(write_file("a.csv", content, encoding))


@settings(max_examples=20)
@given(st.lists(st.integers(1, 2500), min_size=1, max_size=9))
def test_long_line_is_split_at_word_boundaries_without_loss(lengths):
    line = " ".join("x" * length for length in lengths)
    chunks = [entry.texts[0] for entry in text.read_lines(pathlib.Path(write_file("a.txt", line)))]
    assert "".join(chunks).replace(" ", "") == line.replace(" ", "")
    assert max(map(len, chunks)) <= 2000
    assert max(lengths) >= 2000 or " ".join(chunks) == line


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_tensor_files_load_without_executing_code(name):
    x, loader = torch.randn(5, 3).bfloat16(), SampleLoader(create_layout("x", "float32", 3))
    (torch.save if name == "a.pt" else safetensors.torch.save_file)({"x": x}, name)
    assert loader.load(name).read_batch(range(5))["x"].tolist() == x.tolist()
    torch.save(RecordingTokenizer(), name)
    with pytest.raises(actforge.InputError, match="not a file of plain tensors"):
        loader.load(name)


def test_alpha_is_composited_on_white_and_skipped_files_are_reported():
    (directory := pathlib.Path("photos")).mkdir()
    write_file("photos/a.HEIC", "")
    loader = SampleLoader(create_layout("x", "float32", 1, 2, 3), np.array)
    with pytest.raises(actforge.InputError, match=r"1 \.heic, such as a\.HEIC"):
        loader.load(directory)
    Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]]])).save(directory / "ink.png")
    assert loader.load(directory).read_batch([0])["x"].tolist() == [[[[255] * 3, [0] * 3]]]


@pytest.mark.parametrize("title", ["Reviews,,\n", "Reviews,,\nMarch,,\n,,\n"])
def test_title_rows_before_the_header_are_skipped(title):
    content = "id,Text,Label\n" + "".join(f"{index},a film of note,1.0\n" for index in range(3))
    assert (
        read_texts(write_file("a.csv", title + content))
        == read_texts(write_file("b.csv", content))
        == [("a film of note",)] * 3
    )


@pytest.mark.parametrize(("value", "expected"), [("1.0", ["1"]), (2.0, [2]), ("v1.0", ["v1.0"]), (0.5, None)])
def test_label_key_is_case_insensitive_and_integral_floats_are_accepted(value, expected):
    record = {"Text": "a", "Label": value}
    assert arrays.parse_labels(record[arrays.find_label_key(record, None, "a.csv")], 1) == expected
