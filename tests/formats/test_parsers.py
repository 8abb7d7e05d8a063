"""Damaged and hostile files: our errors only, no code run, nothing read outside the folder."""

import json
import pickle
import struct
import sys
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cloudckpt
from cloudckpt import CorruptCheckpointError, UnknownFormatError
from tests.fuzz.targets import TARGETS, parse, repair_ocdbt, zipped
from tests.samples import plain
from tests.samples.kit import sample, write
from tests.support import MIB


def mutations(seed):
    at = st.integers(0, len(seed) - 1)
    odd = st.sampled_from([b"\xff" * 8, bytes(8), b"-1", b"null", b"1e999", b"[]", b"9" * 12])
    edit = st.tuples(at, st.binary(min_size=1, max_size=4) | odd, st.booleans())

    def edited(edits):
        data = bytearray(seed)
        for start, new, inserted in edits:
            data[start : start + (0 if inserted else len(new))] = new
        return bytes(data)

    return at.map(lambda end: seed[:end]) | st.lists(edit, min_size=1, max_size=3).map(edited)


def look(path):
    """Everything that the library can tell, or None where it raises one of its own errors."""
    try:
        info = cloudckpt.inspect(path)
        with warnings.catch_warnings(action="ignore"):
            return info, dict(info.tensors), cloudckpt.verify(path)
    except (UnknownFormatError, CorruptCheckpointError) as error:
        assert str(path) in str(error)
        return None


def cases_of(target):
    cases = TARGETS[target].cases()
    if not cases:
        pytest.skip("the libraries that write its samples are not installed")
    return cases


@pytest.mark.parametrize("target", TARGETS)
def test_the_fuzzer_starts_from_inputs_that_pass_every_check(target):
    for case in cases_of(target):
        assert parse(case.sample, case.files_with(case.seed)), case.sample


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_mutations_give_our_errors_only(target):
    cases = cases_of(target)

    @given(st.data())
    def check(data):
        case = cases[data.draw(st.integers(0, len(cases) - 1))]
        with tempfile.TemporaryDirectory() as root:
            write(root, case.files_with(data.draw(mutations(case.seed))))
            if outcome := look(Path(root, case.sample)):
                info, tensors, verified = outcome
                assert info.complete and verified.format == info.format
                assert all(min(t.shape, default=0) >= 0 and t.bytes >= 0 for t in tensors.values())

    check()


def with_one_value_replaced(tree):
    yield from [None, -1, 0, 1 << 70, 0.5, "", "<U9", [], [0, 0], [[]], {}]
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            for value in with_one_value_replaced(tree[key]):
                changed = tree.copy()
                changed[key] = value
                yield changed


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("zarr2", "w/.zarray"),
        ("zarr2", "_METADATA"),
        ("zarr3_sharded", "zarr.json"),
        ("safetensors_shards", "index.json"),
        ("json_only/3", "_CHECKPOINT_METADATA"),
    ],
)
def test_json_of_the_wrong_shape_gives_our_errors_only(name, end, tmp_path):
    """Mutated bytes are seldom still JSON, so they do not get this far."""
    made = sample(name)
    write(tmp_path, files := made.files())
    file = next(each for each in files if each.endswith(end))
    refused = 0
    for tree in with_one_value_replaced(json.loads(files[file])):
        (tmp_path / file).write_text(json.dumps(tree))
        refused += look(tmp_path / made.path.name) is None
    assert refused


@pytest.mark.parametrize(
    "descr",
    ["'f4,,'", "()", "('f4', -1)", "[('a', 'f4', 10**30)]", "[()]", "{[]}", "'V99999999999'"],
)
def test_an_impossible_npy_dtype_is_refused(descr, tmp_path):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': (1,)}}\n".encode()
    npy = b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header
    write(tmp_path, {"x": zipped({"a.npy": npy})})
    with pytest.raises(CorruptCheckpointError, match="member 'a.npy'"):
        cloudckpt.verify(tmp_path / "x")


@pytest.mark.parametrize("name", ["state.pt", "legacy.pt", "model.safetensors", "files.sds"])
def test_no_truncation_looks_complete(name, tmp_path):
    data, path = sample(name).path.read_bytes(), tmp_path / name
    for end in [*range(0, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:end])
        assert look(path) is None


