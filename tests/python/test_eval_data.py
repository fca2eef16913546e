"""Where `nybble eval` finds its data, and how it reads it."""

import csv
import io
import json
import sys
from decimal import Decimal

import pyarrow.parquet
import pytest
import tokenizers

from command_line import refusal, succeed
from mock_hub import hub_in_use
from nybble import Error
from nybble._eval.gsm8k import Problem, read_problems
from nybble._eval.passages import cut_passages, read_corpus
from nybble._eval.sources import find_file, training_source
from nybble._text.tokenizer import Tokenizer
from text_files import write_byte_tokenizer

ROWS = [
    {"question": 'Zoë has 2, "or so"; and\u2028gets 3?', "answer": "2 + 3 = 5\n#### 5"},
    {"question": "What is 600 twice?", "answer": "#### 1,200"},
]
PROBLEMS = [
    Problem(row["question"], row["answer"], Decimal(answer))
    for row, answer in zip(ROWS, (5, 1200), strict=True)
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter, header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS), ["", ""]])
    return text.getvalue()


def write_as_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


SAVED_FORMS = {
    "plain.jsonl": LINES.encode(),
    "windows.JSONL": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "lines.json": LINES.rstrip().encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "excel.csv": table(",", ["Question", " Answer"]).encode("utf-8-sig"),
    "european.csv": table(";").encode(),
    "titled.csv": ("sep=;\r\nMy problems, 2 in all;\r\n\r\n" + table(";")).encode(),
    "tabs.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_gives_the_same_problems(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FORMS[name])
    assert read_problems(tmp_path / name) == PROBLEMS


def test_parquet_needs_pyarrow(tmp_path, monkeypatch):
    path = write_as_parquet(tmp_path / "test.parquet", ROWS)
    assert read_problems(path) == PROBLEMS
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(Error, match="pip install pyarrow"):
        read_problems(path)


def test_an_answer_may_be_a_bare_number(tmp_path):
    (tmp_path / "test.jsonl").write_text('{"question": "Half of -5?", "answer": -2.5}')
    assert read_problems(tmp_path / "test.jsonl")[0].answer == Decimal("-2.5")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "has no records"),
        ("a.jsonl", LINES + '{"question": "cut', "not valid JSON.*line 3"),
        ("a.jsonl", LINES + '\n{"problem": "?"}', "line 4 has no field 'question', only 'problem'"),
        ("a.jsonl", '{"question": "?", "answer": "3 or 4"}', "line 1: the answer must be a number"),
        ("a.jsonl", '{"question": "?", "answer": "#### 1,5"}', "the answer must be a number"),
        ("a.jsonl", '{"question": null, "answer": 1}', "empty question"),
        ("a.json", '[{"question": ["?"], "answer": 1}]', "record 1: 'question' must be text, not list"),
        ("a.json", "[1]", "must be an object"),
        ("a.csv", "question,answer\nOne, or two?,1\n", "line 2 has more cells"),
        ("a.csv", 'question,answer\n"Open,1\n', "not valid CSV"),
        ("a.csv", "One?,1\n", "no header with a column named 'question'"),
        ("a.parquet", "Not Parquet at all", "cannot read .* as Parquet"),
        ("a.xlsx", "", "must end in one of"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(Error, match=message):
        read_problems(tmp_path / name)


def test_the_published_test_set(shared_dir):
    if not (shared_dir / "gsm8k").is_dir():
        pytest.skip("NYBBLE_SHARED_DIR has no gsm8k folder")
    answers = [problem.answer for problem in read_problems(find_file(str(shared_dir / "gsm8k"), "test"))]
    assert (len(answers), answers[:3], min(answers)) == (1319, [18, 3, 70000], -10)


def test_splits_are_found_by_name(tmp_path):
    test, train = tmp_path / "test.jsonl", tmp_path / "train.jsonl"
    test.touch()
    assert find_file(str(tmp_path), "test") == test
    assert training_source(str(test)) is None
    train.touch()
    assert training_source(str(test)) == str(train)
    assert training_source(str(train)) is None
    (tmp_path / "test.csv").touch()
    with pytest.raises(Error, match=r"has test\.csv, test\.jsonl: name the file"):
        find_file(str(tmp_path), "test")
    with pytest.raises(Error, match="not a file, a folder or of the form hf://"):
        find_file("openai/gsm8k", "test")


def test_a_corpus_is_plain_text_or_fields(tmp_path):
    (tmp_path / "wiki.test.raw").write_bytes("One\r\nTwo".encode("utf-8-sig"))
    assert read_corpus(tmp_path / "wiki.test.raw", []) == "One\nTwo"
    records = write_as_parquet(
        tmp_path / "a.parquet", [{"title": "A", "text": "a"}, {"title": "B", "text": "b"}]
    )
    assert read_corpus(records, []) == "a\n\nb"
    assert read_corpus(records, ["Title", "text"]) == "A\na\n\nB\nb"
    with pytest.raises(Error, match="--field needs a file of records"):
        read_corpus(tmp_path / "wiki.test.raw", ["text"])


def test_text_comes_before_a_question(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Why?", "text": "Because"}')
    assert read_corpus(tmp_path / "a.jsonl", []) == "Because"


def test_a_folder_may_hold_plain_text(tmp_path):
    (tmp_path / "test.txt").touch()
    assert find_file(str(tmp_path), "test", takes_text=True) == tmp_path / "test.txt"


def test_passages_are_whole_and_consecutive(tmp_path):
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path))

    def cut(count, length):
        return [tokenizer.decode(passage) for passage in cut_passages("abcdefgh", tokenizer, count, length)]

    assert cut(2, 3) == ["abc", "def"]
    with pytest.warns(UserWarning, match="only 8 tokens"):
        assert (cut(5, 3), cut(5, 100)) == (["abc", "def"], ["abcdefgh"])
    with pytest.raises(Error, match="at least 2 tokens"):
        cut_passages("a", tokenizer, 1, 3)


