"""The Python clients of Elasticsearch and OpenTelemetry."""

import base64
import json
import logging
from datetime import datetime

import collector
import elasticsearch
import pytest
import servers
from elasticsearch import helpers
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

FIELDS = {
    "text": 'caf\u00e9 "\U0001f682"\n\\',
    "count": -7,
    "share": 0.25,
    "ok": True,
    "list": [1, 2],
}
DOCUMENTS = [{"@timestamp": "2020-02-29T12:00:00Z", "n": n, "in": FIELDS} for n in range(1500)]


def url(server, scheme):
    return f"{scheme}://{server.addresses['http+tls' if scheme == 'https' else 'http']}"


def stored(server, category):
    return [json.loads(line) for line in collector.read(server, category)]


@pytest.mark.parametrize(("scheme", "gzip"), [("http", False), ("https", True)])
def test_elasticsearch(server, tls, scheme, gzip):
    options = {"http_compress": gzip} | ({"ca_certs": tls.ca} if scheme == "https" else {})
    login, index = ("admin", servers.PASSWORD), f"shop-{scheme}"
    client = elasticsearch.Elasticsearch(url(server, scheme), basic_auth=login, **options)
    assert client.ping() and client.info()["version"]["number"].startswith("8.")
    actions = [{"_index": index, "_source": document} for document in DOCUMENTS]
    assert helpers.bulk(client, actions) == (len(DOCUMENTS), [])
    assert client.index(index=index, document=FIELDS)["result"] == "created"
    assert client.create(index=index, id="a/b", document=FIELDS)["_id"] == "a/b"

    mixed = [{"_op_type": "delete", "_id": "1"}, {"_op_type": "create", "_source": FIELDS}]
    taken, [failure] = helpers.bulk(client, mixed, index=index, raise_on_error=False)
    assert taken == 1 and "can only be added to" in failure["delete"]["error"]["reason"]
    with pytest.raises(elasticsearch.AuthenticationException):
        client.options(basic_auth=("admin", "wrong")).index(index=index, document=FIELDS)
    assert stored(server, index) == [*DOCUMENTS, FIELDS, FIELDS, FIELDS]


@pytest.mark.parametrize(
    ("scheme", "compression"), [("http", Compression.NoCompression), ("https", Compression.Gzip)]
)
def test_opentelemetry(server, tls, caplog, monkeypatch, scheme, compression):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # This variable would beat the exporter's own setting.
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", tls.ca)
    login = base64.b64encode(f"admin:{servers.PASSWORD}".encode()).decode()
    exporter = OTLPLogExporter(
        endpoint=f"{url(server, scheme)}/v1/logs",
        headers={"Authorization": f"Basic {login}"},
        certificate_file=tls.ca,
        compression=compression,
    )
    resource = {"service.name": f"cart-{scheme}", "host.name": "web1"}
    provider = LoggerProvider(resource=Resource(resource))
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    logger = provider.get_logger("checkout", "1.2")
    second = int(datetime.fromisoformat("2020-02-29T12:00:00+00:00").timestamp()) * 10**9
    with TracerProvider().get_tracer("test").start_as_current_span("pay") as span:
        for number, body in enumerate(DOCUMENTS):
            logger.emit(
                timestamp=second + number,
                observed_timestamp=second,
                severity_number=SeverityNumber.WARN,
                severity_text="WARN",
                body=body,
                attributes=FIELDS,
            )
    provider.shutdown()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []

    trace = span.get_span_context()
    shared = {
        "observed_time": "2020-02-29T12:00:00.000000000Z",
        "severity": "WARN",
        "severity_number": 13,
        "attributes": FIELDS,
        "trace_id": f"{trace.trace_id:032x}",
        "span_id": f"{trace.span_id:016x}",
        "flags": int(trace.trace_flags),
        "resource": resource,
        "scope": "checkout",
        "scope_version": "1.2",
    }
    assert stored(server, resource["service.name"]) == [
        {"time": f"2020-02-29T12:00:00.{number:09}Z", "body": body, **shared}
        for number, body in enumerate(DOCUMENTS)
    ]
