"""Containers, pods and namespaces by the names that people know, on a made-up host."""

import json
import os
from types import SimpleNamespace

import pytest

from pktrace.kernel import containers, namespaces, roots, runtimes
from pktrace.kernel.containers import Identity, from_cgroup
from pktrace.kernel.host import read_text
from pktrace.kernel.namespaces import Directory

DOCKER, PODMAN, APP, PAUSE, STRANGER = (digits * 32 for digits in ("d0", "b1", "a2", "c3", "e4"))
UID, STATIC_UID = "0f3c1a52-7b1e-4c55-9d0a-3e5f6a7b8c9d", "9b" * 16
POD_SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice"
IN_POD = Identity(APP, "nginx", "shop/web-0")


class Host:
    """A folder that stands for /. A namespace is a file there, and its inode the file's."""

    def __init__(self, root):
        self.root = root

    def path(self, path):
        return path if path.startswith(str(self.root)) else f"{self.root}/{path}"

    def write(self, path, text=""):
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        with open(self.path(path), "w") as file:
            file.write(text)

    def link(self, path, namespace):
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        os.symlink(self.path(f"/namespaces/{namespace}"), self.path(path))

    def process(self, pid, namespace, cgroup):
        self.write(f"/namespaces/{namespace}")
        self.write(f"/proc/{pid}/cgroup", f"0::{cgroup}\n")
        self.link(f"/proc/{pid}/ns/net", namespace)

    def point(self, path, target):
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        os.symlink(target, self.path(path))

    def descend(self, pid, parent, name="app", mounts=None, uid=0):
        self.write(
            f"/proc/{pid}/status", f"Name:\t{name}\nPid:\t{pid}\nPPid:\t{parent}\nUid:\t{uid}\t{uid}\n"
        )
        self.point(f"/proc/{pid}/ns/mnt", f"mnt:[{mounts or pid}]")

    def monitor(self, pid, command, cwd="/", uid=0, cgroup="/"):
        self.process(pid, "host", cgroup)
        self.descend(pid, 1, command.split()[0][:15], mounts=1, uid=uid)
        self.write(f"/proc/{pid}/cmdline", command.replace(" ", "\0") + "\0")
        self.point(f"/proc/{pid}/root", self.root)
        self.point(f"/proc/{pid}/cwd", cwd)

    def contained(self, pid, monitor, namespace, cgroup="/"):
        self.process(pid, namespace, cgroup)
        self.descend(pid, monitor)

    def inode(self, namespace):
        return os.stat(self.path(f"/namespaces/{namespace}")).st_ino


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    made = Host(tmp_path)

    def moved(call):
        return lambda path, *rest: call(made.path(path), *rest)

    calls = {name: moved(getattr(os, name)) for name in ("stat", "listdir", "readlink")}
    calls["open"] = lambda path, flags: (os.open if path.startswith("/proc/self/fd/") else moved(os.open))(
        path, flags
    )
    for module in (roots, namespaces):
        monkeypatch.setattr(module, "os", SimpleNamespace(**{**vars(os), **calls}))
    for module in (containers, roots, runtimes):
        monkeypatch.setattr(module, "read_text", moved(read_text))
    containers._from_monitor.cache_clear()
    made.write(f"/var/lib/docker/containers/{DOCKER}/config.v2.json", '{"Name": "/db"}')
    made.write(containers.PODMAN_CONTAINERS, json.dumps([{"id": PODMAN, "names": ["cache"]}]))
    made.write(f"/var/log/containers/web-0_shop_nginx-{APP}.log")
    made.write(f"/var/log/pods/shop_web-0_{UID}/0.log")
    made.write(f"/var/log/pods/kube-system_etcd-node1_{STATIC_UID}/0.log")
    made.process(1, "host", "/init.scope")
    made.process(100, "docker", f"/system.slice/docker-{DOCKER}.scope")
    made.process(200, "pod", f"{POD_SLICE}/cri-containerd-{PAUSE}.scope")
    made.process(201, "pod", f"{POD_SLICE}/cri-containerd-{APP}.scope")
    made.process(300, "router", "/user.slice")
    made.link("/proc/thread-self/ns/net", "host")
    made.link("/run/netns/router", "router")
    made.link("/run/netns/cni-5d1c", "pod")
    return made


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [
        ("0::/user.slice/user-1000.slice/session-3.scope", Identity()),
        (f"0::/system.slice/docker-{DOCKER}.scope", Identity(DOCKER, "db")),
        (f"12:pids:/docker/{DOCKER}\n1:name=systemd:/docker/{DOCKER}\n0::/", Identity(DOCKER, "db")),
        (f"0::/system.slice/docker-{STRANGER}.scope", Identity(STRANGER)),
        (f"0::/machine.slice/libpod-{PODMAN}.scope/container", Identity(PODMAN, "cache")),
        (f"0::/machine.slice/libpod-conmon-{PODMAN}.scope", Identity()),
        (f"0::{POD_SLICE}/cri-containerd-{APP}.scope", IN_POD),
        (f"0::{POD_SLICE}/crio-{APP}.scope", IN_POD),
        (f"0::/kubepods/besteffort/pod{UID}/{APP}", IN_POD),
        (f"0::/system.slice/docker-{DOCKER}.scope{POD_SLICE}/cri-containerd-{APP}.scope", IN_POD),
        (f"0::/kubepods/pod{STATIC_UID}/{PAUSE}", Identity(PAUSE, "", "kube-system/etcd-node1")),
        (f"0::/kubepods/pod{'7' * 32}/{PAUSE}", Identity(PAUSE, "", "pod-77777777")),
        ("0::/lxc.payload.mail/init.scope", Identity(container="mail")),
        ("0::/machine.slice/machine-my\\x2dbox.scope/payload", Identity(container="my-box")),
    ],
    ids=range(14),
)
def test_a_cgroup_tells_the_container_and_the_pod(cgroup, expected):
    assert from_cgroup(cgroup + "\n") == expected


