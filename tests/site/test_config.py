import pytest

from sedna_like import CertificateFolder
from sedna_like.errors import InputError
from sedna_like.site.config import read_config
from tests.support.processes import ROOT
from tests.support.sites import write_site

TOP = 'hub = "127.0.0.1:1"\nname = "north"'


def test_paths_start_from_the_folder_and_a_budget_gets_its_ledger(tmp_path):
    data = 'min-count = 10\nwithhold = "metrics"\nmissing = 0\nepsilon = 8\ndelta = 1e-5'
    heart = read_config(write_site(tmp_path, data=data).path).data["heart"]
    assert heart.train_data == str(tmp_path / "heart.csv")
    assert heart.ledger == tmp_path / "ledgers" / "heart.ledger"
    assert (heart.policy.min_count, heart.policy.withhold) == (10, ("metrics",))
    assert (heart.reading.ignore, float(heart.reading.missing)) == (("id",), 0)


@pytest.mark.parametrize(
    ("top", "data", "expected"),
    [
        (TOP, "min_cuont = 10", "Did you mean min_count"),
        (TOP + "\nmin_count = 10", "", "belongs to a data set"),
        (TOP, "max_jobs = 1", "belongs at the top"),
        (TOP, 'require_secure_aggregation = "no"', "Expected `bool`"),
        (TOP + '\ninsecure = "false"', "", "Expected `bool`"),
        (TOP, "min_count = 5\nmin-count = 1", "given twice"),
        (TOP, 'audit_log = "other"', "no setting 'audit_log'"),
        (TOP, "epsilon = 1", "Give delta too"),
        (TOP, '[data."../up"]\ntrain_data = "heart.csv"', "cannot be the name of a data set"),
        (TOP, "[data.empty]", "Give train_data"),
        (TOP, 'valid_data = "C:\\data"', "single quotes"),
        (TOP + "\nformat_version = 2", "", "Upgrade"),
        (TOP + "\nmax_jobs = 0", "", "max_jobs is 0"),
        ('name = "north"', "", "names no hub"),
        ('hub = "127.0.0.1:1"', "", "does not name the site"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(tmp_path, top, data, expected):
    with pytest.raises(InputError, match=expected):
        read_config(write_site(tmp_path, top, data).path)


def test_the_same_rows_cannot_get_a_second_budget(tmp_path):
    budget = "epsilon = 8\ndelta = 1e-5"
    twin = f'{budget}\n[data.twin]\ntrain_data = "./heart.csv"\n{budget}'
    with pytest.raises(InputError, match="have one file"):
        read_config(write_site(tmp_path, data=twin).path)
    (tmp_path / "ledgers").mkdir()
    (tmp_path / "ledgers" / "old-name.ledger").touch()
    with pytest.raises(InputError, match="would start a new ledger"):
        read_config(write_site(tmp_path, data=budget).path)
    read_config(write_site(tmp_path, data=f'{budget}\nledger = "ledgers/old-name.ledger"').path)


def test_the_manual_shows_a_valid_file(tmp_path):
    CertificateFolder(tmp_path / "certs").add(federation="net", workers=["north"])
    (tmp_path / "certs/workers/north").rename(tmp_path / "tls")
    manual = (ROOT / "docs/guides/set-up-a-site.md").read_text()
    (tmp_path / "site.toml").write_text(manual.split("```toml\n")[1].partition("```")[0])
    config = read_config(tmp_path)
    assert (config.name, config.data["heart"].policy.min_count) == ("north", 10)
