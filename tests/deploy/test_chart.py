"""The chart against a real API server."""

import json
import re
import shutil
import tomllib

import pytest

from layaway.shared.settings import Settings
from layaway.shared.settings.loading import load_settings
from tests.deploy.rig import tools
from tests.deploy.rig.cluster import REGISTRY, render, selects
from tests.deploy.rig.pods import decoded
from tests.support.stack import ROOT, wait_until

FULL = ("--values", tools.HERE / "full-values.yaml")
POOL = {"name": "a", "device": "cpu", "models": {"m": {"source": "m.gguf"}}}
GPU_POOL = POOL | {"device": "cuda0"}
DNS_CACHE_SECONDS = 30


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


def test_a_pool_keeps_its_size_when_autoscaling_is_turned_on_and_in_later_upgrades(cluster):
    def size_after_upgrade(**pool):
        pools = json.dumps([POOL | pool])
        cluster.install(namespace, *FULL, "--set-json", f"workers={pools}")
        return cluster.get(namespace, "deployments/layaway-worker-a", "apps/v1")["spec"]["replicas"]

    namespace = cluster.create_namespace("autoscaling")
    assert size_after_upgrade(replicas=3) == 3
    assert size_after_upgrade(autoscaling={"enabled": True}) == 3
    cluster.kubectl("scale", "deployment/layaway-worker-a", "-n", namespace, "--replicas=4")
    assert size_after_upgrade(autoscaling={"enabled": True}, settings={"slots": 2}) == 4


def test_a_value_that_looks_like_yaml_stays_text():
    objects = render("--set=host=::,tls.existingSecret=true1,tls.serverName=a: #b")
    arguments = container_of(objects, "layaway-router")["args"]
    assert {"--host=::", "--tls-server-name=a: #b"} <= set(arguments)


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
        ({"auth": {"keys": {"a": {"key": "in a ConfigMap"}}}}, "key"),
        ({"auth": {"enabled": False, "keys": {"a": {}}}}, "auth.keys needs auth.enabled"),
        ({"scorer": {"settings": {"laya": False}}}, "laya"),
        ({"workers": [POOL | {"device": "gpu"}]}, "device"),
        ({"workers": [POOL | {"models": {}}]}, "models"),
        ({"workers": [GPU_POOL]}, "pool a: cuda0 needs a GPU"),
        ({"workers": [GPU_POOL | {"resources": {"limits": {"cpu": 1}}}]}, "nvidia.com/gpu: 1"),
        ({"workers": [GPU_POOL | {"resources": {"limits": {"nvidia.com/gpu": 0}}}]}, "needs a GPU"),
        ({"workers": [POOL, POOL]}, "two pools are named a"),
        ({"workers": [POOL | {"autoscaling": {"enabled": True}}]}, "prometheusAddress"),
        ({"cache": {"size": "1Gi", "existingClaim": "mine"}}, "not both"),
    ],
)
def test_a_mistake_in_the_values_is_named(tmp_path, values, cause):
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    with pytest.raises(tools.ToolError, match=cause):
        render("--values", tmp_path / "values.yaml")


@pytest.mark.parametrize(
    "gpu",
    [
        {"resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}},
        {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}]},
        {"runtimeClassName": "nvidia"},
    ],
)
def test_a_cuda_pool_may_get_its_card_in_another_way(gpu):
    objects = render("--set-json", f"workers={json.dumps([GPU_POOL | gpu])}")
    assert "worker-cuda" in container_of(objects, "layaway-worker-a")["image"]


