"""Only a job's owner gets in: each way of starting one, against all that another user or another host could ask."""

import base64
import contextlib
import io
import json
import os
import re
import shutil
import socket
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest

import meshkit

from harness import BIN, heavy, until

STRANGER = 61999
REFUSED = "the token is wrong or missing"

JOB = """
    import json, os, pathlib, time, meshkit

    def secret_function():
        for step in meshkit.steps({"weights": "secret weights"}, max_size=3):
            with step:
                time.sleep(0.05)
                stop = meshkit.all_reduce(os.path.exists("flag-stop"))
                assert meshkit.world_size() == 2
            client = meshkit.init()._communicator.client
            if step.number == meshkit.rank() == 0:
                where = {"port": client.registration.endpoint.addresses[0].port, "job": client.registration.hello.job}
                pathlib.Path("draft").write_text(json.dumps(where))
                os.rename("draft", "where")
            if stop:
                break

    secret_function()
"""


def homes(lab):
    """Variables for two hosts that share no home."""
    return [{"HOME": lab.directory / name, "XDG_CONFIG_HOME": ""} for name in ("home-a", "home-b")]


def start_job(way, lab, hosts, script):
    """Returns the processes, the variables with which the owner asks, and whether other hosts can reach the master."""
    (first, second), python = hosts, [sys.executable, script]
    one_host = {"prefix": first.prefix}
    meeting = {"MASTER_ADDR": first.address, "MASTER_PORT": 29500}
    run = [BIN / "meshkit", "run", "-n", 2, script]
    match way:
        case "meshkit run":
            return [lab.start(run, **one_host)], {}, False
        case "by hand":
            common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, **one_host}
            return [lab.start(python, RANK=rank, **common) for rank in (0, 1)], {}, False
        case "torchrun":
            return [lab.start([BIN / "torchrun", "--nproc-per-node=2", script], **one_host)], {}, False
        case "mpiexec":
            command = [BIN / "mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", 2, *python]
            return [lab.start(command, **one_host)], {}, False
        case "Slurm, with a shared home":
            step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_LOCALID": 0, **meeting}
            return [lab.start(python, prefix=h.prefix, SLURM_PROCID=n, **step) for n, h in enumerate(hosts)], {}, True
        case "Kubernetes, with a token":
            token = {"MESHKIT_TOKEN": "the team's token"}
            places = [{"prefix": host.prefix, **home} for host, home in zip(hosts, homes(lab), strict=True)]
            common = {"WORLD_SIZE": 2, **meeting, **token}
            return [lab.start(python, JOB_COMPLETION_INDEX=n, **places[n], **common) for n in (0, 1)], token, True
        case "torchrun, with a ticket":
            command = [BIN / "torchrun", "--nnodes=2", f"--master-addr={first.address}"]
            nodes = enumerate(zip(hosts, homes(lab), strict=True))
            jobs = [
                lab.start([*command, f"--node-rank={n}", script], prefix=h.prefix, **home) for n, (h, home) in nodes
            ]
            return jobs, homes(lab)[0], True
        case "meshkit-master":
            master = lab.master("--http-port", 29871, **one_host)
            return [lab.start(run, MESHKIT_MASTER=master.address, MESHKIT_JOB="job", **one_host)], {}, False
        case "meshkit-master, with a token":
            token = {"MESHKIT_TOKEN": "the team's token"}
            flags = ("--host", "0.0.0.0", "--http-host", "0.0.0.0", "--http-port", 29871)
            master = lab.master(*flags, **one_host, **token)
            team = {"MESHKIT_MASTER": f"{first.address}:{master.port}", "MESHKIT_JOB": "job", **token}
            return [lab.start(run, prefix=second.prefix, **team)], token, True


def command(*arguments):
    from meshkit.cli.main import main

    sys.argv, output = ["meshkit", *arguments], io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        main()
    return output.getvalue()


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=20) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        return f"HTTP {error.code}"


def read_store(address):
    from meshkit import internal
    from meshkit.settings import Settings
    from meshkit.v1.master_pb2 import StoreRequest

    store = internal.open_store(Settings.load({"master": address}), "job", False)
    return store.call(StoreRequest(verb=StoreRequest.LIST), 1)


