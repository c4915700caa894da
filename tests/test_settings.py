import math
from datetime import timedelta

import pytest

import meshkit
from meshkit.addresses import DEFAULT_PORT, Address
from meshkit.settings import Settings
from meshkit.text import format_duration


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        *(("max_message_size", text, 64 << 20) for text in ("64MiB", "64 mb", " '64M' ", "67108864", "67_108_864")),
        ("max_payload_size", "1.5 GB", 3 << 29),
        *(("timeout", text, 90) for text in ("90", "90s", "1.5m", '"90 seconds"', "90000ms", "9e1")),
        *(("timeout", text, math.inf) for text in ("", "  ", "''", "none", "inf")),
        *(("use_proxy", text, True) for text in ("True", "on", "1", "YES\r\n")),
        *(("check_tags", text, False) for text in ("False", "off", "0")),
        *(("master", text, Address("host", 1)) for text in ("host:1", "tcp://host:1/", "dns:///host:1", " host:1 ")),
        ("master", "[::1]:1", Address("::1", 1)),
        *(("master", text, Address("fd00::2", DEFAULT_PORT)) for text in ("fd00::2", "[fd00::2]")),
        ("master", "my_pod.svc.local.", Address("my_pod.svc.local.", DEFAULT_PORT)),
        ("transport", "TCP", "tcp"),
        *(("port_range", text, range(4000, 4011)) for text in ("4000-4010", "4000:4010", "4000 - 4010")),
    ],
)
def test_values_are_read_as_people_type_them(monkeypatch, name, text, wanted):
    assert getattr(Settings.load({name: text}), name) == wanted
    monkeypatch.setenv(f"MESHKIT_{name.upper()}", text)
    assert getattr(Settings.load({}), name) == wanted


def test_python_values_serve_too_and_beat_variables(monkeypatch):
    monkeypatch.setenv("MESHKIT_CHECK_TAGS", "on")
    monkeypatch.setenv("MESHKIT_RANK", "3")
    given = {
        "check_tags": False,
        "rank": 0,
        "timeout": timedelta(minutes=1),
        "port_range": (10, 12),
        "stall_warning": 1e-5,
    }
    settings = Settings.load(given)
    assert [getattr(settings, name) for name in given] == [False, 0, 60, range(10, 13), 1e-5]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("max_message_size", text) for text in ("lots", "63KiB", "2GiB", "-1", "1,5 MB")),
        *(("timeout", text) for text in ("0", "-1", "5 fortnights", "nan")),
        *(("master", text) for text in ("host:", "host:70000", "two words:1", "a:b:c")),
        *(("world_size", text) for text in ("0", "1048577", "2.5")),
        ("liveness_timeout", "10ms"),
        ("allow_pickle", "maybe"),
        ("transport", "udp"),
        ("port_range", "20-10"),
        ("tls_ca", "/no/such/file"),
    ],
)
def test_a_bad_value_is_named(monkeypatch, name, text):
    with pytest.raises(meshkit.ConfigError, match=f"^{name}='.*expected"):
        meshkit.init(**{name: text})
    monkeypatch.setenv(f"MESHKIT_{name.upper()}", text)
    with pytest.raises(meshkit.ConfigError, match=f"^MESHKIT_{name.upper()}='.*expected"):
        meshkit.barrier()


@pytest.mark.parametrize("port", [29870, "29870", ":29870"])
def test_a_bare_port_is_told_that_its_host_is_missing(port):
    with pytest.raises(meshkit.ConfigError, match=r"the host is missing\. Write HOST:29870"):
        meshkit.init(master=port)


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(meshkit.ConfigError, match="did you mean liveness_timeout"):
        meshkit.init(livenes_timeout=3)


def test_a_token_is_never_shown():
    assert "hunter2" not in repr(Settings.load({"token": "hunter2"}))
    with pytest.raises(meshkit.ConfigError) as caught:
        Settings.load({"token": "hunter2" * 500})
    assert "hunter2" not in str(caught.value)


def test_times_are_shown_without_an_exponent():
    seconds = [4e-5, 0.0012, 0.05, 0.0997, 9.97, 119.9, 840, 9000]
    assert " ".join(map(format_duration, seconds)) == "40 us 1.2 ms 50 ms 0.1 s 10 s 120 s 14 min 2.5 h"