def test_the_manuals_examples_install(cluster, tmp_path):
    examples = re.findall("```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    namespace = cluster.create_namespace("manual")
    arguments = []
    # The first is a whole fleet, and each later one adds to it.
    for number, values in enumerate(examples):
        (file := tmp_path / f"values-{number}.yaml").write_text(values)
        arguments += ["--values", file]
        cluster.install(namespace, *arguments)
    assert len(cluster.get(namespace, "scaledobjects", "keda.sh/v1alpha1")) == 1

    gpu = cluster.get(namespace, "deployments/layaway-worker-gpu", "apps/v1")
    pod = gpu["spec"]["template"]["spec"]
    assert "nodeSelector" not in pod, "each cloud labels its GPU nodes differently"
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu"]
    assert {"cpu", "memory"} <= pod["containers"][0]["resources"]["requests"].keys()


def test_the_notes_say_what_to_do_about_a_shared_cache_that_cannot_be_written(cluster):
    notes = cluster.install(cluster.create_namespace("cache"), "--set=cache.size=1Gi")
    assert "supplementalGroups" in notes


def test_an_upstream_gets_a_pod_that_takes_its_key_from_a_secret(cluster):
    given = {"name": "vllm", "url": "http://vllm.svc:8000", "existingSecret": "theirs"}
    options = {"aliases": {"org/m-3.5": "m"}, "slots": 8}
    values = f"--set-json=upstreams={json.dumps([given | {'options': options}])}"
    objects = render(values)
    (upstream,) = settings_of(objects, "layaway-worker-vllm").upstreams
    assert (upstream.url, upstream.aliases, upstream.slots) == (given["url"], *options.values())
    variables = {it["name"]: it for it in container_of(objects, "layaway-worker-vllm")["env"]}
    assert variables[upstream.api_key_variable]["valueFrom"]["secretKeyRef"]["name"] == "theirs"
    cluster.install(cluster.create_namespace("upstream"), values)


def test_the_registry_has_no_default():
    with pytest.raises(tools.ToolError, match="registry"):
        tools.run("helm", "template", tools.CHART)


def test_the_schema_allows_every_setting_that_the_chart_does_not_set_itself():
    schema = json.loads((tools.CHART / "values.schema.json").read_text())
    allowed = set(schema["definitions"]["settings"]["propertyNames"]["enum"])
    keys = {field.alias or name for name, field in Settings.model_fields.items()}
    the_charts_own = {
        *("host", "grpc_port", "http_port", "drain_delay", "drain_timeout"),
        *("api_key", "keys", "operator_key", "service_key"),
        *("keys_dir", "reload_interval", "join_port", "fleet_port"),
        *("tls_cert", "tls_key", "tls_ca", "tls_server_name"),
        *("name", "device", "upstream", "models", "state_dir"),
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


@pytest.mark.parametrize("name", ["layaway-worker-cpu", "layaway-scorer"])
def test_a_pod_that_is_stopped_serves_until_dns_shows_its_successor(full, name):
    flags = dict(each.split("=") for each in container_of(full, name)["args"])
    delay, timeout = int(flags["--drain-delay"]), int(flags["--drain-timeout"])
    pod = full["Deployment", name]["spec"]["template"]["spec"]

    assert delay > DNS_CACHE_SECONDS + Settings().dns_interval
    assert pod["terminationGracePeriodSeconds"] > delay + timeout
    assert container_of(full, name)["livenessProbe"]["terminationGracePeriodSeconds"] < delay


def test_routers_are_given_the_address_of_each_of_several_scorers(full):
    service = full["Service", "layaway-scorers"]["spec"]

    assert settings_of(full, "layaway-router").scorer == "dns:layaway-scorers.default.svc:50051"
    assert service["clusterIP"] == "None"
    assert selects(service["selector"], full["Deployment", "layaway-scorer"]["spec"]["template"])


@pytest.mark.parametrize("private", [True, False])
def test_prometheus_trusts_a_private_authority_without_mutual_tls(private):
    objects = render(*FULL, f"--set=tls.mutual=false,tls.privateAuthority={private}")
    (endpoint,) = objects["ServiceMonitor", "layaway-router"]["spec"]["endpoints"]
    assert ("ca" in endpoint["tlsConfig"]) == private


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


def test_named_keys_reach_the_routers_with_their_terms_and_secrets(tmp_path):
    keys = {"chat-app": {"weight": 0.5, "tokens_per_minute": 2_000_000}, "editor": {}}
    objects = render("--set-json", f"auth.keys={json.dumps(keys)}")
    secret = decoded(objects["Secret", "layaway-keys"])
    for name, key in secret.items():
        (tmp_path / name).write_text(key)
    config = tmp_path / "layaway.toml"
    config.write_text(objects["ConfigMap", "layaway-router"]["data"]["layaway.toml"])
    tables = load_settings({"keys_dir": tmp_path}, config=config, environment={}).keys
    assert {name: table.model_dump(exclude_unset=True) for name, table in tables.items()} == {
        name: terms | {"key": secret[f"key-{name}"]} for name, terms in keys.items()
    }


def test_each_service_is_given_only_the_secrets_that_it_needs(full):
    def secrets(name):
        sources = (each.get("valueFrom", {}) for each in container_of(full, name)["env"])
        return {each["secretKeyRef"]["key"] for each in sources if "secretKeyRef" in each}

    def mounts_the_keys(name):
        return "keys" in [mount["name"] for mount in container_of(full, name)["volumeMounts"]]

    assert mounts_the_keys("layaway-router")
    assert not (mounts_the_keys("layaway-worker-cpu") or mounts_the_keys("layaway-scorer"))
    assert secrets("layaway-worker-cpu") == secrets("layaway-scorer") == {"service-key", "token"}


def test_policies_admit_routers_to_the_scorer_and_routers_and_workers_to_workers(full):
    pods = {
        name: each["spec"]["template"]
        for (kind, name), each in full.items()
        if kind == "Deployment"
    }
    policies = [each["spec"] for (kind, _), each in full.items() if kind == "NetworkPolicy"]
    workers = pods.keys() - {"layaway-router", "layaway-scorer"}
    assert len(workers) > 1
    for name in pods.keys() - {"layaway-router"}:
        (policy,) = (p for p in policies if selects(p["podSelector"]["matchLabels"], pods[name]))
        (rule,) = (rule for rule in policy["ingress"] if {"port": 50051} in rule["ports"])
        peers = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
        admitted = {n for n, pod in pods.items() if any(selects(peer, pod) for peer in peers)}
        assert admitted == {"layaway-router", *(workers if name in workers else ())}


def test_what_is_turned_off_leaves_no_trace():
    off = "scorer.enabled=false,auth.enabled=false,networkPolicy.enabled=false"
    objects = render(f"--set={off},tls.existingSecret=tls,tls.mutual=false")

    assert not {"Secret", "NetworkPolicy"} & {kind for kind, _ in objects}
    assert "scorer" not in json.dumps(list(objects.values()))
    assert "tls" not in json.dumps(objects["Deployment", "layaway-worker-cpu"])
    assert "--tls-ca" not in json.dumps(container_of(objects, "layaway-router"))
    assert container_of(objects, "layaway-router")["livenessProbe"]["httpGet"]["scheme"] == "HTTPS"