def questions(host, where, has_page):
    """All that meshkit's own commands can ask."""
    address = f"{host}:{where['port']}"
    os.environ.update(MESHKIT_JOIN_TIMEOUT="1", MESHKIT_LIVENESS_TIMEOUT="1", MESHKIT_REPORT_DIR="none")

    def spare():
        os.environ.update(MESHKIT_MASTER=address, MESHKIT_JOB=where["job"], MESHKIT_WORLD_SIZE="2")
        return next(meshkit.steps({"weights": ""}, max_size=3))

    asked = {
        "status": lambda: command("status", "--stacks", "--master", address),
        "report": lambda: command("status", "--last", "--master", address),
        "trace": lambda: command("trace", "--master", address),
        "store": lambda: read_store(address),
        "rank": lambda: meshkit.connect(address, rank=1, world_size=2, job=where["job"]),
        "spare": spare,
    }
    pages = {
        name: lambda path=path: fetch(f"http://{host}:29871/{path}")
        for name, path in [("page", ""), ("metrics", "metrics")]
    }
    return asked | pages if has_page else asked


def answer(question):
    try:
        return str(question())
    except (meshkit.MeshError, OSError) as error:
        return str(error)


def ask_as_another_user(here, host, where, has_page):
    here.enter()
    nowhere = questions("127.0.0.1", {**where, "port": 1}, False)
    answer(nowhere["status"]), answer(nowhere["rank"])  # that user may be unable to read this Python's modules
    import meshkit.elastic.iterator, meshkit.internal, meshkit.client.store_client, encodings.idna  # noqa  # fmt: skip

    home = tempfile.mkdtemp()
    os.chown(home, STRANGER, STRANGER)
    os.environ.update(HOME=home, XDG_CONFIG_HOME="")
    os.setresuid(STRANGER, STRANGER, 0)
    try:
        unaided = {"unaided": command("status", "--stacks")}
        return unaided | {name: answer(question) for name, question in questions(host, where, has_page).items()}
    finally:
        os.setresuid(0, 0, 0)
        shutil.rmtree(home)


@pytest.mark.parametrize(
    "way",
    [
        "meshkit-master",
        *heavy(
            "by hand",
            "meshkit run",
            "torchrun",
            "mpiexec",
            "Kubernetes, with a token",
            "torchrun, with a ticket",
            "Slurm, with a shared home",
            "meshkit-master, with a token",
        ),
    ],
)
def test_another_user_and_another_host_get_nothing_and_disturb_nothing(lab, network, flags, way):
    *hosts, outside = (network.host() for _ in range(3))
    hosts[0].set_hosts_file(f"{hosts[0].address} {hosts[0].name}")  # torchrun dials its own host's name
    for home in homes(lab):
        home["HOME"].mkdir()
    jobs, owner, is_on_the_network = start_job(way, lab, hosts, lab.script(JOB))
    until(lambda: (lab.directory / "where").exists() or not all(job.running for job in jobs))
    where, has_page = json.loads((lab.directory / "where").read_text()), way.startswith("meshkit-master")
    neighbour = lab.call(ask_as_another_user, hosts[0], "127.0.0.1", where, has_page)
    visitor = lab.call(ask_as_another_user, outside, hosts[0].address, where, has_page)
    for answers, can_reach in [(neighbour.value(), True), (visitor.value(), is_on_the_network)]:
        assert "nothing is listening" in answers.pop("unaided")
        for name, text in answers.items():
            refusal = "HTTP 401" if name in ("page", "metrics") else REFUSED
            assert re.search(refusal if can_reach else "nothing is listening|Connection refused", text), (name, text)
    status = [BIN / "meshkit", "status", "--stacks", "--master", f"127.0.0.1:{where['port']}"]
    seen = lab.start(status, prefix=hosts[0].prefix, **owner).succeed()
    assert "secret_function" in seen and "owned by root" in seen and "with no spares" in seen
    flags.set("stop")
    assert [job.wait() for job in jobs] == [0] * len(jobs)


