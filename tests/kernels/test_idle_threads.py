import threading
import types

import pytest

from lmkit.kernels import idle_threads


@pytest.fixture
def machine(monkeypatch):
    """A clock and a count of the seconds without a core, which the test advances."""
    state = types.SimpleNamespace(now=0.0, waited=0.0)
    monkeypatch.setattr(idle_threads, "time", types.SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(idle_threads, "seconds_without_a_core", lambda: state.waited)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    return state


def after(machine, threads, seconds, waited):
    machine.now, machine.waited = machine.now + seconds, machine.waited + waited
    threads.adapt()
    return threads.are_sleeping


def test_idle_threads_sleep_while_the_machine_is_busy_and_spin_again_afterwards(machine):
    threads, others = idle_threads.IdleThreads(), set(threading.enumerate())
    assert not after(machine, threads, 1, waited=0.05)
    assert after(machine, threads, 1, waited=0.6)
    (keeper,) = set(threading.enumerate()) - others
    assert after(machine, threads, 0.3, waited=0)  # one quiet moment is not enough
    assert not after(machine, threads, 5, waited=0.1)
    keeper.join()


def test_the_users_own_policy_is_left_alone(machine, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert not after(machine, idle_threads.IdleThreads(), 1, waited=0.9)


def test_the_waiting_times_of_all_threads_are_added_up(tmp_path, monkeypatch):
    for name, text in {"1": "900 250000000 3\n", "2": "5 500000000 1\n", "ended": ""}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "schedstat").write_text(text)
    monkeypatch.setattr(idle_threads, "_THREADS", tmp_path)
    assert idle_threads.seconds_without_a_core() == 0.75
