"""The chart renders to valid manifests, and its pods' own commands and mounts make a mesh."""

import json
import re
from urllib.request import Request

import pytest
import trustme
import yaml
from kubernetes_validate import ValidationError, validate

from cellmesh.cell.config import configure
from tests.support.cli import Cli, environment
from tests.support.etcd import Etcd
from tests.support.needs import ROOT
from tests.support.stage import DEPLOY, answers, call, image, tool

CHART, EXAMPLE = DEPLOY / "helm/cellmesh", DEPLOY / "helm/example-values.yaml"
EVERYTHING = (
    "--set=gpu.count=2,store.loginSecret=login,serviceAccountName=cells",
    "--set=secrets.token.secret=tokens,secrets.token.key=crm,config.cost=3,podAnnotations.team=platform",
    "--set=services.size=5Gi,services.storageClass=fast,config.services.buckets.b.folder=exports",
    "--set=env[0].name=TZ,env[0].value=UTC",
    f"--set-file=skillFiles.greeting={DEPLOY / 'compose/config/skills.py'}",
)
PLAIN = (
    "--set=tls.secret=,tls.encryptedElsewhere=true,store.tlsSecret=,identity.ledgerSecret=,region=",
    "--set=topology.tier=fast,metrics.tokenSecret=,store.loginSecret=login",
)


def template(*flags, status=0):
    return call(
        tool("helm"), "template", "eu", CHART, "--namespace=mesh", "-f", EXAMPLE, *flags, status=status
    )


def render(*flags):
    documents = filter(None, yaml.safe_load_all(template(*flags).stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


@pytest.mark.parametrize("flags", [(), EVERYTHING, PLAIN], ids=["example", "everything", "plain"])
def test_it_renders_to_valid_manifests_and_a_valid_config(flags, tmp_path):
    call(tool("helm"), "lint", "--strict", CHART, "-f", EXAMPLE, *flags)
    manifests = render(*flags)
    assert len(manifests) == 5
    for manifest in manifests.values():
        for version in ("1.25", "1.37"):
            validate(manifest, version, strict=True)
    (tmp_path / "cell.yaml").write_text(manifests["ConfigMap", "eu"]["data"]["cell.yaml"])
    config, pod = (
        configure(tmp_path / "cell.yaml"),
        manifests["StatefulSet", "eu"]["spec"]["template"]["spec"],
    )
    assert bool(config.tls.cert) != config.encrypted_elsewhere
    variables = {each["name"] for each in pod["containers"][0]["env"]}
    assert ("CELLMESH_ALLOW_HTTP" in variables) == config.encrypted_elsewhere
    assert pod["terminationGracePeriodSeconds"] > config.drain_seconds + 5
    assert pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == ("2" if config.gpu else None)
    assert pod["nodeSelector"].get("topology.kubernetes.io/region") == (config.topology or {}).get("region")


def test_the_schema_check_notices_a_misspelt_field():
    manifest = render()["StatefulSet", "eu"]
    manifest["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(ValidationError):
        validate(manifest, "1.37", strict=True)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("tls.secret=", "must be encrypted"),
        ("blobs.address=", "one shared blob store"),
        ("identity.secret=", "identity.secret"),
        ("store.address=/data/store.db", "store/address"),
        ("config.listen=0.0.0.0:80", "config.listen is set by the chart"),
        ("config.metrics_token=in-clear", "config.metrics_token is set by the chart"),
        ("replica=2", "replica"),
    ],
)
def test_values_that_cannot_work_are_refused(values, complaint):
    assert complaint in template(f"--set={values}", status=1).stderr


def enrol_as_the_manual_says(folder):
    """Gives the secrets that its `kubectl create secret` commands would make."""
    page = (ROOT / "docs/deployment.md").read_text()
    script = re.search(r"```sh\n# Enrol the pool\n(.*?)```", page, re.DOTALL)[1]
    call("bash", "-ec", 'kubectl() { echo "$@" >>kubectl.log; }\n' + script, cwd=folder, env=environment())
    return {
        line.split()[3]: {
            key: (folder / file).read_bytes() for key, file in re.findall(r"file=(\S+?)=(\S+)", line)
        }
        for line in (folder / "kubectl.log").read_text().splitlines()
    }


def files_of(volume, config, secrets):
    if "configMap" in volume:
        return {name: text.encode() for name, text in config.items()}
    if "secret" in volume:
        return secrets[volume["secret"]["secretName"]]
    sources = [source["secret"] for source in volume.get("projected", {}).get("sources", ())]
    return {item["path"]: secrets[each["name"]][item["key"]] for each in sources for item in each["items"]}


def start_pod(stage, name, manifests, secrets):
    spec = manifests["StatefulSet", "eu"]["spec"]
    pod = spec["template"]["spec"]
    (container,), volumes, mounts = pod["containers"], {each["name"]: each for each in pod["volumes"]}, {}
    volumes |= {each["metadata"]["name"]: {} for each in spec["volumeClaimTemplates"]}
    for mount in container["volumeMounts"]:
        volume = volumes[mount["name"]]
        folder = stage.folder / ("claims" if "persistentVolumeClaim" in volume else name) / mount["name"]
        if "emptyDir" not in volume:
            mounts[mount["mountPath"]] = folder
        for path, data in files_of(volume, manifests["ConfigMap", "eu"]["data"], secrets).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    entry, variables = image()
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            variables[variable["name"]] = secrets[reference["name"]][reference["key"]].decode()
        else:
            variables[variable["name"]] = name if "fieldRef" in source else variable["value"]
    box = stage.box(f"{name}.eu-peers.mesh.svc", mounts, variables)
    box.localise(mounts["/etc/cellmesh/config"] / "cell.yaml")
    box.start(
        entry + [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], arg) for arg in container["args"]]
    )
    return box