def on_two_hosts(lab, network, function, variables):
    """Starts two ranks that share no home, and so no secret."""
    hosts = [network.host(), network.host()]

    def work(rank):
        hosts[rank].enter()
        return function(rank)

    meeting = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500}
    return hosts, [lab.call(work, rank, **meeting, **homes(lab)[rank], **variables(rank)) for rank in (0, 1)]


def test_a_ticket_admits_each_rank_once_and_reads_nothing(lab, network, flags):
    def work(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        assert meshkit.all_reduce(1) == 2
        meshkit.shutdown()
        for step in meshkit.steps({}, total=1, max_size=3):
            with step:
                flags.set(rank), flags.wait("tried")
        return meshkit.all_reduce(1)

    def with_the_ticket(host):
        import torch.distributed as dist

        from meshkit.access.tokens import Secret
        from meshkit.addresses import Address, Endpoint
        from meshkit.client.master_stream import MasterConnection
        from meshkit.settings import Settings
        from meshkit.v1 import master_pb2 as pb

        outside.enter()
        store = dist.TCPStore(host, 29500)
        found = {
            key.rpartition("meshkit/")[2]: store.get(key.lstrip("/")) for key in store.list_keys() if "meshkit" in key
        }
        record = json.loads(found["master/port-29500"])
        endpoint = Endpoint((Address(host, record["port"]),), False, "", ticket=record["ticket"])
        connection = MasterConnection(endpoint, Settings(), Secret("a guess", ""))
        hello = {"job": "port-29500", "launch": found["launch"], "world_size": 2, "join_id": 1, "process": 1}
        hello |= {"liveness_timeout": 60, "max_message_size": 64 << 20}
        openings = [
            pb.FromRank(status_request=pb.StatusRequest(stacks=True)),
            pb.FromRank(report_request=pb.ReportRequest()),
            pb.FromRank(trace_request=pb.TraceRequest(id=1, seconds=1)),
            pb.FromRank(hold=pb.StoreHold(name="store")),
            pb.FromRank(hello=pb.Hello(rank=1, **hello)),
            pb.FromRank(hello=pb.Hello(rank=1, steps=True, **hello)),
            pb.FromRank(hello=pb.Hello(rank=-1, steps=True, **hello)),
        ]
        os.environ["MESHKIT_TOKEN"] = record["ticket"]
        as_token = command("status", "--master", f"{host}:{record['port']}")
        return [as_token, *(answer(lambda opening=opening: connection.ask(opening, timeout=9)) for opening in openings)]

    outside = network.host()
    hosts, ranks = on_two_hosts(
        lab, network, work, lambda n: {"RANK": n, "WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "eth0"}
    )
    flags.wait(0, 1)
    words = [REFUSED, *["reads nothing"] * 4, *["has admitted a rank 1 already"] * 2, "only the ranks of its launch"]
    answers = lab.call(with_the_ticket, hosts[0].address).value()
    assert [wanted in text for wanted, text in zip(words, answers, strict=True)] == [True] * 8, answers
    flags.set("tried")
    assert [rank.value() for rank in ranks] == [2, 2]


def test_an_mpi_jobs_key_is_its_ticket(lab, network):
    def variables(rank):
        key = {"OMPI_MCA_orte_precondition_transports": "0123456789abcdef-fedcba9876543210"}
        return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 7, **key}

    _, ranks = on_two_hosts(lab, network, lambda rank: meshkit.all_gather(rank), variables)
    assert [rank.value() for rank in ranks] == [[0, 1]] * 2


@pytest.mark.heavy
def test_jaxs_coordination_service_carries_a_ticket(lab, network):
    def work(rank):
        import jax

        socket.sethostname("localhost")  # JAX's own Gloo wants a name that resolves
        jax.distributed.initialize(f"{os.environ.pop('MASTER_ADDR')}:{os.environ.pop('MASTER_PORT')}", 2, rank)
        return meshkit.all_gather(rank)

    _, ranks = on_two_hosts(lab, network, work, lambda rank: {"JAX_PLATFORMS": "cpu"})
    assert [rank.value() for rank in ranks] == [[0, 1]] * 2


@pytest.mark.heavy
def test_a_watched_job_on_hosts_that_share_no_home_needs_no_setting(lab, network):
    text = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(99) if dist.get_rank() else dist.barrier()
    """
    hosts, script = [network.host(), network.host()], lab.script(text)
    torchrun = [BIN / "torchrun", "--nnodes=2", f"--master-addr={hosts[0].address}"]
    common = {"GLOO_SOCKET_IFNAME": "eth0", "MESHKIT_STALL_WARNING": 2}
    first, _ = (
        lab.start(
            [*torchrun, f"--node-rank={n}", "-m", "meshkit", "watch", script], prefix=host.prefix, **home, **common
        )
        for n, (host, home) in enumerate(zip(hosts, homes(lab), strict=True))
    )
    until(lambda: re.search(r"rank 1 \(node2, pid \d+\): at script.py:4", first.stderr))


def test_without_a_channel_a_rank_is_refused_within_seconds_and_those_that_wait_say_so(lab, network):
    def work(rank):
        started = time.monotonic()
        with pytest.raises(meshkit.JoinError) as failure:
            meshkit.init(stall_warning=3, join_timeout=6 if rank == 0 else 600)
        return str(failure.value), time.monotonic() - started

    hosts, (waiter, refused) = on_two_hosts(lab, network, work, lambda rank: {"RANK": rank, "WORLD_SIZE": 2})
    cure = "Set MESHKIT_TOKEN to one secret for the master and every rank, or MESHKIT_AUTH=off on a trusted network"
    text, seconds = refused.value()
    assert (cure in text, "home-b/.config/meshkit/token" in text, seconds < 30) == (True, True, True)
    for said in (waiter.value()[0], waiter.stderr):
        assert f"A process at {hosts[1].address}, which came as rank 1, was refused" in said and cure in said


def test_with_auth_off_on_both_ends_no_secret_is_needed_and_on_one_end_is_refused(lab):
    open_master, master = lab.master("--no-auth"), lab.master()
    assert lab.values(lambda _: meshkit.all_reduce(1), 2, master=open_master, MESHKIT_AUTH="off") == [2, 2]
    with pytest.raises(meshkit.JoinError, match=r"has no secret, so it cannot prove.*MESHKIT_AUTH=off"):
        meshkit.connect(open_master.address, rank=0, world_size=2)
    with pytest.raises(meshkit.JoinError, match=REFUSED):
        meshkit.connect(master.address, rank=0, world_size=2, auth="off")


class Recorder:
    """Forwards connections to a port, and keeps what each side has sent."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address, self.sent, self.answered = f"127.0.0.1:{self._listener.getsockname()[1]}", [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR), self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                master = socket.create_connection(("127.0.0.1", self._port))
                for source, target, kept in [(client, master, self.sent), (master, client, self.answered)]:
                    kept.append(bytearray())
                    threading.Thread(target=self._pump, args=(source, target, kept[-1]), daemon=True).start()

    def _pump(self, source, target, kept):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                kept += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def test_a_recording_of_a_join_holds_no_secret_and_its_replay_admits_nobody(lab):
    def work(rank):
        return meshkit.init()._communicator.client.connections._secret

    token = "a token that would be easy to spot"
    master = lab.master(MESHKIT_TOKEN=token)
    with contextlib.closing(Recorder(master.port)) as recorder:
        link_secret, same = lab.values(work, 2, master=recorder, MESHKIT_TOKEN=token)
    assert len(link_secret) == 32 and link_secret == same
    for secret in (token.encode(), link_secret):
        for form in (secret, secret.hex().encode(), base64.b64encode(secret)[:-4]):
            assert not any(form in recording for recording in recorder.sent + recorder.answered)
    joins = [recording for recording in recorder.sent if b"RANK=" in recording]
    assert len(joins) == 2
    for recording in joins:
        with socket.create_connection(("127.0.0.1", master.port), 20) as replay:
            replay.sendall(recording[: recording.index(b"RANK=") + 400])
            heard = b""
            while b"its proof is not for this stream" not in heard:
                data = replay.recv(1 << 16)
                assert data, heard
                heard += data
    assert master.stderr.count("formed") == 1


def test_a_strangers_master_learns_neither_the_secret_nor_the_job(lab):
    recorder = Recorder(lab.master(MESHKIT_TOKEN="theirs").port)
    with contextlib.closing(recorder), pytest.raises(meshkit.JoinError, match=REFUSED):
        meshkit.connect(recorder.address, rank=0, world_size=2, job="acquisition", token="ours, and long")
    assert not any(word in recording for recording in recorder.sent for word in (b"acquisition", b"ours, and long"))


def test_the_owner_opens_the_page_by_the_link_that_status_prints(lab):
    master = lab.master("--http-port", 0, MESHKIT_TOKEN="hunter2")
    status = lab.start([BIN / "meshkit", "status", "--master", master.address], MESHKIT_TOKEN="hunter2").succeed()
    link = status.split()[-1]
    assert link.startswith(master.page) and "hunter2" not in status + master.stdout
    assert "No jobs" in fetch(link)
    for other in (link[:-1] + "x", link.replace("?link", "?visit"), link.replace("/?", "/metrics?"), f"{link[:-43]}é"):
        assert fetch(other.replace("é", "%C3%A9")) == "HTTP 401"


def test_status_shows_one_job_by_name_and_the_last_report_of_one(lab, flags):
    def fail(rank):
        meshkit.barrier()
        assert rank == 0, os.environ["MESHKIT_JOB"] + " has failed"

    def stay(rank):
        meshkit.barrier(), flags.set(os.environ["MESHKIT_JOB"]), flags.wait("never")

    master = lab.master()
    for count, name in enumerate(["a", "b"], 1):
        lab.ranks(fail, 2, master, MESHKIT_JOB=name)
        until(lambda count=count: master.stderr.count("is over") == len(lab.reports()) == count)
    for name in ("c", "d"):
        lab.ranks(stay, 2, master, MESHKIT_JOB=name)
    flags.wait("c", "d")

    def status(*arguments, **variables):
        return lab.call(command, "status", *arguments, **variables).value()

    assert re.findall("^job '(.)'", status("--master", master.address, "--job", "d"), re.M) == ["d"]
    assert "a has failed" in status("--last", "--job", "a")
    assert "a has failed" in status("--last", "--job", "a", "--master", master.address, MESHKIT_REPORT_DIR="none")
    assert "no report of a job called 'c'" in status("--last", "--job", "c")


def test_an_address_that_promises_tls_is_never_dialled_in_the_clear(lab):
    import trustme

    authority, ca, pair = trustme.CA(), lab.directory / "ca", lab.directory / "pair"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pair)
    secure = SimpleNamespace(address=f"https://localhost:{lab.master('--tls-cert', pair, '--tls-key', pair).port}")
    assert lab.values(lambda _: meshkit.all_reduce(1), 2, master=secure, SSL_CERT_FILE=ca) == [2, 2]
    with contextlib.closing(Recorder(lab.master().port)) as recorder:
        for scheme in ("https", "grpcs"):
            address = f"{scheme}://{recorder.address}"
            assert "does not speak TLS" in lab.call(command, "status", "--master", address, SSL_CERT_FILE=ca).value()
    assert recorder.sent and not any(b"HTTP/2" in recording for recording in recorder.sent)


def test_a_user_whose_home_cannot_be_written_needs_no_setting(lab, network):
    script = lab.script("import meshkit; assert meshkit.all_reduce(1) == 2")
    # As in a container, /tmp cannot be written either, and /dev/shm starts empty.
    mounts = "mount -t tmpfs test /dev/shm && mount --bind /tmp /tmp && mount -o remount,ro,bind /tmp"
    container = ["unshare", "-m", "sh", "-c", f'{mounts} && exec "$@"', "-"]
    variables = {"HOME": lab.directory, "XDG_CONFIG_HOME": "", "TMPDIR": "/dev/shm", "MESHKIT_REPORT_DIR": "none"}
    lab.start([BIN / "meshkit", "run", "-n", 2, script], prefix=container, **variables).succeed()
    assert not (lab.directory / ".config").exists()