def test_every_passage_opens_with_the_start_token(tmp_path):
    path = str(write_byte_tokenizer(tmp_path, ["<s>"]) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    backend.save(path)
    passages = cut_passages("abcd", Tokenizer(tmp_path), 2, 3)
    assert [backend.decode(passage, skip_special_tokens=False) for passage in passages] == ["<s>ab", "<s>cd"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "hub").mkdir()
    with hub_in_use(tmp_path / "hub", tmp_path, monkeypatch) as server:
        yield server


def test_gsm8k_comes_from_the_hub_and_then_from_the_cache(hub, chat_model):
    hub.dataset = "openai/gsm8k"
    files = [f"main/{split}-00000-of-00001.parquet" for split in ("test", "train")]
    for file, row in zip(files, ROWS, strict=True):
        write_as_parquet(hub.folder / file, [row])
    command = ("eval", "gsm8k", chat_model, "--num-shots", 1, "--max-tokens", 2, "--device", "cpu", "--json")
    for offline in "01":
        report = json.loads(succeed(*command, HF_HUB_OFFLINE=offline).stdout)
        assert (report["shots"], report["results"][0]["expected"]) == (1, "5")
    assert hub.downloads == files


def test_without_the_hub_the_option_for_a_file_is_named(hub, chat_model, tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES, encoding="utf-8")
    assert "--data can name" in refusal("eval", "perplexity", chat_model, HF_HUB_OFFLINE="1")
    message = refusal("eval", "gsm8k", chat_model, "--data", tmp_path / "a.jsonl", HF_HUB_OFFLINE="1")
    assert "--shot-data can name" in message


def test_perplexity_reads_a_revision_on_the_hub(hub, chat_model):
    (hub.folder / "story.txt").write_text("Once upon a time")
    command = ("eval", "perplexity", chat_model, "--device", "cpu", "--data")
    assert "1 x 16 tokens" in succeed(*command, "hf://datasets/owner/data@v1/story.txt").stdout
    assert "has no revision 'v2'" in refusal(*command, "hf://datasets/owner/data@v2/story.txt")
    assert refusal(*command, "hf://datasets/owner/data/other.txt").endswith("owner/data has no other.txt\n")
    assert "has no such dataset" in refusal(*command, "hf://datasets/owner/other/story.txt")
