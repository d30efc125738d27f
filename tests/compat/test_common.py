import http.server
import io
import sys
import tarfile
import threading
from functools import partial
from pathlib import Path

import pytest

from sedna_like.compat.common.class_factory import ClassFactory, ClassType
from sedna_like.compat.common.config import Context
from sedna_like.compat.common.file_ops import FileOps
from sedna_like.compat.datasources import CSVDataParse, TxtDataParse
from sedna_like.errors import InputError, SednaLikeError


@pytest.mark.parametrize(
    "statement",
    [
        "from sedna_like.compat.core.lifelong_learning import LifelongLearning",
        "from sedna_like.compat.core.federated_learning import FederatedLearningV2",
        "from sedna_like.compat.algorithms.aggregation import MistNet",
        "from sedna_like.compat.datasources import JSONDataParse",
        "import sedna_like.compat.algorithms.client_choose",
    ],
)
def test_a_name_that_is_not_offered_points_to_the_guide(statement):
    with pytest.raises(ImportError, match=r"does not offer sedna\..* docs/reference/sedna.md"):
        exec(statement)


def test_an_attribute_that_is_not_offered_does_so_too():
    from sedna_like.compat import datasources

    with pytest.raises(AttributeError, match=r"docs/reference/sedna\.md"):
        _ = datasources.JSONDataParse


@pytest.mark.parametrize(
    ("name", "content"),
    [('{"a": 1}', ""), ("p.json", '{"a": 1}'), ("p.yaml", "a: 1"), ("p.py", "a = 1")],
)
def test_the_configuration_is_read_at_import(start, tmp_path, name, content):
    if content:
        (tmp_path / name).write_text(content)
    code = (
        "from sedna_like.compat.common.config import BaseConfig as B; "
        "print(B() is B(), B.model_url, B().job_name, B().get('no', 5), B.model_name, B.parameter)"
    )
    output = start(sys.executable, "-c", code, env={"MODEL_URL": "/m", "PARAMETERS": name}).wait()
    assert output == "True /m sedna 5 None {'a': 1}\n"


def test_the_context_is_read_live(env):
    assert Context.get_algorithm_from_api("HEM") == {}
    env(EPOCHS=2, rate="", HEM_NAME="IBT")
    env(HEM_PARAMETERS='[{"key": "a", "value": "1"}, {"key": "b", "value": "2"}]')
    assert (Context.get_parameters("epochs"), Context.get_parameters("rate", 3)) == ("2", 3)
    chosen = Context.get_algorithm_from_api("HEM", b=5)
    assert chosen == {"method": "IBT", "param": {"a": "1", "b": 5}}
    env(HEM_PARAMETERS="{a}")
    with pytest.raises(InputError, match="Write JSON"):
        Context.get_algorithm_from_api("HEM")


def test_registering_again_replaces():
    for kind in (int, float):
        assert ClassFactory.register(alias="number")(kind) is kind
    assert ClassFactory.get_cls(ClassType.GENERAL, "number") is float
    assert not ClassFactory.is_exists(ClassType.GENERAL, "other")
    with pytest.raises(ValueError, match="registered as 'other'"):
        ClassFactory.get_cls(ClassType.GENERAL, "other")


def write(files):
    for name, text in files.items():
        FileOps.make_base_dir(name)
        Path(name).write_text(text)


def contents(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in found}


def test_files_and_folders_go_up_and_come_down(env, location):
    write({"m1/a": "a", "m1/deep/b": "b", "m10/c": "c", "one.txt": "1"})
    for name in ("m1", "m10", "one.txt"):
        assert FileOps.upload(name, FileOps.join_path(location, f"/{name}")) == f"{location}/{name}"
        assert not FileOps.exists(name)
    assert contents(FileOps.download(f"{location}/m1", "back")) == {"a": "a", "deep/b": "b"}
    assert FileOps.get_file_hash(FileOps.download(f"{location}/one.txt", "back")) == (
        "c4ca4238a0b923820dcc509a6f75849b"
    )
    FileOps.upload("back", f"{location}/all.tar.gz", tar=True, clean=False)
    assert contents(FileOps.download(f"{location}/all.tar.gz", "all.tar.gz", True)) == contents(
        "back"
    )
    with pytest.raises(RuntimeError, match="There is nothing at"):
        FileOps.download(f"{location}/m", "nothing")


