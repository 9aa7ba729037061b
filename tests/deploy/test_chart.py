"""The chart against a real API server."""

import json
import re
import shutil
import tomllib

import pytest

from layaway.shared.settings import Settings
from tests.deploy.rig import tools
from tests.deploy.rig.cluster import REGISTRY, render, selects
from tests.deploy.rig.pods import decoded
from tests.support.stack import ROOT, wait_until

FULL = ("--values", tools.HERE / "full-values.yaml")
POOL = {"name": "a", "device": "cpu", "models": {"m": {"source": "m.gguf"}}}


@pytest.fixture(scope="module")
def full():
    return render(*FULL)


def settings_of(objects, name):
    text = objects["ConfigMap", name]["data"]["layaway.toml"]
    return Settings.model_validate(tomllib.loads(text))


def container_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(("name", "values", "pods"), [("plain", (), 4), ("full", FULL, 8)])
def test_it_installs_and_its_pods_meet_the_restricted_standard(cluster, name, values, pods):
    tools.run("helm", "lint", "--strict", tools.CHART, REGISTRY, *values)
    namespace = cluster.create_namespace(name)
    cluster.install(namespace, *values)
    manifest = cluster.helm("get", "manifest", "layaway", f"--namespace={namespace}")
    strictly = ("--validate=strict", "--dry-run=server", "--filename=-")
    cluster.kubectl("replace", *strictly, stdin=manifest)
    wait_until(lambda: len(cluster.get(namespace, "pods")) == pods, what="pods to be admitted")


@pytest.mark.parametrize(
    ("template", "field"),
    [("_pod.tpl", "livenessProbe"), ("_autoscaler.tpl", "maxReplicaCount")],
)
def test_this_server_would_refuse_a_misspelt_field(cluster, tmp_path, template, field):
    file = shutil.copytree(tools.CHART, tmp_path / "chart") / "templates" / template
    file.write_text(file.read_text().replace(field, f"{field}s"))
    with pytest.raises(tools.ToolError, match=f"{field}s"):
        cluster.install(cluster.create_namespace(field.lower()), *FULL, chart=tmp_path / "chart")


def test_generated_keys_differ_and_outlive_an_upgrade(cluster):
    namespace = cluster.create_namespace("keys")
    cluster.install(namespace)
    keys = decoded(cluster.get(namespace, "secrets/layaway-keys"))
    cluster.install(namespace, "--set=router.replicas=1")

    assert len(set(keys.values())) == 3
    assert decoded(cluster.get(namespace, "secrets/layaway-keys")) == keys


def test_the_longest_names_still_install(cluster):
    namespace = cluster.create_namespace("long")
    pools = json.dumps([POOL | {"name": "p" * 20}])
    flags = (REGISTRY, f"--namespace={namespace}", "--set-json", f"workers={pools}")
    cluster.helm("install", "r" * 53, tools.CHART, *flags)
    wait_until(lambda: len(cluster.get(namespace, "pods")) == 4)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"routers": {}}, "routers"),
        ({"router": {"replica": 2}}, "replica"),
        ({"router": {"settings": {"polcy": "laya"}}}, "polcy"),
        ({"router": {"settings": {"api_key": "in a ConfigMap"}}}, "api_key"),
        ({"scorer": {"settings": {"laya": False}}}, "laya"),
        ({"workers": [POOL | {"device": "gpu"}]}, "device"),
        ({"workers": [POOL | {"models": {}}]}, "models"),
        ({"workers": [POOL, POOL]}, "two pools are named a"),
        ({"workers": [POOL | {"autoscaling": {"enabled": True}}]}, "prometheusAddress"),
        ({"cache": {"size": "1Gi", "existingClaim": "mine"}}, "not both"),
    ],
)
def test_a_mistake_in_the_values_is_named(tmp_path, values, cause):
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    with pytest.raises(tools.ToolError, match=cause):
        render("--values", tmp_path / "values.yaml")


