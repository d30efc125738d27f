"""Kill anything, and the job ends with the same bytes. `make chaos` does so at length."""

import os
import signal

import pytest

from tests.support import chaos
from tests.support.chaos_buffered import BufferedCluster
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_keras_job_with_adam_dropout_and_batchnorm(tmp_path, minio, s3):
    with chaos.Cluster(tmp_path, s3, "keras_estimator", names="ab", minio=minio) as cluster:
        for fault in (chaos.aggregator_killed, chaos.worker_killed, chaos.aggregator_killed):
            cluster.suffer(fault)
        assert cluster.finish_and_compare() >= 6


def test_fedadam_with_sampling_and_compression(tmp_path, minio, s3):
    flags = ("--sample-size", 2, "--compression", "int8")
    with chaos.Cluster(tmp_path, s3, "Carrying", flags=flags, minio=minio) as cluster:
        cluster.suffer(chaos.aggregator_killed_in_a_checkpoint)
        cluster.suffer(chaos.worker_killed)
        cluster.suffer(chaos.aggregator_stopped)
        cluster.suffer(chaos.link_cut_again_and_again)
        assert cluster.finish_and_compare() >= 7


def test_buffered_rounds_with_strong_compression(tmp_path):
    flags = ("--buffer-size", 2, "--compression", "strong")
    with BufferedCluster(tmp_path, tmp_path / "store", "Noisy", flags=flags) as cluster:
        for fault in (chaos.aggregator_killed, chaos.worker_killed, chaos.link_cut):
            cluster.suffer(fault)
        assert cluster.finish_and_compare() >= 6


def test_a_job_through_a_relay(tmp_path):
    with chaos.Cluster(tmp_path, tmp_path / "store", "Carrying", relayed="ab") as cluster:
        for fault in (chaos.plant_loses_power, chaos.aggregator_killed, chaos.rolling_restart):
            cluster.suffer(fault)
        assert cluster.finish_and_compare() >= 6


def test_an_aggregator_that_is_behind_costs_no_worker_its_state(tmp_path):
    with chaos.Cluster(tmp_path, tmp_path / "store", "Carrying") as cluster:
        cluster.suffer(chaos.second_aggregator)
        assert cluster.finish_and_compare() >= 6


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_either_side_in_mid_training_and_leaves_nothing(tmp_path, monkeypatch, stop):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    with chaos.Cluster(tmp_path, tmp_path / "store", "Noisy", names="a") as cluster:
        cluster.workers["a"].kill()
        worker = cluster.start_worker("a", parameter="pause=3600")
        cluster.aggregator.wait_for_line("'a' has disconnected")
        wait_until(lambda: "has joined" in worker.output)
        for process in (worker, cluster.aggregator):
            process.popen.send_signal(stop)
            output = process.wait(expected=1)
            assert "run the same command to resume" in output
            assert "Traceback" not in output
            with pytest.raises(ProcessLookupError):
                os.killpg(process.popen.pid, 0)
        assert "disconnected: it was stopped" in output
    assert list((tmp_path / "tmp").iterdir()) == []