@pytest.mark.parametrize("text", ["", "{", "[]", "null", '{"name": 1}'])
def test_a_runtimes_damaged_file_leaves_the_id(host, text):
    host.write(containers.DOCKER_CONFIG.format(DOCKER), text)
    host.write(containers.PODMAN_CONTAINERS, text)
    assert containers.identify(100).name() == DOCKER[:12]


def test_a_namespace_has_the_name_that_says_most(host):
    names = {each: Directory().name(host.inode(each)) for each in ("host", "router", "docker", "pod")}
    assert names == {"host": None, "router": "router", "docker": "db", "pod": "shop/web-0"}


@pytest.mark.parametrize(
    ("kind", "text", "namespace"),
    [
        ("netns", "router", "router"),
        ("netns", "/run/netns/router", "router"),
        ("netns", "/proc/100/ns/net", "docker"),
        ("netns", "100", "docker"),
        ("netns", "db", "docker"),
        ("netns", "shop/web-0", "pod"),
        ("netns", "absent", None),
        ("netns", "/run/netns/absent", None),
        ("container", "db", "docker"),
        ("container", DOCKER[:12], "docker"),
        ("container", "nginx", "pod"),
        ("container", "d0", None),
        ("container", "router", None),
        ("container", "web-0", None),
        ("pod", "web-0", "pod"),
        ("pod", "shop/web-0", "pod"),
        ("pod", "other/web-0", None),
        ("pod", "db", None),
    ],
)
def test_a_filter_finds_a_namespace(host, kind, text, namespace):
    assert Directory().find(kind, text) == ({host.inode(namespace)} if namespace else set())


@pytest.mark.parametrize("text", ["4026532201", "inode:4026532201"])
def test_an_inode_stands_for_itself(text):
    assert Directory().find("netns", text) == {4026532201}


def test_each_name_of_a_filter_has_its_bit(host):
    wanted = [("netns", "router"), ("pod", "absent"), ("container", "db"), ("netns", "300")]
    assert Directory().sets(wanted) == {host.inode("router"): 0b1001, host.inode("docker"): 0b100}


def test_a_pod_does_not_take_in_the_host_through_its_monitor(host):
    """CRI-O keeps conmon in the pod's cgroup and in the host's namespace."""
    host.process(199, "host", f"{POD_SLICE}/crio-conmon-{APP}.scope")
    assert Directory().find("pod", "web-0") == {host.inode("pod")}


def test_a_namespace_with_two_names_is_found_by_both(host):
    host.link("/run/netns/second", "router")
    assert (
        Directory().find("netns", "second") == Directory().find("netns", "router") == {host.inode("router")}
    )