def test_the_only_copy_is_never_deleted(env):
    write({"d/a": "a"})
    for target in ("d/a", "d", f"file://{Path('d/a').absolute()}"):
        FileOps.upload("d/a", target)
    with pytest.raises(InputError, match="gs://"):
        FileOps.upload("d/a", "gs://bucket/a")
    FileOps.delete("")
    FileOps.clean_folder(["", None])
    assert contents(".") == {"d/a": "a"}
    FileOps.clean_folder("d")
    assert (FileOps.exists("d"), contents(".")) == (True, {})


def test_the_web_is_read(env, tmp_path):
    write({"a.txt": "a"})
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert Path(FileOps.download(f"{url}/a.txt", "in/b.txt")).read_text() == "a"
        with pytest.raises(SednaLikeError, match="404"):
            FileOps.download(f"{url}/absent", "in/c.txt")
        with pytest.raises(InputError, match="a pickle runs"):
            FileOps.load(f"{url}/a.txt")
        server.shutdown()
    assert contents("in") == {"b.txt": "a"}


def test_an_archive_cannot_write_outside_its_folder(env):
    with tarfile.open("a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    with pytest.raises(InputError, match="Cannot unpack"):
        FileOps.download("a.tar", "in/a.tar", unzip=True)
    assert not Path("in/escaped").exists()


def test_a_python_that_cannot_unpack_a_tar_safely_says_so(env, monkeypatch):
    with tarfile.open("a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("inside"), io.BytesIO())
    monkeypatch.delattr(tarfile, "data_filter")
    with pytest.raises(InputError, match=r"Use Python 3\.11\.4"):
        FileOps.download("a.tar", "in/a.tar", unzip=True)


def test_an_object_is_dumped_and_loaded(env):
    assert FileOps.load(FileOps.dump({"a": 1}, "out/a.pkl")) == {"a": 1}


def test_text_data(env):
    write({"a.txt": "a.jpg 1\n\nb.jpg\n", "all.txt": "a.jpg 1\n\nb.jpg 0", "none.txt": "a\nb"})
    data = TxtDataParse("train")
    with pytest.raises(InputError, match=r"Line 3 of a\.txt has no label"):
        data.parse("a.txt")
    data.parse("none.txt")
    assert data.y.tolist() == [0, 0]
    data.parse("all.txt")
    assert (data.x.tolist(), data.y.tolist(), len(data)) == (["a.jpg", "b.jpg"], ["1", "0"], 2)
    data.parse("a.txt", use_raw=True)
    assert (data.x.tolist(), data.y.size) == ([["a.jpg", "1"], ["b.jpg"]], 0)
    data = TxtDataParse("test", func=lambda line: ([len(line)], 1))
    data.parse("a.txt")
    assert (data.x.tolist(), data.y.size) == ([[7], [5]], 0)


@pytest.mark.parametrize("parser", [TxtDataParse, CSVDataParse])
def test_a_missing_data_file_is_an_error(env, parser):
    write({"may.csv": "a\n1\n"})
    with pytest.raises(ValueError, match=r"no data file june\.csv"):
        parser("train").parse("may.csv", "june.csv")
    with pytest.raises(ValueError, match="no data file None"):
        parser("train").parse("may.csv", None)
    optional = parser("eval")
    optional.parse(None)
    assert len(optional) == 0


def test_csv_data(env):
    write({"a.csv": "a;b;y\n1;2;cat\n"})
    data = CSVDataParse("train", func=lambda table: table.assign(a=table.a * 10))
    data.parse("a.csv", {"a": 3, "b": 4, "y": "dog"}, label="y", usecols="a,y", sep=";")
    assert (data.x.to_dict("list"), data.y.tolist()) == ({"a": [10, 30]}, ["cat", "dog"])
    data.parse("a.csv", sep=";")
    assert (list(data.x), len(data.y)) == (["a", "b", "y"], 0)
    with pytest.raises(InputError, match="no column 'z'"):
        data.parse("a.csv", label="z", sep=";")


def test_usecols_need_not_name_the_label(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,y\n1,2,3\n")
    data = CSVDataParse("train")
    data.parse(tmp_path / "a.csv", label="y", usecols="b")
    assert (data.x.to_dict("list"), data.y.tolist()) == ({"b": [2]}, [3])