def test_its_pods_run_a_workflow_over_tls_without_the_root_key(stage):
    folder, authority, pods = stage.folder, trustme.CA(), ("eu-0", "eu-1")
    secrets = enrol_as_the_manual_says(folder)
    secrets["eu-identity"]["root.key"] = b"put there by mistake"
    issued = authority.issue_cert(*(stage.address(f"{pod}.eu-peers.mesh.svc") for pod in pods))
    pems = {
        "ca.crt": authority.cert_pem,
        "tls.crt": issued.cert_chain_pems[0],
        "tls.key": issued.private_key_pem,
    }
    secrets["eu-tls"] = {name: pem.bytes() for name, pem in pems.items()}
    secrets |= {
        "login": {"username": b"cell", "password": b"test-password"},
        "tokens": {"crm": b"test-token"},
        "scrape": {"token": b"test-scraper"},
    }
    with Etcd(folder / "etcd", tls=True) as etcd:
        etcd.require_login("cell", "test-password")
        names = {"ca.crt": "ca", "tls.crt": "cert", "tls.key": "key"}
        secrets["etcd-client"] = {
            key: (folder / f"etcd/{name}.pem").read_bytes() for key, name in names.items()
        }
        stage.hosts["etcd.store.svc"], port = etcd.members[0].target.split(":")
        manifests = render(
            *EVERYTHING,
            f"--set=store.address=etcds://etcd.store.svc:{port},blobs.address=,blobs.secret=,blobs.claim=blobs",
        )
        boxes = [start_pod(stage, pod, manifests, secrets) for pod in pods]
        pod = manifests["StatefulSet", "eu"]["spec"]["template"]["spec"]
        for box in boxes:
            for kind in ("startup", "liveness", "readiness"):
                probe = pod["containers"][0][f"{kind}Probe"]["httpGet"]
                url = f"{probe['scheme'].lower()}://{box.address}:7400{probe['path']}"
                box.wait_until(lambda: answers(url, folder / "eu-0/tls/ca.crt"))  # noqa: B023
        metrics, ca = f"https://{boxes[0].address}:7400/metrics", folder / "eu-0/tls/ca.crt"
        assert answers(Request(metrics, headers={"Authorization": "Bearer test-scraper"}), ca)
        assert not answers(metrics, ca)
        assert not list(folder.glob("eu-?/**/root.key"))

        def inside(*words):
            return boxes[0].run(["cellmesh", *words, "--config=/etc/cellmesh/config/cell.yaml"]).stdout

        hello = (DEPLOY / "compose/config/hello.yaml").read_text()
        placement = "    placement: {topology: {region: eu-west-1}, clearance: confidential, gpu: true}\n"
        (folder / "hello.yaml").write_text(hello + placement)
        run = json.loads(inside("start", "hello.yaml", "--json"))["run"]
        assert "Hello, mesh, from eu-" in inside("wait", run)
        assert "4 leaves" in inside("checkpoint", "-o", "checkpoint")  # Two are of the enrolments.
        assert boxes[0].uses_services("--config=/etc/cellmesh/config/cell.yaml", peers=boxes[1:])
        said = inside("admin", "callers", "add", "shop", "--scope=read")  # Signed with the pool's key.
        login = dict(re.findall(r"(CELLMESH_CLIENT_\w+)=(\S+)", said)) | {"CELLMESH_CA_FILE": ca}
        other = f"--url=https://{boxes[1].address}:7400"
        assert run in Cli(folder)("runs", other, env=login).stdout
        report = inside("doctor", "--name=eu-0")
        assert "reached eu-0, eu-1" in report
        assert "the TLS certificate is valid" in report
        for box in boxes:
            box.stop(pod["terminationGracePeriodSeconds"])