def test_a_link_that_a_stopped_container_left_is_no_namespace(host):
    host.link("/run/netns/stale", "gone")
    assert Directory().find("netns", "stale") == set()


def test_a_pid_that_does_not_exist_is_no_namespace():
    assert Directory().find("netns", "4242") == set()


def test_host_is_the_hosts_own_namespace_unless_another_is_called_so(host, monkeypatch):
    own = host.inode("host")
    host.write("/proc/1/ns/pid")
    monkeypatch.setattr(namespaces, "_FIRST_PID_NAMESPACE", os.stat(host.path("/proc/1/ns/pid")).st_ino)
    assert (Directory().find("netns", "host"), Directory().spoken(own)) == ({own}, "host")
    assert Directory().find("container", "host") == set()

    host.link("/run/netns/host", "router")
    assert (Directory().find("netns", "host"), Directory().spoken(own)) == ({host.inode("router")}, str(own))


FIRST, SECOND = "f1" * 32, "f2" * 32
STORAGE = "/data/storage/btrfs-containers"
BUNDLES = "/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io"


def conmon(container_id, name):
    return f"conmon -b {STORAGE}/{container_id}/userdata -c {container_id} -n {name} -u {container_id}"


def annotate(host, bundle, prefix, values):
    annotations = {prefix + key: value for key, value in values.items()}
    host.write(f"{bundle}/config.json", json.dumps({"annotations": annotations}))


@pytest.mark.parametrize("has_annotations", [True, False])
def test_cri_o_names_a_namespace_by_a_bare_uuid_and_the_pod_says_more(host, has_annotations):
    command = conmon(APP, f"k8s_nginx_web-0_shop_{UID}_0")
    if has_annotations:
        values = {"container.name": "nginx", "pod.name": "web-0", "pod.namespace": "shop"}
        annotate(host, f"{STORAGE}/{APP}/userdata", "io.kubernetes.", values)
    else:  # its other monitor, which tells nothing
        command = "conmonrs"
    host.monitor(400, command, cgroup=f"{POD_SLICE}/crio-conmon-{APP}.scope")
    host.contained(401, 400, "cri-o", f"{POD_SLICE}/crio-{APP}.scope/container")
    host.link("/run/netns/6f1c2d3e-4a5b-4c6d-8e7f-9a0b1c2d3e4f", "cri-o")

    assert (containers.identify(400), containers.identify(401)) == (Identity(), IN_POD)
    assert Directory().name(host.inode("cri-o")) == "shop/web-0"
    assert Directory().find("pod", "web-0") == {host.inode("pod"), host.inode("cri-o")}


def test_one_shim_serves_each_container_of_a_pod_also_when_seen_from_a_private_cgroup_namespace(host):
    pod = {"sandbox-name": "api", "sandbox-namespace": "bank"}
    annotate(host, f"{BUNDLES}/{FIRST}", "io.kubernetes.cri.", pod)
    annotate(host, f"{BUNDLES}/{SECOND}", "io.kubernetes.cri.", {**pod, "container-name": "envoy"})
    host.monitor(400, f"containerd-shim-runc-v2 -namespace k8s.io -id {FIRST}", cwd=f"{BUNDLES}/{FIRST}")
    host.contained(401, 400, "api", f"/../{FIRST}")
    host.contained(402, 400, "api", f"/../{SECOND}")
    host.process(403, "host", "/")
    host.descend(403, 400, "runc", mounts=1)

    assert containers.identify_all(range(400, 404)) == {
        401: Identity(FIRST, "", "bank/api"),
        402: Identity(SECOND, "envoy", "bank/api"),
    }


def test_nerdctls_name_is_an_annotation(host):
    annotate(host, f"{BUNDLES}/{FIRST}", "nerdctl/", {"name": "proxy"})
    host.monitor(400, f"containerd-shim-runc-v2 -id {FIRST}", cwd=f"{BUNDLES}/{FIRST}")
    host.contained(401, 400, "proxy", f"/default/{FIRST}")
    assert containers.identify(401) == Identity(FIRST, "proxy")


def test_ctrs_id_is_a_name_of_which_a_part_will_not_do(host):
    host.monitor(400, "containerd-shim-runc-v2 -id worker10")
    host.contained(401, 400, "worker", "/default/worker10")
    found = [Directory().find("container", text) for text in ("worker10", "worker1")]
    assert found == [{host.inode("worker")}, set()]


