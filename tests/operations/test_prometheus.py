"""The metrics, the alert rules and the Grafana file, as Prometheus and promtool see them."""

import json
import math
import os
import re
import subprocess
import time

import pytest
import rig
import yaml
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader
from processes import running, wait_for

RULES = yaml.safe_load((rig.DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
# How each fault changes a real scrape: patterns of series, and their values in promtool's notation.
FAULTS = {
    "RoundhouseDown": {"up": "0x40"},
    "RoundhouseCoreStuck": {'roundhouse_core_unresponsive_seconds{core="1"}': "0+60x40"},
    "RoundhouseMemoryNearlyFull": {
        "roundhouse_memory_pinned_bytes": "91x40",
        "roundhouse_memory_limit_bytes": "100x40",
    },
    "RoundhouseDiskNearlyFull": {"roundhouse_disk_used_bytes": "91x40"},
    "RoundhouseWalFull": {'roundhouse_wal_full{core="1"}': "1x40"},
    "RoundhouseSlowSyncs": {
        r'roundhouse_wal_sync_duration_seconds_bucket{core="1",le="([1-9].*|\+Inf)"}': "0+900x40"
    },
    "RoundhouseLogBacklog": {'roundhouse_log_backlog_bytes{category="orders"}': "0+30000000x40"},
    "RoundhouseLogDestinationDown": {"roundhouse_log_destinations_down": "1x40"},
    "RoundhouseLogsRefused": {"roundhouse_log_out_of_room": "1x40"},
    "RoundhouseBucketErrors": {'roundhouse_volume_bucket_errors_total{.*"put"}': "0+6x40"},
    "RoundhouseReplicaLag": {"roundhouse_replication_lag_seconds{.*}": "0+60x40"},
    "RoundhouseReplicationStopped": {"roundhouse_replication_stopped": "1x40"},
    "RoundhouseBackupOld": {"roundhouse_backup_age_seconds": "100000+60x40"},
}
# The test machine's own disk may be nearly full, and its cores starved.
HEALTHY = {
    "roundhouse_disk_used_bytes": "89x40",
    "roundhouse_disk_size_bytes": "100x40",
    "roundhouse_core_unresponsive_seconds.*": "0x40",
}


@pytest.fixture(scope="module")
def prometheus(loaded):
    prometheus = rig.Prometheus(loaded.folder, loaded)
    with running(prometheus.command):
        wait_for(lambda: prometheus.query("count_over_time(roundhouse_ready[1m]) > 4"))
        yield prometheus


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def has_a_number(prometheus, expression):
    return any(math.isfinite(value) for _, value in prometheus.query(expression))


def test_promtool_accepts_the_metrics_and_the_manual_lists_them(loaded, prometheus):
    text = rig.scrape(loaded)
    promtool("check", "metrics", input=text)
    promtool("check", "rules", rig.DEPLOY / "alerts.yml")
    manual = (rig.DEPLOY.parent / "monitoring.md").read_text()
    names = [name.removeprefix("roundhouse_") for name in re.findall(r"# TYPE (\w+)", text)]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_name_reaches_prometheus_unchanged(prometheus):
    found = prometheus.query("roundhouse_space_tuples")
    assert rig.MARKUP in [labels["space"] for labels, _ in found]
    found = prometheus.query("roundhouse_log_messages_total")
    assert {labels["category"] for labels, _ in found} == {rig.MARKUP, "orders"}


def test_every_grafana_query_returns_data(loaded, prometheus):
    panels = json.loads((rig.DEPLOY / "grafana.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel.get("targets", [])}
    assert len(queries) > 25
    for query in queries:
        query = query.replace("$instance", loaded.http).replace("$__rate_interval", "1m")
        assert has_a_number(prometheus, query), query


def test_every_rule_watches_something_that_the_server_reports(prometheus):
    for rule in RULES:
        assert has_a_number(prometheus, rule["expr"].rsplit(" ", 2)[0]), rule["alert"]


def test_each_rule_fires_on_its_own_fault_and_on_no_other(loaded, prometheus, tmp_path):
    assert set(FAULTS) == {rule["alert"] for rule in RULES}
    watched = set(re.findall(r"roundhouse_\w+", " ".join(rule["expr"] for rule in RULES)))
    real = rig.series(rig.scrape(loaded))
    real = {name: value for name, value in real.items() if name.split("{")[0] in watched}

    def case(alert, changes):
        inputs = []
        for name, value in {**real, "up": 1}.items():
            changed = [new for pattern, new in changes.items() if re.fullmatch(pattern, name)]
            metric, _, labels = name.partition("{")
            series = f'{metric}{{job="roundhouse",instance="db",{labels or "}"}'
            inputs.append({"series": series, "values": [f"{value}x40", *changed][-1]})
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        firing = 'group by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": firing, "eval_time": "30m", "exp_samples": expected}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    cases = [case(alert, HEALTHY | changes) for alert, changes in [(None, {}), *FAULTS.items()]]
    suite = {"rule_files": [str(rig.DEPLOY / "alerts.yml")], "tests": cases}
    (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", tmp_path / "suite.yml")


def test_real_faults_raise_their_alerts(idle):
    def is_raised(alert):
        return prometheus.query(f'ALERTS{{alertname="{alert}"}}')

    prometheus = rig.Prometheus(idle.folder, idle)
    with running(prometheus.command):
        os.utime(idle.folder / "data" / "lock", (0, time.time() - 48 * 3600))
        wait_for(lambda: is_raised("RoundhouseBackupOld"))
        assert not is_raised("RoundhouseDown")
        idle.kill()
        wait_for(lambda: is_raised("RoundhouseDown"))


def test_the_counters_match_what_the_generator_sent(idle, tmp_path):
    def counts(*workloads):
        before = rig.series(rig.scrape(idle))
        options = ["--runs", "3", "--duration", "300ms", "--hlog", tmp_path / "run.hlog"]
        subprocess.run(rig.bench_command(idle, *workloads, *options), check=True)
        return {name: n - before.get(name, 0) for name, n in rig.series(rig.scrape(idle)).items()}

    def sent():
        total = HdrHistogram(1, 3600 * 10**9, 3)
        reader = HistogramLogReader(tmp_path / "run.hlog", total)
        while reader.add_next_interval_histogram():
            pass
        return total.get_total_count()

    def of(counted, operation):
        return counted[f'roundhouse_requests_total{{operation="{operation}"}}']

    updating = counts("update")
    assert of(updating, "update") == sent() > 0
    # Making and dropping the table takes the same few selects each time.
    mixed = counts("select", "mixed")
    assert of(mixed, "select") - of(updating, "select") + of(mixed, "update") == sent()
    assert sum(n for name, n in mixed.items() if "request_errors_total" in name) == 0
