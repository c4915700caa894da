import math

import pytest

from meshkit.transport.cores import quota

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("membership", "root", "mount", "files", "wanted"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/job/step", "/", V2, {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 1.5),
        ("0::/job/step", "/", V2, {"job/cpu.max": "8 1", "job/step/cpu.max": "3 1", "other/cpu.max": "1 1"}, 3),
        ("0::/job", "/", V2, {"job/cpu.max": "max 100000"}, math.inf),
        ("3:cpu,cpuacct:/job", "/", V1, {"job/cpu.cfs_quota_us": "400000", "job/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/docker/a", "/docker/a", V1, {"cpu.cfs_quota_us": "50", "cpu.cfs_period_us": "100"}, 0.5),
        ("3:cpu,cpuacct:/", "/", V1, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, math.inf),
        ("3:cpuset:/", "/", V1, {"cpu.cfs_quota_us": "1", "cpu.cfs_period_us": "1"}, math.inf),
    ],
)
def test_the_tightest_quota_above_a_process_counts(tmp_path, membership, root, mount, files, wanted):
    for name, text in files.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {root} {tmp_path}/tree rw,nosuid shared:9 - {mount}\n")
    assert quota(tmp_path) == wanted
