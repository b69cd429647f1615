import gzip
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bundle_runner.formats import records
from bundler import BundleError
from bundler.contents.reader import BundleFile, parse_and_validate
from bundler.report.diff import compare
from bundler.report.document import document_of
from bundler.report.page import page_of
from bundler.report.sbom import sbom_of
from bundler.report.text import overview


@pytest.fixture
def sound(user):
    return user.copy("branches").build(output="sound.tar.gz").path


def contents(path):
    with tarfile.open(path) as archive:
        return [(member, archive.extractfile(member).read()) for member in archive]


def packed(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for member, data in members:
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def entry(name, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "/etc/passwd" * (kind != tarfile.REGTYPE)
    return member, b""


def resealed(fields):
    return records.encode({**fields, "id": records.identify({**fields, "id": ""})})


def with_manifest(change, seal=resealed):
    def damage(path):
        (header, data), *rest = contents(path)
        fields = json.loads(data)
        change(fields)
        return packed([(header, seal(fields)), *rest])

    return damage


def claiming(size, kind):
    header = tarfile.TarInfo("manifest.json")
    header.size, header.type = size, kind
    return lambda path: gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(4096))


DAMAGES = {
    "empty": (lambda path: b"", "it is empty"),
    "foreign": (lambda path: b"PK\3\4 a zip file", "no gzipped tar"),
    "another tar": (lambda path: packed([entry("README")]), "first member"),
    "truncated": (lambda path: path.read_bytes()[:-3000], "cut short"),
    "no trailer": (lambda path: path.read_bytes()[:-4], "cut short"),
    "altered": (
        lambda p: packed(
            [(m, d.replace(b"posix", b"POSIX") if "src" in m.name else d) for m, d in contents(p)]
        ),
        "was altered",
    ),
    "missing": (lambda path: packed(contents(path)[:-1]), "is missing"),
    "unlisted": (lambda path: packed([*contents(path), entry("src/extra.py")]), "does not list"),
    "duplicated": (lambda path: packed([*contents(path), contents(path)[-1]]), "twice"),
    "second manifest": (lambda path: packed([*contents(path), contents(path)[0]]), "twice"),
    "symlink": (lambda path: packed([*contents(path), entry("src/x", tarfile.SYMTYPE)]), "a link"),
    "hard link": (
        lambda path: packed([*contents(path), entry("src/x", tarfile.LNKTYPE)]),
        "a link",
    ),
    "absolute": (lambda path: packed([*contents(path), entry("/tmp/x")]), "outside"),
    "climbing": (lambda path: packed([*contents(path), entry("src/../../x")]), "outside"),
    "appended": (lambda path: path.read_bytes() + packed([entry("late")]), "follows"),
    "newer": (with_manifest(lambda m: m.update(format=99)), "upgrade function-bundler"),
    "edited manifest": (
        with_manifest(lambda m: m.update(python="3.9"), records.encode),
        "id does not match",
    ),
    "climbing place": (with_manifest(lambda m: m["sources"][0].update(place="../x")), "outside"),
    "climbing hash": (
        with_manifest(lambda m: m["files"][-1].update(sha256="../x")),
        "no valid size",
    ),
    "option as a pin": (
        with_manifest(lambda m: m["runtime"]["always"][0].update(version="1\n-e .")),
        "not a pin",
    ),
    "hidden pin": (with_manifest(lambda m: m.update(requirements=[])), "differs"),
    "huge": (with_manifest(lambda m: m["files"][-1].update(size=1 << 50)), "the limit"),
    "many": (with_manifest(lambda m: m.update(files=m["files"][:1] * 200_001)), "the limit"),
    "huge manifest": (claiming(1 << 32, tarfile.REGTYPE), "the limit"),
    "renamed by a global header": (
        lambda path: gzip.compress(
            tarfile.TarInfo.create_pax_global_header({"path": "manifest.json"})
            + gzip.decompress(path.read_bytes())
        ),
        "twice",
    ),
    "huge header": (claiming(1 << 32, tarfile.GNUTYPE_LONGNAME), "far too large"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_is_refused_by_name(sound, name):
    damage, expected = DAMAGES[name]
    sound.write_bytes(damage(sound))
    with pytest.raises(BundleError) as caught:
        BundleFile.open(sound).verify()
    assert expected in str(caught.value)


def test_members_are_read_in_any_order_and_with_any_headers(user):
    """The files are large enough to be unpacked in several pieces."""
    names = [f"data/{number}{'é' * (number % 7 == 0)}" for number in range(600)]
    user.write({name: name * 2000 for name in (*names, "data/" + "long" * 40)})
    built = user.write({"main.py": "def run(): pass"}).build(include=("data",), output="b.tar.gz")
    manifest, *rest = contents(built.path)
    expected = {member.name: data for member, data in rest}
    for member, _ in rest[::3]:
        member.mtime = 1
    for repacked in (built.path.read_bytes(), *(packed([manifest, *rest[::n]]) for n in (1, -1))):
        built.path.write_bytes(repacked)
        bundle = BundleFile.open(built.path)
        assert {m.path: b"".join(chunks) for m, chunks in bundle.checked_files()} == expected


@pytest.mark.own_root
def test_every_command_refuses_a_damaged_bundle_before_doing_anything(user, sound, tmp_path):
    sound.write_bytes(DAMAGES["altered"][0](sound))
    for command in (["inspect"], ["check"], ["run"], ["diff", sound]):
        assert "not a sound bundle" in user.refused(*command, sound)
    assert not (tmp_path / "home/host").exists()


def test_inspect_reads_only_the_manifest_of_a_large_bundle(user):
    user.write({"main.py": "def run(): pass", "big.bin": bytes(40 << 20)})
    path = user.build(include=("big.bin",), output="b.tar.gz").path
    path.write_bytes(path.read_bytes()[:60_000])
    assert "only the manifest was read" in user.bundle("inspect", path).stderr
    assert "cut short" in user.refused("check", path)


@pytest.fixture
def uncompressed(sound):
    """Tests that read a bundle hundreds of times would spend most of their time in zlib."""
    file = sound.with_name("uncompressed.tar.gz")
    file.write_bytes(gzip.compress(gzip.decompress(sound.read_bytes()), 0))
    return file


@settings(max_examples=400)
@given(data=st.data())
def test_no_mutation_of_the_archive_gets_past_or_crashes_the_reader(uncompressed, data):
    sound = uncompressed
    tar = bytearray(gzip.decompress(sound.read_bytes()))
    with tarfile.open(sound) as archive:
        start = data.draw(st.sampled_from([member.offset for member in archive]))
    for offset, value in data.draw(
        st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)), min_size=1, max_size=4)
    ):
        tar[start + offset] = value
    if data.draw(st.booleans()):  # With a right checksum, the header gets further.
        header = tar[start : start + 148] + b" " * 8 + tar[start + 156 : start + 512]
        tar[start + 148 : start + 156] = b"%06o\0 " % sum(header)
    mutant = sound.with_name("mutant.tar.gz")
    mutant.write_bytes(gzip.compress(tar, 0))
    try:
        BundleFile.open(mutant).verify()
    except BundleError:
        return
    assert [(m.name, d) for m, d in contents(mutant)] == [(m.name, d) for m, d in contents(sound)]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=600)
@given(data=st.data())
def test_any_manifest_is_refused_or_can_be_shown(uncompressed, data):
    sound = uncompressed
    fields = holder = json.loads(contents(sound)[0][1])
    while True:
        key = data.draw(
            st.sampled_from(sorted(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (
            isinstance(holder[key], (dict, list)) and holder[key] and data.draw(st.integers(0, 4))
        ):
            break
        holder = holder[key]
    holder[key] = data.draw(st.text(max_size=8) | JSON)
    try:
        manifest = parse_and_validate(resealed(fields))
    except BundleError:
        return
    document = document_of(manifest)
    assert overview(document).replace("\n", "").isprintable()
    assert page_of(document).count("</script>") == 2
    assert sbom_of(manifest)["components"]
    assert compare(document, document).same
