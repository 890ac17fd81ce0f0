"""A container's or a Slurm job's limit counts, wherever in the tree of control groups it is set."""

import pytest

from truetune.standalone import host


@pytest.mark.parametrize(
    ("line", "root", "name", "unlimited"),
    [("0::/job/step", "", "memory.max", "max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes", str(2**63))],
)
def test_a_parent_groups_limit_is_found(tmp_path, monkeypatch, line, root, name, unlimited):
    (tmp_path / "own").write_text(f"5:cpu:/other\n{line}\n")
    (tmp_path / root / "job/step").mkdir(parents=True)
    (tmp_path / root / "job/step" / name).write_text(f"{unlimited}\n")
    (tmp_path / root / "job" / name).write_text("3000000000\n")
    monkeypatch.setattr(host, "PROC_CGROUP", tmp_path / "own")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    assert host.total_memory() == 3_000_000_000
    assert host.free_memory() < 3_000_000_000
