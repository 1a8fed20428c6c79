import pytest

from raykorn.protocol.errors import BadInput
from raykorn.protocol.yamlfile import MAX_BYTES, Document, read_text

ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
DEEP_ALIASES = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 400))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "file.yaml"
    path.write_bytes(
        newline.join(["---", "# é", "a:   1  ", "", "b:", "  - x", "---", ""]).encode(encoding)
    )
    document = Document(read_text(path), "file.yaml")
    assert document.data == {"a": "1", "b": ["x"]}
    assert document.line(("b", 0)) == 6


def test_scalars_stay_as_they_were_typed():
    data = Document("[no, 010, 1:30, 1e3, 2026-01-01, '', null, 'null']", "x").data
    assert data == ["no", "010", "1:30", "1e3", "2026-01-01", "", None, "null"]


def test_anchors_and_merges_work():
    assert Document("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "x").data["b"] == {"x": "1", "y": "3"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "x:2: 'a' is already set on line 1"),
        ("a:\n\tb: 1", "x:2: a tab in the indentation"),
        ("a:\xa0x\n  b: 1", "x:1: a no-break space"),
        ("```yaml\na: 1\n```", "x:1: a Markdown code fence"),
        ("acl: *\n", r"x:1: a \* on its own must be quoted"),
        ("a: 1\n---\nb: 2", "x:3: a second document"),
        ("a: 1\nb: \0", "x:2: the character"),
        ("a: &a [*a]", "has no anchor before it"),
        ("? [a]\n: 1", "a key must be plain text"),
        (ALIAS_BOMB, "with aliases expanded"),
        (DEEP_ALIASES, "nested more than"),
        ("[" * 500_000, "x:1: .*nest"),
        ("#" * (MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_or_hostile_file_is_refused_with_its_line(text, message):
    with pytest.raises(BadInput, match=message):
        Document(text, "x")


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "latin.yaml").write_bytes(b"a: 1\nb: caf\xe9")
    for name, message in {
        "latin.yaml": ":2: .*UTF-8",
        "none": "No such file",
        ".": "directory",
    }.items():
        with pytest.raises(BadInput, match=message):
            read_text(tmp_path / name)
    with pytest.raises(BadInput, match="larger than"):
        read_text(tmp_path / "/dev/zero")
