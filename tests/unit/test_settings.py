import re
import subprocess
import sys

import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.errors import ConfigError
from tests.support.runs import ROOT


def test_values_come_from_the_environment_as_a_recipe_spells_them(monkeypatch):
    monkeypatch.setenv("OMNI_GRPO_WATCHDOG", "False")
    monkeypatch.setenv("OMNI_GRPO_STALL_TIMEOUT", "7.5")
    settings = Settings.load()
    assert (settings.watchdog, settings.stall_timeout) == (False, 7.5)
    assert settings.deadlines() == {"stall_timeout": 7.5}


def test_a_misspelt_name_suggests_the_right_one(monkeypatch):
    monkeypatch.setenv("OMNI_GRPO_STAL_TIMEOUT", "5")
    with pytest.raises(ConfigError, match="Did you mean OMNI_GRPO_STALL_TIMEOUT"):
        Settings.load()


def test_what_kubernetes_sets_for_a_service_named_omni_grpo_is_no_setting(monkeypatch):
    address = "tcp://10.0.0.1:8000"
    links = {"SERVICE_HOST": "x", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP": "8000", "PORT": address}
    links |= {"PORT_8000_TCP": address, "PORT_8000_TCP_ADDR": "10.0.0.1", "PORT_8000_TCP_PROTO": "tcp"}
    for name, value in links.items():
        for service in ("OMNI_GRPO", "OMNI_GRPO_JUDGE"):
            monkeypatch.setenv(f"{service}_{name}", value)
    assert Settings.load().judge_url is None
    monkeypatch.setenv("OMNI_GRPO_SERVER_PORT", "8000")
    with pytest.raises(ConfigError, match="OMNI_GRPO_SERVER_PORT is not a setting"):
        Settings.load()


@pytest.mark.parametrize("value", ["soon", "0", "-3", "inf", "nan", ""])
def test_a_deadline_must_be_a_positive_number(monkeypatch, value):
    monkeypatch.setenv("OMNI_GRPO_SYNC_TIMEOUT", value)
    with pytest.raises(ConfigError, match=f"OMNI_GRPO_SYNC_TIMEOUT='{value}'"):
        Settings.load()


def test_the_api_key_stays_out_of_the_log(monkeypatch):
    monkeypatch.setenv("OMNI_GRPO_API_KEY", "sesame")
    assert "OMNI_GRPO_API_KEY" in Settings.load().changed()
    assert "sesame" not in str(Settings.load().changed())


def test_by_default_any_stall_is_reported_within_ten_minutes():
    settings = Settings()
    deadlines = [settings.stall_timeout, settings.sync_timeout, settings.watchdog_deadline, settings.save_timeout]
    assert max(deadlines) + 15 <= 600


def test_the_docs_list_exactly_the_settings():
    documented = set(re.findall(r"^\| `OMNI_GRPO_(\w+)`", (ROOT / "docs" / "settings.md").read_text(), re.M))
    assert documented == {name.upper() for name in Settings.model_fields}


def test_importing_the_package_loads_no_host():
    code = "import sys, swift_omni_grpo.cli; from swift_omni_grpo import reward, Settings; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"swift", "vllm", "torch", "transformers"} & set(loaded)
