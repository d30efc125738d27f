"""A job that names a built-in analysis in the place of an estimator."""

import numpy as np
import pandas as pd
import pytest

from sedna_like.analyses import Regression
from sedna_like.data import load
from sedna_like.errors import JobError
from tests.support.hubs import SITES
from tests.support.jobs import finish
from tests.support.sites import write_site

pytestmark = pytest.mark.slow


def test_a_regression_at_real_sites_equals_the_pooled_fit(net, command):
    sites = []
    for seed, name in enumerate(SITES):
        top = f'hub = "{net.address}"\ntls_dir = "{net.tls_dir(name)}"'
        sites.append(write_site(net.folder / name, top, seed=seed))
        command("site", "run", "--folder", sites[-1].path)
    net.submit(analysis="regression", sites=SITES, label="ill", param={"family": "gaussian"})
    for site in sites:
        site.accept("risk")
    assert "sedna-like history" in net.wait_for("risk", "finished").next_step
    pooled = pd.concat(pd.read_csv(site.path / "heart.csv") for site in sites)
    inputs = np.column_stack([np.ones(len(pooled)), pooled.age, pooled.pulse])
    result = net.checkpoint()
    assert result.table.coef.tolist() == pytest.approx(np.linalg.lstsq(inputs, pooled.ill)[0])
    assert result.record.protections == {"secure_aggregation": True}


def test_two_sites_disclose_their_sums_and_a_third_only_evaluates(net, command):
    sites = []
    for seed, name in enumerate(SITES):
        top = f'hub = "{net.address}"\ntls_dir = "{net.tls_dir(name)}"'
        shown = "metrics" if name == "west" else "statistics"
        sites.append(write_site(net.folder / name, top, f'disclose = ["{shown}"]', seed))
        if name == "west":
            config = sites[-1].path / "site.toml"
            config.write_text(config.read_text().replace("train_data", "valid_data"))
        command("site", "run", "--folder", sites[-1].path)
    net.submit(analysis="regression", sites=SITES, label="ill")
    for site in sites:
        site.accept("risk")
    net.wait_for("risk", "finished")
    result = net.checkpoint()
    assert (result.notes["rows"], result._analysis.is_masked) == (40 + 47, False)
    assert 0 < result.eval_metrics["rmse"] < 0.5


def test_an_analysis_that_has_no_solution_fails_with_the_reason(net):
    net.open(analysis="regression", sites=SITES, param={"family": "binomial"})
    workers = []
    for seed, name in enumerate(SITES):
        table = write_site(net.folder / name, seed=seed).path / "heart.csv"
        data = load(table, label="ill", ignore="id")
        workers.append(net.worker(name, estimator=Regression(family="binomial"), data=data))
    assert "ridge" in net.wait_for("risk", "failed").summary
    with pytest.raises(JobError, match="has failed at the hub"):
        finish(*workers)
