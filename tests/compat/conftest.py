import pytest


@pytest.fixture
def env(monkeypatch, tmp_path):
    """Set Sedna's variables. What a job writes by default goes to `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def env(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    env(BACKEND_TYPE="SKLEARN")
    return env