def test_the_manuals_example_installs(cluster, tmp_path):
    (values,) = re.findall("```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    (tmp_path / "values.yaml").write_text(values)
    namespace = cluster.create_namespace("manual")
    cluster.install(namespace, "--values", tmp_path / "values.yaml")
    assert len(cluster.get(namespace, "scaledobjects", "keda.sh/v1alpha1")) == 1


def test_the_registry_has_no_default():
    with pytest.raises(tools.ToolError, match="registry"):
        tools.run("helm", "template", tools.CHART)


def test_the_schema_allows_every_setting_that_the_chart_does_not_set_itself():
    schema = json.loads((tools.CHART / "values.schema.json").read_text())
    allowed = set(schema["definitions"]["settings"]["propertyNames"]["enum"])
    keys = {field.alias or name for name, field in Settings.model_fields.items()}
    the_charts_own = {
        *("host", "grpc_port", "http_port", "drain_delay", "drain_timeout"),
        *("api_key", "operator_key", "service_key"),
        *("tls_cert", "tls_key", "tls_ca", "tls_server_name"),
        *("name", "device", "models", "state_dir"),
    }
    assert allowed == keys - the_charts_own


def test_default_settings_are_valid_and_point_at_the_services():
    objects = render("--namespace=ai")
    router = settings_of(objects, "layaway-router")

    assert router.workers == ["dns:layaway-workers.ai.svc:50051"]
    assert router.scorer == "layaway-scorer.ai.svc:50051"
    assert objects["Service", "layaway-workers"]["spec"]["clusterIP"] == "None"
    assert objects["Deployment", "layaway-router"]["spec"]["replicas"] == 2
    assert settings_of(objects, "layaway-worker-cpu").preload
    assert settings_of(objects, "layaway-scorer").laya == Settings().laya


def test_values_reach_the_settings_unchanged(full):
    router, gpu = settings_of(full, "layaway-router"), settings_of(full, "layaway-worker-gpu")

    assert router.workers[1:] == ["desktop.example.com:50051"]
    assert router.max_queue == 1_000_000
    assert router.rules[0].model in gpu.models
    assert (gpu.devices, gpu.slots, gpu.preload) == (["cuda0+cuda1"], 8, False)
    assert (gpu.state_memory, gpu.state_disk) == (2 << 30, 8 << 30)
    assert gpu.models["chat"].sampling.mirostat == 2


def test_a_pool_gets_its_devices_image_and_its_own_zeros(full):
    images = [
        container_of(full, f"layaway-worker-{pool}")["image"] for pool in ("gpu", "integrated")
    ]
    gpu = full["Deployment", "layaway-worker-gpu"]["spec"]

    assert images == [
        f"registry.example/layaway-worker-{kind}:0.1.0" for kind in ("cuda", "vulkan")
    ]
    assert full["Deployment", "layaway-worker-integrated"]["spec"]["replicas"] == 0
    assert gpu["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert "replicas" not in gpu, "an upgrade would undo the autoscaler's choice"


def test_each_service_is_given_only_the_secrets_that_it_needs(full):
    def secrets(name):
        sources = (each.get("valueFrom", {}) for each in container_of(full, name)["env"])
        return {each["secretKeyRef"]["key"] for each in sources if "secretKeyRef" in each}

    assert secrets("layaway-router") == {"api-keys", "operator-key", "service-key"}
    assert secrets("layaway-worker-cpu") == secrets("layaway-scorer") == {"service-key", "token"}


def test_policies_admit_only_routers_to_the_grpc_of_workers_and_the_scorer(full):
    pods = {
        name: each["spec"]["template"]
        for (kind, name), each in full.items()
        if kind == "Deployment"
    }
    policies = [each["spec"] for (kind, _), each in full.items() if kind == "NetworkPolicy"]
    for name in pods.keys() - {"layaway-router"}:
        (policy,) = (p for p in policies if selects(p["podSelector"]["matchLabels"], pods[name]))
        (rule,) = (rule for rule in policy["ingress"] if {"port": "grpc"} in rule["ports"])
        (peer,) = rule["from"]
        admitted = [
            n for n, pod in pods.items() if selects(peer["podSelector"]["matchLabels"], pod)
        ]
        assert admitted == ["layaway-router"]


def test_what_is_turned_off_leaves_no_trace():
    off = "scorer.enabled=false,auth.enabled=false,networkPolicy.enabled=false"
    objects = render(f"--set={off},tls.existingSecret=tls,tls.mutual=false")

    assert not {"Secret", "NetworkPolicy"} & {kind for kind, _ in objects}
    assert "scorer" not in json.dumps(list(objects.values()))
    assert "tls" not in json.dumps(objects["Deployment", "layaway-worker-cpu"])
    assert "--tls-ca" not in json.dumps(container_of(objects, "layaway-router"))
    assert container_of(objects, "layaway-router")["livenessProbe"]["httpGet"]["scheme"] == "HTTPS"