def torch_file(body, compression=zipfile.ZIP_STORED):
    return {"x": zipped({"x/data.pkl": b"\x80\x02" + body + b"."}, compression)}


def doubling(levels):
    value = []
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps(value, 2)[2:-1]


def with_header(text):
    return {"x": struct.pack("<Q", len(text)) + text}


def long_names():
    array = b"\xc7\x0b\x01\x93\x90\xa5uint8\xc4\x01\x00"
    key = b"\xda\xff\xff" + b"k" * 0xFFFF
    return {"x": b"\x82\xa1a" + array + key + b"\xdc\xff\xff" + array * 0xFFFF}


def ocdbt(body):
    node = repair_ocdbt(b"\x0c\xdb\x3a\x2a" + bytes(8) + b"\0\0" + bytes(21) + body + bytes(4))
    return {"x/manifest.ocdbt": node, "x/_METADATA": b'{"tree_metadata": {}}'}


def many_chunks():
    files = {"x/" + name.partition("/")[2]: data for name, data in sample("zarr2").files().items()}
    metadata = json.loads(files["x/w/.zarray"]) | {"shape": [10**9, 10**9], "fill_value": 0}
    return files | {"x/w/.zarray": json.dumps(metadata).encode()}


OVER_A_LIMIT = {
    "objects that its pickle expands to": lambda: torch_file(doubling(60)),
    "nesting of its containers": lambda: torch_file(b")" + b"\x85" * 100_000),
    "nesting of its pickle": lambda: torch_file(b"(" * 200_000),
    "length of a line": lambda: torch_file(b"c" + b"a" * 2 * MIB),
    "its pickle inflates to": lambda: torch_file(b"}" * 20 * MIB, zipfile.ZIP_DEFLATED),
    "nesting of its header": lambda: with_header(b'{"a":' + b"[" * 100_000),
    "nesting of its msgpack": lambda: {"x": b"\x81\xa1a" * 1000},
    "size of its names": long_names,
    "entries in an OCDBT node": lambda: ocdbt(plain.varint(1 << 40)),
    "count of chunks": many_chunks,
}


@pytest.mark.parametrize("limit", OVER_A_LIMIT)
def test_a_limit_gives_a_clear_refusal(limit, tmp_path):
    write(tmp_path, OVER_A_LIMIT[limit]())
    with pytest.raises(CorruptCheckpointError, match=f"Refusing .*{limit}.* above the limit of"):
        cloudckpt.verify(tmp_path / "x")


def test_a_huge_header_is_refused(tmp_path):
    with open(tmp_path / "x", "wb") as file:
        file.write(struct.pack("<Q", 1 << 30) + b'{"')
        file.truncate(2 << 30)
    with pytest.raises(CorruptCheckpointError, match="header is above the limit of 100,000,000"):
        cloudckpt.inspect(tmp_path / "x")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"Nr\xff\xff\xff\xff", "impossible memo index"),
        (b"Np99999999999999\n", "impossible memo index"),
        (b"\x8e" + b"\xff" * 8, "ends too early"),
        (b"h\x05", "cannot be parsed"),
    ],
)
def test_a_pickle_cannot_ask_for_memory(body, words, tmp_path):
    write(tmp_path, torch_file(body))
    with pytest.raises(CorruptCheckpointError, match=words):
        dict(cloudckpt.inspect(tmp_path / "x").tensors)


