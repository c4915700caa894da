"""Where a process's secret comes from, and the settings that must not be ignored."""

import multiprocessing
import os
import stat

import pytest

import meshkit
from meshkit.access import tokens
from meshkit.access.tokens import secret_of
from meshkit.settings import Settings


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setattr(tokens, "_HOST_FOLDERS", [tmp_path / "shared", tmp_path / "last"])
    return home


def secret(**keywords):
    return secret_of(Settings.load(keywords))


def private_file(path, content):
    path.write_bytes(content)
    path.chmod(0o600)
    return path


@pytest.mark.parametrize("count", [16, pytest.param(300, marks=pytest.mark.heavy)])
def test_processes_that_make_the_secret_at_once_all_get_the_same(home, count):
    context = multiprocessing.get_context("fork")
    start, keys = context.Barrier(count), context.SimpleQueue()
    processes = [context.Process(target=lambda: (start.wait(60), keys.put(secret().key))) for _ in range(count)]
    for process in processes:
        process.start()
    found = {keys.get() for _ in processes}
    for process in processes:
        process.join()
    folder = home / ".config/meshkit"
    assert (found, os.listdir(folder)) == ({(folder / "token").read_text().strip()}, ["token"])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "token")] == [0o700, 0o600]
    assert len(found.pop()) == 64


@pytest.mark.parametrize("trap", ["open to all", "another user's", "a link of another user's"])
def test_without_a_home_no_folder_is_used_that_another_user_could_have_prepared(home, tmp_path, trap):
    (home / ".config").write_text("in the way")
    folder = tmp_path / f"shared/meshkit-secret-{os.geteuid()}"
    folder.parent.mkdir()
    folder.symlink_to(home) if "link" in trap else folder.mkdir()
    private_file(folder / "token", b"known to the other user")
    if trap == "open to all":
        folder.chmod(0o777)
    elif os.geteuid():
        pytest.skip("only root can give a folder away")
    else:
        os.lchown(folder, 61999, 61999)
    assert secret().key != "known to the other user" and str(tmp_path / "last") in secret().origin


@pytest.mark.parametrize("content", [b"h\xc3\xbcnter 2", b"h\xc3\xbcnter 2\n\n", b"\xef\xbb\xbf h\xc3\xbcnter 2\r\n"])
def test_a_token_file_works_as_editors_save_it(tmp_path, content):
    assert secret(token_file=private_file(tmp_path / "token", content)).key == "hünter 2"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b" \n", "is empty"),
        (b"one\ntwo", "one line of text"),
        *(("hünter".encode(encoding), "in UTF-8") for encoding in ("utf-16", "utf-16-le", "cp1252")),
    ],
)
def test_a_token_file_that_could_be_misread_is_refused(tmp_path, content, words):
    with pytest.raises(meshkit.ConfigError, match=words):
        secret(token_file=private_file(tmp_path / "token", content))


def test_a_token_file_that_all_can_read_is_refused_with_the_command_that_mends_it(home, tmp_path):
    secret()
    given, own = private_file(tmp_path / "my token", b"hunter2"), home / ".config/meshkit/token"
    given.chmod(0o640)
    assert secret(token_file=given).key == "hunter2"
    given.chmod(0o644), own.chmod(0o644)
    with pytest.raises(meshkit.ConfigError, match=f"Run: chmod 600 '{given}'"):
        secret(token_file=given)
    with pytest.raises(meshkit.ConfigError, match=f"Run: chmod 600 {own}"):
        secret()


def test_a_keyword_beats_a_variable_and_two_of_a_kind_are_an_error(monkeypatch, tmp_path):
    file = private_file(tmp_path / "token", b"from the file")
    monkeypatch.setenv("MESHKIT_TOKEN", "from the variable")
    assert [secret().key, secret(token_file=file).key, secret(auth=False).key] == [
        "from the variable",
        "from the file",
        "",
    ]
    monkeypatch.setenv("MESHKIT_AUTH", "off")
    assert secret(token="from the keyword").key == "from the keyword"
    with pytest.raises(meshkit.ConfigError, match="MESHKIT_TOKEN and MESHKIT_AUTH each say"):
        secret()


@pytest.mark.parametrize(
    "name",
    ["TOKN", "token", "SECRET", "API_KEY", "NO_AUTH", "TLS_CA_FILE", "TLS", "SSL_CERT", "CA", "JOB_ID", "NAME", "JOBB"],
)
def test_a_variable_that_looks_like_a_guard_and_is_none_is_an_error(monkeypatch, name):
    monkeypatch.setenv(f"MESHKIT_{name}", "hunter2")
    with pytest.raises(meshkit.ConfigError, match=f"MESHKIT_{name} is no setting") as failure:
        meshkit.barrier()
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("name", ["JOB_SERVICE_HOST", "JOB_PORT_29870_TCP", "MASTER_PORT", "TIMEOUTT", "DATA"])
def test_other_variables_are_no_error(monkeypatch, name):
    monkeypatch.setenv(f"MESHKIT_{name}", "1")
    assert Settings.load({}) == Settings()