def test_podmans_storage_knows_of_a_new_name(host):
    host.write(f"{STORAGE}/volatile-containers.json", json.dumps([{"id": FIRST, "names": ["new"]}]))
    host.monitor(400, conmon(FIRST, "old"))
    host.contained(401, 400, "renamed")
    assert containers.identify(401) == Identity(FIRST, "new")


@pytest.mark.parametrize("database", ["db.sql", "libpod/bolt_state.db"])
def test_podmans_pod_is_found_by_its_cgroup_or_by_its_infra_containers_name(host, database):
    pods = [{"id": STRANGER, "name": "other"}, {"id": SECOND, "name": "shop"}]
    host.write(f"/data/storage/{database}", "\0" + json.dumps(pods, separators=(",", ":")))
    host.monitor(400, conmon(FIRST, f"{SECOND[:12]}-infra"))
    host.contained(401, 400, "infra")
    assert Directory().name(host.inode("infra")) == "shop"

    host.monitor(402, conmon(STRANGER, "cart"))
    host.contained(
        403, 402, "infra", f"/machine.slice/machine-libpod_pod_{SECOND}.slice/libpod-{STRANGER}.scope"
    )
    assert containers.identify(403) == Identity(STRANGER, "cart", "shop")


@pytest.mark.parametrize("kind", ["pipe", "loop", "deep", "another user's", "wrong types"])
def test_a_users_monitor_cannot_make_pktrace_hang_or_tell_what_others_wrote(host, kind):
    listing = f"{STORAGE}/containers.json"
    texts = {"deep": "[" * 100_000, "wrong types": json.dumps([3, [], {"id": FIRST, "names": [{}]}])}
    host.write(listing, texts.get(kind, json.dumps([{"id": FIRST, "names": ["secret"]}])))
    if kind in ("pipe", "loop"):
        os.unlink(host.path(listing))
        os.mkfifo(host.path(listing)) if kind == "pipe" else host.point(listing, listing)
    host.monitor(400, conmon(FIRST, "given"), uid=os.getuid() + (kind == "another user's"))
    host.contained(401, 400, "rootless")
    assert containers.identify(401) == Identity(FIRST, "given")


@pytest.mark.parametrize("name", ["db", "router", "host"])
def test_a_container_whose_name_another_namespace_has_goes_by_its_id(host, name):
    host.monitor(400, conmon(FIRST, name))
    host.contained(401, 400, "namesake")
    names = [Directory().name(host.inode(each)) for each in ("docker", "router", "namesake")]
    assert names == ["db", "router", FIRST[:12]]


@pytest.fixture
def outside(host):
    """The host's root, when the made-up one is a container's."""
    host.write("/outside/run/netns/edge")
    host.point("/outside/var/run", "/run")
    host.point("/proc/1/root", host.path("/outside"))
    return os.stat(host.path("/outside/run/netns/edge")).st_ino


def test_in_a_container_the_hosts_names_come_before_a_stale_mount_of_them(host, outside):
    host.write("/run/netns/edge")
    directory = Directory()
    assert (directory.name(outside), directory.name(host.inode("router"))) == ("edge", "router")
    assert directory.path(outside) == "/proc/1/root/run/netns/edge"
    assert directory.way_in(outside) == ["ip", "netns", "exec", "edge"]
    assert directory.find("netns", "edge") == directory.find("netns", "/var/run/netns/edge") == {outside}


def test_the_hosts_links_are_followed_from_its_own_root(host, outside):
    host.write(f"/outside/disk/pods/bank_api_{'7' * 32}/0.log")
    host.point("/outside/var/log", "/../disk")
    assert from_cgroup(f"0::/../../pod{'7' * 32}/{PAUSE}\n").pod == "bank/api"


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_nested_pid_namespace_is_told_without_any_sign_of_a_container(host, monkeypatch, is_nested):
    host.write("/proc/self/ns/pid")
    first = os.stat(host.path("/proc/self/ns/pid")).st_ino + is_nested
    monkeypatch.setattr(namespaces, "_FIRST_PID_NAMESPACE", first)
    monkeypatch.setattr(namespaces.os, "environ", {})
    monkeypatch.setattr(namespaces.os, "path", SimpleNamespace(exists=lambda _: False))

    assert ["not those of ps" in notice for notice in namespaces.container_notices()] == [True] * is_nested