def test_a_member_cannot_inflate_beyond_its_size(tmp_path):
    data = bytearray(zipped({"a.npy": bytes(20 * MIB)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 1000)
    write(tmp_path, {"x": data})
    with pytest.raises(CorruptCheckpointError, match="'a.npy' is longer than the directory says"):
        cloudckpt.verify(tmp_path / "x")


def test_members_cannot_share_their_bytes(tmp_path):
    data = bytearray(zipped({"a.npy": bytes(100), "b.npy": bytes(100)}))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 42, 0)
    write(tmp_path, {"x": data})
    assert "is impossible" in cloudckpt.inspect(tmp_path / "x").problem


def test_bytes_after_a_deflate_stream_end_the_member(tmp_path):
    content = b"\x80\x02N." + bytes(2 * MIB - 5)
    data = bytearray(zipped({"x/data.pkl": b"N.", "x/more": zlib.compress(content)[2:]}))
    entry = data.rindex(b"PK\1\2")
    struct.pack_into("<H", data, entry + 10, zipfile.ZIP_DEFLATED)
    struct.pack_into("<I", data, entry + 16, zlib.crc32(content))
    struct.pack_into("<I", data, entry + 24, len(content))
    write(tmp_path, {"x": data})
    assert cloudckpt.verify(tmp_path / "x").checksums == ("zip CRC-32",)


@pytest.mark.parametrize("structure", [b"TREE", b"HEAP"])
def test_a_loop_in_hdf5_is_refused(structure, tmp_path):
    data = bytearray(sample("model.weights.h5").path.read_bytes())
    at = data.rindex(structure)
    if structure == b"TREE":
        struct.pack_into("<Q", data, at + 16, at)
    else:
        free, start = struct.unpack_from("<QQ", data, at + 16)
        struct.pack_into("<Q", data, start + free, free)
    write(tmp_path, {"x": data})
    with pytest.raises(CorruptCheckpointError, match="runs in a circle"):
        cloudckpt.verify(tmp_path / "x")


@pytest.mark.parametrize("container", ["zip", "legacy", "dcp", "npz"])
def test_a_pickle_neither_runs_nor_imports(container, tmp_path, monkeypatch):
    write(tmp_path, {"bait.py": b"def call(): pass"})
    monkeypatch.syspath_prepend(tmp_path)
    body = b"(cbait\ncall\n)Rcos\nmkdir\n(V%s\ntRl." % bytes(tmp_path / "ran")
    magic = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
    header = b"{'descr': '|O', 'fortran_order': False, 'shape': ()}\n"
    npy = b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + body
    files = {
        "zip": {"x": zipped({"x/data.pkl": body})},
        "legacy": {"x": magic + body * 3 + b"]."},
        "dcp": {"x/.metadata": body},
        "npz": {"x": zipped({"a.npy": npy})},
    }
    write(tmp_path, files[container])
    assert (look(tmp_path / "x") is None) == (container == "dcp")
    assert "bait" not in sys.modules
    assert not (tmp_path / "ran").exists()


def test_dcp_paths_stay_in_the_folder(tmp_path):
    files = sample("dcp").files()
    metadata = files["dcp/.metadata"].replace(b"__0_0.distcp", b"../xx.distcp")
    write(tmp_path, files | {"dcp/.metadata": metadata, "xx.distcp": files["dcp/__0_0.distcp"]})
    assert cloudckpt.inspect(tmp_path / "dcp").problem == "'../xx.distcp' is missing"


@pytest.mark.parametrize("absolute", [False, True])
def test_a_weight_map_stays_in_the_folder(absolute, tmp_path):
    name = str(tmp_path / "outside") if absolute else "../outside"
    index = json.dumps({"weight_map": {"0.bias": name}}).encode()
    outside = sample("model.safetensors").path.read_bytes()
    write(tmp_path, {"x/model.safetensors.index.json": index, "outside": outside})
    assert cloudckpt.inspect(tmp_path / "x").problem == f"{name!r} is missing"


def test_ocdbt_paths_stay_in_the_folder(tmp_path):
    files = b"\1\x0a\0../outside"
    version = b"\1\1\0\0\0\4"
    write(tmp_path, ocdbt(files + version) | {"outside": b"node"})
    assert cloudckpt.inspect(tmp_path / "x").problem == "'../outside' is missing"


@pytest.mark.parametrize("path", ["../outside", "{root}/outside", "file://{root}/outside/", ".."])
def test_a_tensorstore_spec_stays_in_the_folder(path, tmp_path):
    metadata = sample("zarr2").files()["zarr2/w/.zarray"]
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": path.format(root=tmp_path)}}
    outside = {"outside/.zarray": metadata, ".zarray": metadata}
    write(tmp_path, {"x/checkpoint": plain.t5x_file(w=spec)} | outside)
    assert "is missing" in cloudckpt.inspect(tmp_path / "x").problem
