"""What an operator sees: status, doctor, health, metrics, logs, the page and the limits."""

import base64
import html.parser
import json
import os
import re
import shutil
import signal
import socket
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import meshkit
from meshkit.access.tokens import secret_of
from meshkit.client.hello import user_name
from meshkit.settings import Settings

import gpus
import proxies
from harness import BIN, ROOT, free_port, until

MARKUP = '<img src=x onerror="document.title=1">\x1b[2J'
DOCTOR = [sys.executable, "-m", "meshkit", "doctor"]


def fetch(url, **headers):
    """With the user's own secret, unless other credentials are given."""
    headers.setdefault("Authorization", f"Bearer {secret_of(Settings()).key}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=10) as response:
        return response.read().decode()


def stuck_job(lab, flags, master, size=3, **variables):
    """Rank 1 is late in every step. Then rank 2 stays away until told."""

    def work(rank):
        meshkit.init()
        for _ in range(20):
            time.sleep(0.1 * (rank == 1))
            meshkit.barrier("step")
        if rank == 2:
            flags.wait("go on")
        meshkit.barrier(MARKUP)

    ranks = lab.ranks(work, size, master=master, **variables)
    status = [BIN / "meshkit", "status", "--master", master.address]
    until(lambda: f"{size - 1} of {size} ranks waited" in lab.start(status).succeed())
    return ranks, status


def test_status_gives_the_conclusion_first_and_names_the_straggler(lab, flags):
    ranks, status = stuck_job(lab, flags, lab.master(), MESHKIT_JOB=MARKUP)
    text = lab.start(status).succeed()
    heading, conclusion, _, straggler, *rows = text.splitlines()
    assert (heading, "\x1b" in text) == (
        f"job '{ascii(MARKUP)[1:-1]}', attempt 1, 3 ranks, owned by {user_name()}",
        False,
    )
    assert re.fullmatch(
        r"2 of 3 ranks waited .* in barrier\('<img.*'\) at .*test_service.py:\d+ for rank 2:", conclusion
    )
    assert re.fullmatch(
        r"waiting cost \d+% of the last .*; rank 1 \(.*\) came last .* at .*test_service.py:\d+ in work", straggler
    )
    assert rows[2].endswith(f"pid {ranks[2].pid}): running, last call barrier('step'), over shm")
    watcher = lab.start([*status, "--watch", "--json"])
    until(lambda: watcher.stdout.endswith("\n"))
    ranks[1].kill()
    first_failure = f"first failure: rank 1 ({os.uname().nodename}, pid {ranks[1].pid}) is gone"
    until(lambda: first_failure in watcher.stdout)
    (job,) = json.loads(watcher.stdout.splitlines()[0])["jobs"]
    assert [(rank["awaited"], rank["late_by"] > 0.05) for rank in job["ranks"]] == [
        (False, False),
        (False, True),
        (True, False),
    ]


def test_status_without_a_master_says_where_to_look(lab, network):
    status = lab.start([BIN / "meshkit", "status"], prefix=network.host().prefix)
    assert (status.wait(), "Name the master with --master" in status.stderr) == (1, True)


def test_health_metrics_and_logs(lab, flags):
    from grpc_health.v1 import health_pb2, health_pb2_grpc
    from prometheus_client.parser import text_string_to_metric_families

    master = lab.master("--http-port", 0, "--log-format", "json")
    with grpc.insecure_channel(master.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
    assert health.status == health_pb2.HealthCheckResponse.SERVING

    mistaken = lab.start([BIN / "meshkit", "status", "--master", master.page.split("/")[2]])
    assert (mistaken.wait(), "is not a meshkit master" in mistaken.stderr, master.stderr) == (1, True, "")

    def metrics():
        families = text_string_to_metric_families(fetch(master.page + "metrics"))
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    assert metrics()["meshkit_events_total", "rank_lost"] == 0
    ranks, _ = stuck_job(lab, flags, master, MESHKIT_JOB=MARKUP, MESHKIT_TRANSPORT="relay")
    seen = metrics()
    assert (seen["meshkit_jobs", "running"], seen["meshkit_ranks", "waiting"], seen["meshkit_connections",]) == (
        1,
        2,
        3,
    )
    assert min(seen["meshkit_longest_wait_seconds",], seen["meshkit_relayed_bytes_total",]) > 0
    ranks[2].kill()
    until(lambda: metrics().get(("meshkit_events_total", "attempt_over")))
    assert metrics()["meshkit_jobs", "running"] == 0
    log = [json.loads(line) for line in master.stderr.splitlines()]
    assert {entry["job"] for entry in log} == {MARKUP}
    assert [entry["event"] for entry in log if entry["event"] != "report_written"][:2] == [
        "attempt_formed",
        "rank_lost",
    ]


class Elements(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def browse(lab, master):
    """The status page, as Chromium has built it."""
    quiet = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    options = [
        "--headless",
        "--no-first-run",
        f"--user-data-dir={lab.directory}/profile",
        *(f"--disable-{x}" for x in quiet),
    ]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *["--no-sandbox"] * (os.geteuid() == 0)]
    link = lab.start([BIN / "meshkit", "status", "--master", master.address]).succeed().split()[-1]
    return lab.start(["chromium", *options, "--dump-dom", link]).succeed()


def test_the_page_in_a_browser_shows_the_straggler_and_keeps_markup_as_text(lab, flags):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    master = lab.master("--http-port", 0)
    stuck_job(lab, flags, master, MESHKIT_JOB=MARKUP)
    page = Elements(browse(lab, master))
    assert not {"img", "script"} & {tag for tag, _ in page.found}
    assert (page.text.count(MARKUP[:-4]), "meshkit: 1 job" in page.text) == (2, True)
    assert [attributes["class"] for _, attributes in page.found if "title" in attributes] == [
        "waiting",
        "late",
        "awaited",
    ]


def test_the_page_takes_the_token_as_a_password_or_a_bearer_token(lab, network):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(lab.master("--http-port", 0).page, Host="rebound.example")

    def visit(url):
        password = base64.b64encode(b"anyone:hunter2").decode()
        outcomes = []
        for path, credentials in [
            ("", ""),
            ("metrics", "Bearer wrong"),
            ("", "Basic !"),
            ("", f"Basic {password}"),
            ("metrics", "Bearer hunter2"),
        ]:
            try:
                outcomes.append("meshkit" in fetch(url + path, Authorization=credentials))
            except urllib.error.HTTPError as error:
                outcomes.append(error.code)
        return outcomes

    head, visitor = network.host(), network.host()
    flags = ("--http-host", head.address, "--http-port", 0)
    master = lab.master(*flags, prefix=head.prefix, MESHKIT_TOKEN="hunter2")
    assert lab.call(visit, master.page, prefix=visitor.prefix).value() == [401, 401, 401, True, True]


@pytest.mark.parametrize("flag", [("--max-jobs", 1), ("--max-connections", 2)])
def test_past_a_limit_newcomers_are_refused_until_there_is_room(lab, flag):
    master = lab.master(*flag)

    def join(job):
        with ThreadPoolExecutor(2) as threads:
            return list(
                threads.map(lambda rank: meshkit.connect(master.address, rank=rank, world_size=2, job=job), (0, 1))
            )

    first = join("first")
    with pytest.raises(meshkit.JoinError, match=f"its limit.*{flag[0]}"):
        join("second")
    for group in first:
        group.close()
    until(lambda: "is over" in master.stderr)
    for group in join("third"):
        group.close()


@pytest.mark.parametrize("name", ["meshkit-master.service", "kubernetes.yaml"])
def test_the_deployment_files_start_a_master(lab, network, name):
    """Neither systemd nor Kubernetes is at hand, so this runs the command line that each would."""
    text = (ROOT / "deploy" / name).read_text()
    flags = re.search(r"(?:ExecStart=\S+ |args: \[)([^\]\n]*)", text)[1]
    (lab.directory / "token").write_text("hunter2")
    (lab.directory / "token").chmod(0o400)
    flags = re.sub(r'[",]', "", re.sub(r"%S|\${CREDENTIALS_DIRECTORY}|(?<= )(?=/state)", str(lab.directory), flags))
    master = lab.master(*flags.split(), port=29870, prefix=network.host().prefix, MESHKIT_TOKEN="hunter2")
    assert (master.address, master.page.endswith(":29871/")) == ("0.0.0.0:29870", True)
    master.signal(signal.SIGTERM), master.succeed()


def doctor(*arguments):
    """As a function for a rank. Naming torch gets that rank a process in which it is loaded already."""

    def work(*_):
        import torch  # noqa: F401

        from meshkit.cli.main import main

        sys.argv = ["meshkit", "doctor", *arguments]
        return main()

    return work


def test_doctor_alone(lab):
    master = lab.master()
    sound = lab.call(doctor("--master", master.address), https_proxy="http://user:hunter2@127.0.0.1:9")
    assert sound.value() == 0
    for words in (
        "no launcher",
        "https_proxy, and meshkit bypasses it",
        f"master answers at {master.address}",
        "a trial job on this host: rank 0 -> 1: shm",
        "no GPU",
    ):
        assert words in sound.stdout
    assert "hunter2" not in sound.stdout
    with proxies.Server(proxies.answer_http) as squatter:
        for arguments, variables, words in [
            (["--master", squatter.address], {}, "is not a meshkit master"),
            (["--master", f"127.0.0.1:{free_port()}"], {}, "Start a master there with"),
            ([], {"MESHKIT_LIVENES_TIMEOUT": 5}, "did you mean MESHKIT_LIVENESS_TIMEOUT"),
            ([], {"RANK": 1}, "RANK is set, but WORLD_SIZE is not"),
        ]:
            report = lab.call(doctor(*arguments), **variables)
            assert (report.value(), bool(re.search(f"^PROBLEM .*{words}", report.stdout, re.M))) == (1, True), (
                report.stdout
            )


def test_doctor_under_a_launcher_measures_each_link(lab):
    first, *others = lab.ranks(doctor(), 3)
    assert [(rank.value(), rank.stdout) for rank in others] == [(0, "")] * 2
    assert (first.value(), "from RANK=0, WORLD_SIZE=3" in first.stdout) == (0, True)
    links = re.findall(r"^ok +rank (\d) -> (\d): shm, [\d.]+ [um]s, [\d.]+ [MG]iB/s$", first.stdout, re.M)
    assert sorted(links) == [("0", "1"), ("1", "2"), ("2", "0")]


@pytest.mark.heavy
def test_doctor_finds_a_firewall_and_an_absent_rank(lab, network):
    hosts = [network.host(), network.host()]
    hosts[1].filter_input("iifname eth0 tcp flags == syn reject with tcp reset")
    shared = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": 1234, "WORLD_SIZE": 2}
    reports = [lab.start(DOCTOR, prefix=host.prefix, RANK=rank, **shared) for rank, host in enumerate(hosts)]
    assert [report.wait() for report in reports] == [1, 1]
    assert re.search(r"PROBLEM rank 0 -> 1: relay, .*MESHKIT_PORT_RANGE", reports[0].stdout)
    alone = lab.start([*DOCTOR, "--timeout", 3], prefix=hosts[0].prefix, RANK=0, **shared)
    assert (alone.wait(), "waiting for rank 1" in alone.stdout) == (1, True)


def test_doctor_runs_the_nccl_preflight(lab, tmp_path):
    def work(rank):
        torch = gpus.attach(own_gpu=False)
        torch.cuda.is_available, torch.cuda.device_count = (lambda: True), (lambda: 1)
        return examine()

    examine = doctor()
    ranks = lab.ranks(work, 2, STAND_IN_DIRECTORY=tmp_path, STAND_IN_LIBRARY=gpus.build_stand_in(tmp_path))
    assert [rank.value() for rank in ranks] == [1, 1]
    assert f"PROBLEM ranks 0 and 1 both use GPU 0 on {socket.gethostname()}" in ranks[0].stdout


def test_progress_is_shown_on_request(lab):
    def work(rank):
        from meshkit.core import instrumentation

        instrumentation._PROGRESS_INTERVAL = 0.002
        meshkit.init(progress=rank == 0).all_gather(np.ones(64 << 20, "u1"), tag="predictions")

    shown, silent = lab.ranks(work, 2)
    assert (shown.value(), silent.value(), silent.stderr) == (None, None, "")
    assert re.match(
        r"meshkit: rank 0 has sent and received [\d.]+ \w+ in all_gather\('predictions'\), in .*/s\)\n", shown.stderr
    )


def test_calls_appear_by_tag_in_torchs_profiler():
    import torch

    with torch.profiler.profile() as profile, meshkit.connect() as group:
        group.mesh_reduce("eval_loss", 1.0, sum), group.send(1, 0, tag="hello")
    assert {"meshkit.mesh_reduce('eval_loss')", "meshkit.send('hello')"} <= {event.name for event in profile.events()}


def test_doctor_alone_finds_an_interface_that_does_not_exist(lab):
    doctor = lab.start([BIN / "meshkit", "doctor"], MESHKIT_INTERFACE="absent0")
    assert (doctor.wait(), "PROBLEM interface='absent0' selects no address" in doctor.stdout) == (1, True)
