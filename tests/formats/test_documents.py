import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.documents import MAX_FILE_BYTES, read_document

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)
)


def read_content(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_document(path)


def test_yaml_scalars_follow_version_1_2(tmp_path):
    text = "lr: 1e-6\nmode: off\nlayers: 29:32\nzero: 032\nday: 2026-01-01\nnone:\nf: !!float 1"
    assert read_content(tmp_path, "a.yaml", text) == {
        "lr": 1e-6,
        "mode": "off",
        "layers": "29:32",
        "zero": "032",
        "day": "2026-01-01",
        "none": None,
        "f": 1.0,
    }


def test_yaml_merge_keys_and_equal_duplicates(tmp_path):
    text = "base: &base {a: 1, b: 2}\nrun: {<<: *base, b: 3}\nc: 1\nc: 1\n--d: 1\n--d: 2"
    document = read_content(tmp_path, "a.yaml", text)
    assert (document["run"], document["c"], document["--d"]) == ({"a": 1, "b": 3}, 1, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.yaml", "a.JSON"])
def test_crlf_and_byte_order_marks(tmp_path, name, encoding):
    assert read_content(tmp_path, name, '{\r\n"é": 1\r\n}\r\n'.encode(encoding)) == {"é": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "a: 1\nb: 2\na: 3", "'a' is given twice, on lines 1 and 3"),
        ("a.json", '{"a": 1, "a": 2}', "'a' is given twice"),
        ("a.yaml", "a:\n\tb: 1", "line 2.*spaces, not tabs"),
        ("a.json", '{"a": 1,\n}', "line .*remove the comma"),
        ("a.json", '{\n// size\n"a": 1}', "line 2.*remove the comment"),
        ("a.json", "{'a': None}", "double quotes, true, false and null"),
        ("a.yaml", "```yaml\na: 1\n```", "line 1.*Markdown fence"),
        ("a.yaml", "a:\N{NO-BREAK SPACE}1\nb: 2", "non-breaking space"),
        ("a.yaml", "a: 1\n---\nb: 1", "2 documents"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "tag .* is not supported"),
        ("a.yaml", "a: !!float ''", "tag .* is not supported"),
        ("a.yaml", "? [a]\n: 1", "unhashable"),
        ("a.json", "", "is empty"),
        ("a.yaml", "# nothing", "contains no keys"),
        ("a.json", "[1]", "contains no keys"),
        ("a.yaml", b"a: caf\xe9 au lait", "Save it as UTF-8"),
        ("a.json", b'{"a": "caf\xe9"}', "Save it as UTF-8"),
        pytest.param("a.yaml", ALIAS_BOMB, "once aliases are expanded", id="aliases"),
        pytest.param("a.yaml", f"a: &a {'x' * 99_999}\nb: [{'*a,' * 99}]", "aliases", id="text"),
        ("a.yaml", "a: &a [*a]", "once aliases are expanded"),
        pytest.param("a.yaml", "a:\n" + "- " * 40 + "x", "nested more than 32", id="deep-yaml"),
        pytest.param("a.json", "[" * 100_000, "nested more than 32", id="deep-json"),
        pytest.param("a.json", " " * (MAX_FILE_BYTES + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, content, message):
    with pytest.raises(KVPipeError, match=message):
        read_content(tmp_path, name, content)
